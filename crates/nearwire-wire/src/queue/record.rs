//! What lies in the ring: records, and gaps where records were.

use crc32fast::Hasher;

/// The bytes in front of a payload: a [`Header`] and the tag.
pub const RECORD_HEADER: usize = 9;

/// The bits of a length that mark a gap.
const GAP: u32 = 0xf000_0000;
/// The bits of a gap's length field that extend its span beyond 32 bits.
const GAP_SPAN: u32 = 0x3f;
/// A count of repeated deliveries is multiplied by this and XORed into the checksum. That spreads
/// it over all 32 bits, so that damage hardly ever looks like a count.
const SPREAD: u32 = 0x9e37_79b1;
/// The inverse of [`SPREAD`], modulo 2³².
const UNSPREAD: u32 = 0x0e8b_2f51;

/// The bytes of ring that a payload of `len` bytes takes.
#[inline]
pub fn footprint(len: usize) -> u64 {
    (RECORD_HEADER as u64 + len as u64).next_multiple_of(8)
}

/// The longest payload for a ring of `capacity` bytes.
pub fn longest(capacity: u64) -> usize {
    (capacity - RECORD_HEADER as u64).min(u32::MAX.into()) as usize
}

/// The checksum of a record, to which the payload is added piece by piece.
#[derive(Debug)]
pub struct Checksum(Hasher);

impl Checksum {
    /// Starts the checksum of a record at `position`.
    #[inline]
    pub fn new(position: u64, len: u32, tag: u8) -> Self {
        let mut fields = [tag; 13];
        fields[..8].copy_from_slice(&position.to_le_bytes());
        fields[8..12].copy_from_slice(&len.to_le_bytes());
        let mut hasher = Hasher::new();
        hasher.update(&fields);
        Self(hasher)
    }

    /// Adds the next bytes of the payload.
    #[inline]
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The checksum of what was added.
    #[inline]
    pub fn finish(self) -> u32 {
        self.0.finalize()
    }
}

/// What some bytes with the CRC `sum` contribute, by XOR, to the CRC of them and `len` more.
pub(super) fn shift(sum: u32, len: u32) -> u32 {
    let mut first = Hasher::new_with_initial(sum);
    first.combine(&Hasher::new_with_initial_len(0, len.into()));
    first.finalize()
}

/// The first 8 bytes of a record or a gap. They are aligned, so one store replaces them atomically,
/// both for other processes and on the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The payload's length.
    pub len: u32,
    /// The record's [`Checksum`], mixed with its count of repeats.
    pub sum: u32,
}

impl Header {
    /// Reads a header.
    #[inline]
    pub fn from_bytes(bytes: [u8; 8]) -> Self {
        let word = u64::from_le_bytes(bytes);
        Self { len: word as u32, sum: (word >> 32) as u32 }
    }

    /// The header as it is stored.
    #[inline]
    pub fn to_bytes(self) -> [u8; 8] {
        (u64::from(self.sum) << 32 | u64::from(self.len)).to_le_bytes()
    }

    /// The bytes of ring that the record takes.
    #[inline]
    pub fn footprint(self) -> u64 {
        footprint(self.len as usize)
    }

    /// Makes a header without a count say that its record was delivered `repeats` more times
    /// after the first.
    pub fn with_repeats(self, repeats: u8) -> Self {
        Self { sum: self.sum ^ u32::from(repeats).wrapping_mul(SPREAD), ..self }
    }

    /// The count in the header of a record whose [`Checksum`] is `sum`. `None` if it is damaged.
    #[inline]
    pub fn repeats(self, sum: u32) -> Option<u8> {
        u8::try_from((self.sum ^ sum).wrapping_mul(UNSPREAD)).ok()
    }

    /// The header of the same record at another position. The payload is not read again, so damage
    /// to it still shows afterwards.
    pub fn moved(self, from: u64, to: u64) -> Self {
        // A CRC is linear, so the fields that stay the same cancel out.
        let [before, after] = [from, to].map(|position| Checksum::new(position, 0, 0).finish());
        Self { sum: self.sum ^ shift(before ^ after, self.len), ..self }
    }

    /// The header that makes a reader at `start` go on at `end`.
    pub fn gap(start: u64, end: u64) -> Self {
        // Bits of a CRC of both ends make the header valid only at this position.
        let check = crc32fast::hash([start.to_le_bytes(), end.to_le_bytes()].as_flattened());
        let units = (end - start) / 8;
        Self { len: GAP | check & !GAP_SPAN | (units >> 32) as u32, sum: units as u32 }
    }

    /// Where the gap ends, if this is the header of a gap at `start`.
    #[inline]
    pub fn gap_end(self, start: u64) -> Option<u64> {
        if self.len & GAP != GAP {
            return None;
        }
        let units = u64::from(self.len & GAP_SPAN) << 32 | u64::from(self.sum);
        let end = start + units * 8;
        (units > 0 && self == Self::gap(start, end)).then_some(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(position: u64, payload: &[u8]) -> Header {
        let mut sum = Checksum::new(position, payload.len() as u32, 7);
        sum.update(payload);
        Header { len: payload.len() as u32, sum: sum.finish() }
    }

    #[test]
    fn a_moved_header_is_the_one_that_a_sender_would_write_there() {
        for payload in [&b""[..], b"x", &[3; 5000]] {
            assert_eq!(header(16, payload).moved(16, 1 << 40), header(1 << 40, payload));
        }
    }

    #[test]
    fn every_count_is_read_back_and_no_damaged_byte_passes_for_one() {
        let plain = header(0, b"job");
        for repeats in 0..=255 {
            let counted = plain.with_repeats(repeats);
            assert_eq!(counted.repeats(plain.sum), Some(repeats));
            for change in (0..4).flat_map(|byte| (1..=255).map(move |bits| bits << (8 * byte))) {
                assert_eq!(
                    Header { sum: counted.sum ^ change, ..counted }.repeats(plain.sum),
                    None
                );
            }
        }
    }

    #[test]
    fn a_gap_of_any_size_counts_only_whole_and_at_its_own_position() {
        for span in [8, 4096, 1 << 35, 1 << 40] {
            let gap = Header::gap(4096, 4096 + span);
            assert_eq!(gap.gap_end(4096), Some(4096 + span));
            assert_eq!(gap.gap_end(8192), None);
            for bit in 0..64 {
                let damaged = u64::from_le_bytes(gap.to_bytes()) ^ 1 << bit;
                assert_eq!(Header::from_bytes(damaged.to_le_bytes()).gap_end(4096), None);
            }
        }
    }
}
