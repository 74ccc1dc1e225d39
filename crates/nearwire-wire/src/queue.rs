//! The file behind `file://`. Every later release must read what this writes.
//!
//! `docs/file-queue.md` gives the format byte by byte.

mod record;
mod search;

use std::fmt;
use std::ops::RangeInclusive;

pub use self::record::{Checksum, Header, RECORD_HEADER, footprint, longest};
pub use self::search::next_record;

const MAGIC: &[u8; 16] = b"Nearwire queue\r\n";
/// What the 8 bytes of a stored position XOR to. Neither all zeroes nor all ones do.
const PARITY: u8 = 0xa5;
/// The format that this release writes. It also reads every earlier one.
pub const VERSION: u32 = 2;
/// The sizes that a ring may have.
pub const CAPACITIES: RangeInclusive<u64> = 4 << 10..=1 << 40;

/// The length of the part that says what the file is.
pub const PREAMBLE: usize = 32;
/// The offset of a random number that tells this queue from any other, or 0.
pub const IDENTITY: usize = 32;
/// The offset of the head.
pub const HEAD: usize = 128;
/// The offset of the tail.
pub const TAIL: usize = 256;
/// The offset of the position before which jobs must survive a power loss.
pub const PROMISED: usize = 264;
/// The offset of the position after the last record that has been delivered.
pub const DELIVERED: usize = 384;
/// The offset of a position before which records may have been moved.
pub const MOVED: usize = 448;
/// The offset of a position such that every job that was sent between it and [`MOVED`] is done.
pub const DONE_FROM: usize = 456;
/// The offset of the id of the sender that is writing, or 0.
pub const WRITER: usize = 512;
/// The offset of a 4-byte futex that is not 0 while the receiver waits.
pub const WANTS_DATA: usize = 640;
/// The offset of a 4-byte futex that is not 0 while a sender waits.
pub const WANTS_ROOM: usize = 768;
/// The offset of 4 bytes that are not 0 if a sender has found no room since the last compaction.
pub const WAS_FULL: usize = 896;
/// The offset of the sum of head and tail at which the receiver found only failing jobs in the way.
pub const STALLED: usize = 904;
/// The offset of the [`schema_key`] of the queue's schema, or 0.
pub const SCHEMA_KEY: usize = 1024;
/// The offset of that schema's name, which zeroes fill to 128 bytes.
pub const SCHEMA: usize = 1032;
/// The offset of the ring.
pub const RING: usize = 4096;

/// A number that stands for a schema's name, and is never 0.
pub fn schema_key(name: &str) -> u64 {
    (name.len() as u64) << 32 | u64::from(crc32fast::hash(name.as_bytes()))
}

/// Why a file cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// It is some other kind of file.
    Foreign,
    /// It has this other format version.
    Version(u32),
    /// It is not as long as its header says.
    Length {
        /// The length that it has.
        found: u64,
        /// The length that it should have.
        expected: u64,
    },
    /// Its header is damaged.
    Header,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => f.write_str("the file is not a Nearwire queue"),
            Self::Version(found) => write!(
                f,
                "the queue has format version {found}, and this release reads up to {VERSION}"
            ),
            Self::Length { found, expected } => {
                let how = if found < expected { "truncated" } else { "too long" };
                write!(f, "the queue is {how}: it has {found} bytes in place of {expected}")
            }
            Self::Header => f.write_str("the queue's header is damaged"),
        }
    }
}

impl std::error::Error for Error {}

/// What the first bytes of a file say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preamble {
    /// The format's version.
    pub version: u32,
    /// The size of the ring.
    pub capacity: u64,
}

/// The first [`PREAMBLE`] bytes of a queue in this release's format.
pub fn new_preamble(capacity: u64) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &capacity.to_le_bytes()].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// The bytes before the ring of a new, empty queue.
pub fn new_header(capacity: u64) -> Vec<u8> {
    let mut header = new_preamble(capacity);
    header.resize(RING, 0);
    for at in [HEAD, TAIL, DELIVERED] {
        header[at..at + 8].copy_from_slice(&encode_position(0));
    }
    header
}

/// Checks the first bytes of a file of `len` bytes.
pub fn preamble(start: &[u8], len: u64) -> Result<Preamble, Error> {
    let rest = start.strip_prefix(MAGIC).ok_or(Error::Foreign)?;
    let short = Error::Length { found: len, expected: RING as u64 + CAPACITIES.start() };
    let (version, rest) = rest.split_first_chunk().ok_or(short)?;
    let (capacity, rest) = rest.split_first_chunk().ok_or(short)?;
    let sum = u32::from_le_bytes(*rest.first_chunk().ok_or(short)?);
    let (version, capacity) = (u32::from_le_bytes(*version), u64::from_le_bytes(*capacity));
    if !(1..=VERSION).contains(&version) {
        return Err(Error::Version(version));
    }
    if sum != crc32fast::hash(&start[..28])
        || !capacity.is_power_of_two()
        || !CAPACITIES.contains(&capacity)
    {
        return Err(Error::Header);
    }
    let expected = RING as u64 + capacity;
    if len != expected {
        return Err(Error::Length { found: len, expected });
    }
    Ok(Preamble { version, capacity })
}

/// The XOR of a word's bytes.
#[inline]
fn parity(word: u64) -> u8 {
    [32, 16, 8].into_iter().fold(word, |folded, shift| folded ^ folded >> shift) as u8
}

/// The bytes of a position, such as the head or the tail.
#[inline]
pub fn encode_position(position: u64) -> [u8; 8] {
    // A position is a multiple of 8. Its eighth takes the low 7 bytes, and the check the last.
    let units = position << 5 >> 8;
    let check = u64::from(parity(units) ^ PARITY);
    (units | check << 56).to_le_bytes()
}

/// Reads a position.
#[inline]
pub fn decode_position(bytes: [u8; 8]) -> Result<u64, Error> {
    let word = u64::from_le_bytes(bytes);
    if parity(word) == PARITY { Ok(word << 8 >> 5) } else { Err(Error::Header) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damaged_byte_of_a_position_is_noticed() {
        for position in [0, 8, 1 << 40, (1 << 59) - 8] {
            let bytes = encode_position(position);
            assert_eq!(decode_position(bytes), Ok(position));
            for (index, change) in
                (0..8).flat_map(|index| (1..=255).map(move |change| (index, change)))
            {
                let mut damaged = bytes;
                damaged[index] ^= change;
                assert_eq!(decode_position(damaged), Err(Error::Header));
            }
        }
        assert!(decode_position([0; 8]).is_err() && decode_position([255; 8]).is_err());
    }
}
