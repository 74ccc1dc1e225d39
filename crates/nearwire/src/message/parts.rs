//! Messages that have several parts, each of which is read in place.
//!
//! ```
//! let (mut tx, mut rx) = nearwire::channel("shm")?;
//! tx.send_parts(&[&b"frame 7"[..], &[0; 1 << 20]])?;
//!
//! let message = rx.recv()?;
//! let parts = message.parts()?;
//! assert_eq!((parts.len(), parts.get(0)), (2, Some(&b"frame 7"[..])));
//! # Ok::<(), nearwire::Error>(())
//! ```
//!
//! To write the parts in place, give a loan to a [`Layout`]. The manual's page on formats has the
//! bytes of the header.

use std::ops::Range;

use nearwire_wire::units::format_count;
use smallvec::SmallVec;

use super::loan::Loan;
use crate::error::{Error, ErrorKind, Result};

/// The most parts in one message.
pub const MOST_PARTS: usize = 65_536;
/// Each part starts at a multiple of this, in its message and in a receiver's memory.
pub const ALIGNMENT: usize = 64;

const MAGIC: &[u8; 4] = b"NWPT";
const VERSION: u16 = 1;
/// The length of the header before its entries, and of one entry.
const FIXED: usize = 16;
const ENTRY: usize = 16;

/// How each message of an Arrow IPC stream starts, and how the stream ends.
const ARROW_START: &[u8; 4] = &[0xff; 4];
const ARROW_END: &[u8; 8] = &[0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// What the parts of a message are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Whatever the program chose.
    Bytes,
    /// Named arrays with metadata, which [`Arrays`](crate::arrays::Arrays) reads.
    Arrays,
    /// A Python pickle, and then its out-of-band buffers.
    Object,
    /// An Arrow IPC stream. It is the only part and has no header, so that Arrow's libraries read
    /// the message as it is.
    Table,
}

/// The kinds that have a header, by their numbers there.
const KINDS: [Kind; 3] = [Kind::Bytes, Kind::Arrays, Kind::Object];

/// Whether a message starts like one that has parts. A stamp may still hide its end.
#[inline]
pub(crate) fn may_have_parts(message: &[u8]) -> bool {
    message.starts_with(MAGIC) || message.starts_with(ARROW_START)
}

/// Arrow reads a stream that was cut between two batches without an error, so its end is required.
fn is_table(message: &[u8]) -> bool {
    message.strip_prefix(ARROW_START).is_some_and(|rest| rest.ends_with(ARROW_END))
}

/// Where the parts of a message that is to be sent lie.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    kind: u16,
    ranges: SmallVec<[Range<usize>; 4]>,
}

impl Layout {
    /// The layout for parts of these lengths.
    pub fn new(lens: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::of_kind(Kind::Bytes, lens)
    }

    /// Like [`new`](Self::new), for the parts of another kind, unless that has no header.
    #[doc(hidden)]
    pub fn of_kind(kind: Kind, lens: impl IntoIterator<Item = usize>) -> Result<Self> {
        let kind = KINDS.iter().position(|&other| other == kind);
        let kind = kind.ok_or_else(|| Error::invalid_data("a table has no header"))? as u16;
        let mut ranges: SmallVec<[_; 4]> =
            lens.into_iter().take(MOST_PARTS + 1).map(|len| 0..len).collect();
        if ranges.len() > MOST_PARTS {
            let cause = format!("a message has at most {} parts", format_count(MOST_PARTS as u64));
            return Err(Error::new(ErrorKind::TooLarge, cause).remedy("send several messages"));
        }
        let mut end = FIXED + ENTRY * ranges.len();
        for range in &mut ranges {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start.saturating_add(range.len());
            if end > isize::MAX as usize {
                return Err(Error::new(ErrorKind::TooLarge, "the parts do not fit in memory"));
            }
            *range = start..end;
        }
        Ok(Self { kind, ranges })
    }

    /// The length of the header and the parts together.
    pub fn message_len(&self) -> usize {
        self.ranges.last().map_or(FIXED, |last| last.end)
    }

    /// Where each part lies in the message.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }

    /// Writes the header to a message of [`message_len`](Self::message_len) bytes, and gives the
    /// places of its parts.
    pub fn write<'m>(&self, message: &'m mut [u8]) -> Result<impl Iterator<Item = &'m mut [u8]>> {
        let (wanted, len) = (self.message_len(), message.len());
        if wanted != len {
            return Err(Error::invalid_data(format!("these parts take {wanted} bytes, not {len}")));
        }
        message[..4].copy_from_slice(MAGIC);
        message[4..6].copy_from_slice(&VERSION.to_le_bytes());
        message[6..8].copy_from_slice(&self.kind.to_le_bytes());
        message[8..FIXED].copy_from_slice(&(self.ranges.len() as u64).to_le_bytes());
        let mut end = FIXED + ENTRY * self.ranges.len();
        for (index, range) in self.ranges.iter().enumerate() {
            let entry = [range.start, range.len()].map(|number| (number as u64).to_le_bytes());
            message[FIXED + ENTRY * index..][..ENTRY].copy_from_slice(entry.as_flattened());
            // A loan still holds an earlier message, which must not show between the parts.
            message[end..range.start].fill(0);
            end = range.end;
        }
        let (mut rest, mut passed) = (message, 0);
        Ok(self.ranges.iter().map(move |range| {
            let (up_to_end, after) = std::mem::take(&mut rest).split_at_mut(range.end - passed);
            let part = &mut up_to_end[range.start - passed..];
            (rest, passed) = (after, range.end);
            part
        }))
    }
}

/// A loan from `lend` that holds a copy of `parts`.
pub(crate) fn copy_to_loan(
    parts: &[impl AsRef<[u8]>],
    lend: impl FnOnce(usize) -> Result<Loan>,
) -> Result<Loan> {
    let parts: SmallVec<[&[u8]; 8]> = parts.iter().map(AsRef::as_ref).collect();
    let layout = Layout::new(parts.iter().map(|part| part.len()))?;
    let mut loan = lend(layout.message_len())?;
    layout.write(&mut loan)?.zip(parts).for_each(|(place, part)| place.copy_from_slice(part));
    Ok(loan)
}

/// The parts of a received message.
#[derive(Clone, Debug)]
pub struct Parts<'a> {
    message: &'a [u8],
    kind: Kind,
    /// Copied out of the header, which a sender that breaks the protocol could change after the check.
    ranges: SmallVec<[Range<usize>; 4]>,
}

impl<'a> Parts<'a> {
    /// Checks a message's header. A message without one, or with a damaged one, gives
    /// [`InvalidData`](ErrorKind::InvalidData).
    pub fn read(message: &'a [u8]) -> Result<Self> {
        if is_table(message) {
            let ranges = std::iter::once(0..message.len()).collect();
            return Ok(Self { message, kind: Kind::Table, ranges });
        }
        if !message.starts_with(MAGIC) {
            let error = Error::invalid_data("the message has no parts");
            return Err(error.remedy("send it with send_parts, or read it as bytes"));
        }
        let damaged =
            |how: &str| Error::invalid_data(format!("the header of the message's parts {how}"));
        let (fixed, rest) =
            message.split_first_chunk::<FIXED>().ok_or_else(|| damaged("is cut"))?;
        let [_, _, _, _, v0, v1, k0, k1, count @ ..] = *fixed;
        let (version, kind) = (u16::from_le_bytes([v0, v1]), u16::from_le_bytes([k0, k1]));
        if version != VERSION {
            return Err(damaged(&format!("has version {version}, not {VERSION}")));
        }
        let kind = KINDS.get(usize::from(kind)).ok_or_else(|| damaged("has an unknown kind"))?;
        let count = to_usize(count);
        if count > MOST_PARTS {
            return Err(damaged(&format!("has over {} entries", format_count(MOST_PARTS as u64))));
        }
        let entries = rest.get(..ENTRY * count).ok_or_else(|| damaged("is cut"))?;
        let mut ranges = SmallVec::with_capacity(count);
        let mut end = FIXED + entries.len();
        for &[start, len] in entries.as_chunks().0.as_chunks().0 {
            let (start, len) = (to_usize(start), to_usize(len));
            if start > message.len() || len > message.len() - start {
                return Err(damaged("claims more than the message holds"));
            }
            if start < end {
                return Err(damaged("makes a part overlap what comes before it"));
            }
            if !start.is_multiple_of(ALIGNMENT) {
                return Err(damaged("has a part that is not aligned"));
            }
            end = start + len;
            ranges.push(start..end);
        }
        if end != message.len() {
            return Err(damaged("leaves bytes after the last part"));
        }
        Ok(Self { message, kind: *kind, ranges })
    }

    /// Like [`read`](Self::read), but any other kind gives [`InvalidData`](ErrorKind::InvalidData).
    pub fn read_as(message: &'a [u8], kind: Kind) -> Result<Self> {
        let has_parts = message.starts_with(MAGIC) || is_table(message);
        match has_parts.then(|| Self::read(message)).transpose()? {
            Some(parts) if parts.kind == kind => Ok(parts),
            _ => {
                let (what, call) = match kind {
                    Kind::Bytes => ("plain parts", "send_parts"),
                    Kind::Arrays => ("named arrays", "send_arrays"),
                    Kind::Object => ("an object", "send_object"),
                    Kind::Table => ("a whole Arrow IPC stream", "send_table"),
                };
                let error = Error::invalid_data(format!("the message does not hold {what}"));
                Err(error.remedy(format!("send it with {call}")))
            }
        }
    }

    /// What the parts are.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// How many parts there are.
    pub fn len(&self) -> usize {
        self.ranges.len()
    }

    /// Whether there is no part.
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// The part with this index, counted from 0.
    pub fn get(&self, index: usize) -> Option<&'a [u8]> {
        self.ranges.get(index).map(|range| &self.message[range.clone()])
    }

    /// The parts, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &'a [u8]> {
        self.ranges.iter().map(|range| &self.message[range.clone()])
    }

    /// Where each part lies in the message.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }
}

/// A number that does not fit becomes the largest, which every check refuses.
fn to_usize(bytes: [u8; 8]) -> usize {
    usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(parts: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let lend = |len| {
            let mut loan = Loan::private(len)?;
            loan.fill(0xee);
            Ok(loan)
        };
        copy_to_loan(parts, lend).unwrap().to_vec()
    }

    #[test]
    fn the_header_has_the_documented_bytes() {
        let mut expected = b"NWPT\x01\0\0\0\x02\0\0\0\0\0\0\0".to_vec();
        expected.extend([64u64, 3, 128, 1].map(u64::to_le_bytes).as_flattened());
        expected.resize(64, 0);
        expected.extend(b"one");
        expected.resize(128, 0);
        expected.push(b'2');
        assert_eq!(message(&["one", "2"]), expected);
    }

    #[test]
    fn each_kind_of_damage_is_named() {
        let whole = message(&["one", "2"]);
        let with = |at: usize, value: u8| {
            let mut bytes = whole.clone();
            bytes[at] = value;
            bytes
        };
        let cases = [
            (whole[..10].to_vec(), "is cut"),
            (whole[..40].to_vec(), "is cut"),
            (whole[..128].to_vec(), "claims more"),
            ([&whole[..], b"x"].concat(), "leaves bytes"),
            (with(4, 2), "version 2"),
            (with(6, 9), "unknown kind"),
            (with(15, 0x80), "over 65,536"),
            (with(16, 0), "overlap"),
            (with(24, 65), "overlap"),
            (with(16, 65), "not aligned"),
            (with(47, 0xff), "claims more"),
            (b"plain".to_vec(), "has no parts"),
        ];
        for (bytes, cause) in cases {
            let error = Parts::read(&bytes).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidData);
            assert!(error.to_string().contains(cause), "{error} lacks {cause:?}");
        }
    }

    #[test]
    fn any_parts_come_back_and_a_damaged_header_is_refused_or_fits_its_message() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let parts: Vec<_> =
                (0..random.usize(..7)).map(|_| vec![random.u8(..); random.usize(..130)]).collect();
            let mut bytes = message(&parts);
            assert!(Parts::read(&bytes).unwrap().iter().eq(&parts));

            bytes[random.usize(..FIXED + ENTRY * parts.len())] = random.u8(..);
            bytes.truncate(random.usize(..2 * bytes.len()));
            match Parts::read(&bytes) {
                Ok(read) => {
                    assert!(read.ranges.windows(2).all(|pair| pair[0].end <= pair[1].start));
                    assert!(read.iter().map(<[u8]>::len).sum::<usize>() <= bytes.len());
                }
                Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidData),
            }
        }
    }

    #[test]
    fn too_many_parts_or_bytes_are_refused_at_once() {
        assert!(Layout::new(std::iter::repeat_n(0, MOST_PARTS)).is_ok());
        assert_eq!(Layout::new(std::iter::repeat(0)).unwrap_err().kind(), ErrorKind::TooLarge);
        assert_eq!(Layout::new([usize::MAX, 1]).unwrap_err().kind(), ErrorKind::TooLarge);
    }
}
