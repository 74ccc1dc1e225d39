//! The file behind `file://`. Every later release must read what this writes.
//!
//! `docs/file-queue.md` gives the format byte by byte.

use std::fmt;
use std::ops::RangeInclusive;

const MAGIC: &[u8; 16] = b"Nearwire queue\r\n";
/// The format that this release writes.
pub const VERSION: u32 = 1;
/// The sizes that a ring may have.
pub const CAPACITIES: RangeInclusive<u64> = 4 << 10..=1 << 40;

/// The length of the part that never changes.
pub const PREAMBLE: usize = 32;
/// The offset of the head.
pub const HEAD: usize = 128;
/// The offset of the tail.
pub const TAIL: usize = 256;
/// The offset of the id of the sender that is writing, or 0.
pub const WRITER: usize = 512;
/// The offset of a 4-byte futex that is not 0 while the receiver waits.
pub const WANTS_DATA: usize = 640;
/// The offset of a 4-byte futex that is not 0 while a sender waits.
pub const WANTS_ROOM: usize = 768;
/// The offset of the ring.
pub const RING: usize = 4096;
/// The bytes in front of a payload.
pub const RECORD_HEADER: usize = 9;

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
    /// The record at this offset in the file is damaged.
    Record(u64),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Foreign => f.write_str("the file is not a Nearwire queue"),
            Self::Version(found) => write!(
                f,
                "the queue has format version {found}, and this release reads version {VERSION}"
            ),
            Self::Length { found, expected } => {
                let how = if found < expected { "truncated" } else { "too long" };
                write!(f, "the queue is {how}: it has {found} bytes in place of {expected}")
            }
            Self::Header => f.write_str("the queue's header is damaged"),
            Self::Record(offset) => write!(f, "the queue's record at byte {offset} is damaged"),
        }
    }
}

impl std::error::Error for Error {}

/// The bytes before the ring of a new, empty queue.
pub fn new_header(capacity: u64) -> Vec<u8> {
    let mut header = [&MAGIC[..], &VERSION.to_le_bytes(), &capacity.to_le_bytes()].concat();
    header.extend(crc32fast::hash(&header).to_le_bytes());
    header.resize(RING, 0);
    for at in [HEAD, TAIL] {
        header[at..at + 8].copy_from_slice(&encode_position(0));
    }
    header
}

/// Checks the first bytes of a file of `len` bytes, and gives its capacity.
pub fn capacity(start: &[u8], len: u64) -> Result<u64, Error> {
    let rest = start.strip_prefix(MAGIC).ok_or(Error::Foreign)?;
    let short = Error::Length { found: len, expected: RING as u64 + CAPACITIES.start() };
    let (version, rest) = rest.split_first_chunk().ok_or(short)?;
    let (capacity, rest) = rest.split_first_chunk().ok_or(short)?;
    let sum = u32::from_le_bytes(*rest.first_chunk().ok_or(short)?);
    let (version, capacity) = (u32::from_le_bytes(*version), u64::from_le_bytes(*capacity));
    if version != VERSION {
        return Err(Error::Version(version));
    }
    if sum != crc32fast::hash(&start[..28])
        || !capacity.is_power_of_two()
        || !CAPACITIES.contains(&capacity)
    {
        return Err(Error::Header);
    }
    let expected = RING as u64 + capacity;
    if len == expected { Ok(capacity) } else { Err(Error::Length { found: len, expected }) }
}

/// The bytes of a head or tail.
#[inline]
pub fn encode_position(position: u64) -> [u8; 8] {
    let mut bytes = (position / 8).to_le_bytes();
    bytes[7] = bytes[..7].iter().fold(0xa5, |check, byte| check ^ byte);
    bytes
}

/// Reads a head or tail.
#[inline]
pub fn decode_position(bytes: [u8; 8]) -> Result<u64, Error> {
    let position = u64::from_le_bytes(bytes) << 8 >> 5;
    if encode_position(position) == bytes { Ok(position) } else { Err(Error::Header) }
}

/// The bytes of ring that a payload of `len` bytes takes.
#[inline]
pub fn footprint(len: usize) -> u64 {
    (RECORD_HEADER as u64 + len as u64).next_multiple_of(8)
}

/// The longest payload for a ring of `capacity` bytes.
pub fn longest(capacity: u64) -> usize {
    (capacity - RECORD_HEADER as u64).min(u32::MAX.into()) as usize
}

/// The header of a record. A reader checks one by making it again.
#[inline]
pub fn record_header(position: u64, tag: u8, payload: &[u8]) -> [u8; RECORD_HEADER] {
    let len = (payload.len() as u32).to_le_bytes();
    let mut fields = [tag; 13];
    fields[..8].copy_from_slice(&position.to_le_bytes());
    fields[8..12].copy_from_slice(&len);
    let mut sum = crc32fast::Hasher::new();
    sum.update(&fields);
    sum.update(payload);
    let mut header = [tag; RECORD_HEADER];
    header[..8].copy_from_slice([len, sum.finalize().to_le_bytes()].as_flattened());
    header
}

/// The tag and payload length that a record's header claims.
#[inline]
pub fn record_claims([a, b, c, d, .., tag]: [u8; RECORD_HEADER]) -> (u8, usize) {
    (tag, u32::from_le_bytes([a, b, c, d]) as usize)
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
