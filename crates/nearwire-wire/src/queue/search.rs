//! Finds the first intact record after a damaged one.
//!
//! A damaged length may point anywhere, so every aligned position is tried. In a payload of small
//! numbers each of them looks like the start of a long record, and adding up all those would take
//! quadratic time. So a candidate's checksum is worked out from the CRCs of two prefixes of the
//! searched bytes, which takes about the same time for any length.

use std::ops::Range;

use crc32fast::Hasher;

use super::record::{Checksum, Header, RECORD_HEADER, shift};

/// The least distance between the prefixes whose CRC is kept.
const LEAST_STRIDE: u64 = 256;
/// The most CRCs that are kept, which is 4 MiB of them.
const MOST_PREFIXES: u64 = 1 << 20;

/// Gives the position of the first intact record that starts after `span.start`, or else the tail,
/// which is `span.end`. Only records before `delivered` can have a count of repeats. `read` copies
/// the bytes at a position.
///
/// Gaps are passed over like damage, because the inside of a gap can hold headers of older ones.
pub fn next_record<E>(
    span: Range<u64>,
    delivered: u64,
    read: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
) -> Result<u64, E> {
    let stride = ((span.end - span.start) / MOST_PREFIXES).max(LEAST_STRIDE);
    let buffer = vec![0; stride as usize];
    let mut search = Search { span: span.clone(), read, stride, prefixes: vec![0], buffer };
    for position in span.clone().step_by(8).skip(1) {
        let is_intact = match search.record(position)? {
            None => false,
            Some((_, 0)) => true,
            // With a count of repeats, only 24 bits of the checksum are checked. That is too few among
            // millions of candidates, so such a record must also end where something valid begins.
            Some((end, _)) => position < delivered && search.is_boundary(end)?,
        };
        if is_intact {
            return Ok(position);
        }
    }
    Ok(span.end)
}

struct Search<R> {
    span: Range<u64>,
    read: R,
    stride: u64,
    /// The CRC of the first `index * stride` bytes of the span, as far as they have been needed.
    prefixes: Vec<u32>,
    buffer: Vec<u8>,
}

impl<E, R: FnMut(u64, &mut [u8]) -> Result<(), E>> Search<R> {
    fn header(&mut self, position: u64) -> Result<Header, E> {
        let mut bytes = [0; 8];
        (self.read)(position, &mut bytes)?;
        Ok(Header::from_bytes(bytes))
    }

    /// The end and the count of repeats of the record at `position`, if there is one.
    fn record(&mut self, position: u64) -> Result<Option<(u64, u8)>, E> {
        let header = self.header(position)?;
        let end = position + header.footprint();
        // Lost writes leave so many zeroes that some would pass for empty records by chance.
        if end > self.span.end || header.to_bytes() == [0; 8] {
            return Ok(None);
        }
        let mut tag = [0];
        (self.read)(position + 8, &mut tag)?;
        let fields = Checksum::new(position, header.len, tag[0]).finish();
        let payload = position + RECORD_HEADER as u64;
        let before = self.prefix(payload)?;
        let through = self.prefix(payload + u64::from(header.len))?;
        let sum = shift(fields ^ before, header.len) ^ through;
        Ok(header.repeats(sum).map(|repeats| (end, repeats)))
    }

    /// Whether the span ends at `position`, or a gap or a record starts there.
    fn is_boundary(&mut self, position: u64) -> Result<bool, E> {
        Ok(position == self.span.end
            || self.header(position)?.gap_end(position).is_some()
            || self.record(position)?.is_some())
    }

    /// The CRC of the span's bytes before `position`.
    fn prefix(&mut self, position: u64) -> Result<u32, E> {
        let len = position - self.span.start;
        let index = (len / self.stride) as usize;
        while self.prefixes.len() <= index {
            let next = self.extend(self.prefixes.len() - 1, self.stride)?;
            self.prefixes.push(next);
        }
        self.extend(index, len % self.stride)
    }

    /// The CRC of a kept prefix and the `len` bytes after it.
    fn extend(&mut self, index: usize, len: u64) -> Result<u32, E> {
        let bytes = &mut self.buffer[..len as usize];
        (self.read)(self.span.start + index as u64 * self.stride, bytes)?;
        let mut hasher = Hasher::new_with_initial(self.prefixes[index]);
        hasher.update(bytes);
        Ok(hasher.finalize())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(ring: &mut Vec<u8>, payload: &[u8], repeats: u8) -> u64 {
        let (position, len) = (ring.len() as u64, payload.len() as u32);
        let mut sum = Checksum::new(position, len, 0);
        sum.update(payload);
        ring.extend(Header { len, sum: sum.finish() }.with_repeats(repeats).to_bytes());
        ring.push(0);
        ring.extend(payload);
        ring.resize(ring.len().next_multiple_of(8), 0);
        position
    }

    /// The position that is found, and how many bytes were read for it.
    fn search(ring: &[u8], delivered: u64) -> (u64, usize) {
        let mut total = 0;
        let found = next_record(0..ring.len() as u64, delivered, |position, bytes| {
            bytes.copy_from_slice(&ring[position as usize..][..bytes.len()]);
            total += bytes.len();
            Ok::<(), ()>(())
        });
        (found.unwrap(), total)
    }

    #[test]
    fn the_next_record_is_found_whatever_its_length() {
        for len in [0, 1, 7, 255, 256, 5000] {
            let mut ring = vec![0xee; 1000];
            let position = append(&mut ring, &vec![5; len], 0);
            assert_eq!(search(&ring, 0).0, position);
        }
    }

    #[test]
    fn a_record_with_a_count_is_found_only_where_one_can_be() {
        let mut ring = vec![0; 64];
        let counted = append(&mut ring, b"again", 3);
        let plain = append(&mut ring, b"new", 0);
        assert_eq!((search(&ring, plain).0, search(&ring, 0).0), (counted, plain));
    }

    #[test]
    fn bytes_that_all_look_like_long_records_are_searched_in_linear_time() {
        let mut ring = 100_000u64.to_le_bytes().repeat(1 << 15);
        let position = append(&mut ring, b"intact", 0);
        let (found, read) = search(&ring, 0);
        assert_eq!(found, position);
        assert!(read < 100 * ring.len(), "{read}");
    }
}
