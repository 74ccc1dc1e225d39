//! Messages in several records, for mechanisms whose records are small.
//!
//! Each record starts with the message's id, its length and this piece's offset, all big-endian
//! `u64`s, and then the tag byte. Pieces of different messages may be mixed, but those of one
//! message come in order.

use std::fmt;

/// The bytes in front of each piece.
pub const HEADER: usize = 25;
/// How many messages may be partly received at once.
pub const MOST_PARTIAL: usize = 1024;
/// They may take this many times the limit for one message.
pub const PARTIAL_FACTOR: usize = 8;

/// What a record says about the piece in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Tells this message from all others under way.
    pub id: u64,
    /// The length of the whole message.
    pub len: u64,
    /// Where in it this piece starts.
    pub offset: u64,
    /// The message's tag.
    pub tag: u8,
}

impl Piece {
    /// The header's bytes.
    pub fn encode(&self) -> [u8; HEADER] {
        let mut bytes = [self.tag; HEADER];
        bytes[..24]
            .copy_from_slice([self.id, self.len, self.offset].map(u64::to_be_bytes).as_flattened());
        bytes
    }

    /// A record that says that a sender failed: the last piece of a message that never began, which
    /// an [`Assembler`] reports as [`Error::Incomplete`]. `id` must be unused.
    pub fn abort_record(id: u64) -> [u8; HEADER + 1] {
        let mut record = [0; HEADER + 1];
        record[..HEADER].copy_from_slice(&Self { id, len: 2, offset: 1, tag: 0 }.encode());
        record
    }

    fn decode(record: &[u8]) -> Option<(Self, &[u8])> {
        let (header, bytes) = record.split_first_chunk::<HEADER>()?;
        let [id, len, offset] =
            std::array::from_fn(|i| u64::from_be_bytes(header.as_chunks().0[i]));
        let is_inside = offset.checked_add(bytes.len() as u64)? <= len;
        // Only an empty message has an empty piece.
        let makes_progress = len == 0 || !bytes.is_empty();
        (is_inside && makes_progress).then_some((Self { id, len, offset, tag: header[24] }, bytes))
    }
}

/// Why a message will not be delivered. Each is reported once, and other messages go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The record is not a piece.
    Malformed,
    /// The message is over the limit.
    TooLarge {
        /// Its length.
        announced: u64,
    },
    /// A piece is missing, or the rest had not come when room was needed for newer messages.
    Incomplete,
    /// There was no memory for this piece. It can be offered again.
    OutOfMemory,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Malformed => f.write_str("a record is not a chunk"),
            Self::TooLarge { announced } => {
                write!(f, "a message of {announced} bytes is over the limit")
            }
            Self::Incomplete => f.write_str("only part of a message arrived"),
            Self::OutOfMemory => f.write_str("no memory for the rest of a message"),
        }
    }
}

impl std::error::Error for Error {}

#[derive(Debug)]
struct Partial {
    id: u64,
    len: u64,
    /// `None` once the message is given up, so that its other pieces cause no further error.
    bytes: Option<Vec<u8>>,
}

/// Puts messages together. It allocates for the bytes that arrive, not for announced lengths.
#[derive(Debug)]
pub struct Assembler {
    /// The one that has waited longest for a piece comes first.
    partial: Vec<Partial>,
    limit: usize,
}

impl Assembler {
    /// An assembler that refuses messages over `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { partial: Vec::new(), limit }
    }

    /// Whether a message has begun and not ended.
    pub fn is_midway(&self) -> bool {
        self.partial.iter().any(|partial| partial.bytes.is_some())
    }

    /// Takes a record, and gives the tag and bytes of the message that it completes.
    pub fn push(&mut self, record: &[u8]) -> Result<Option<(u8, Vec<u8>)>, Error> {
        let (piece, bytes) = Piece::decode(record).ok_or(Error::Malformed)?;
        let known = self.partial.iter().rposition(|partial| partial.id == piece.id);
        let fresh = || Partial { id: piece.id, len: piece.len, bytes: Some(Vec::new()) };
        let mut partial = known.map_or_else(fresh, |index| self.partial.remove(index));
        let result = self.extend(&mut partial, piece, bytes);
        if result == Err(Error::OutOfMemory) {
            self.partial.push(partial);
            return Err(Error::OutOfMemory);
        }
        if result.is_err() {
            partial.bytes = None;
        }
        let is_last = piece.offset + bytes.len() as u64 == piece.len;
        if is_last {
            return result.map(|()| partial.bytes.map(|bytes| (piece.tag, bytes)));
        }
        self.partial.push(partial);
        result.and(self.make_room()).map(|()| None)
    }

    fn extend(&self, partial: &mut Partial, piece: Piece, bytes: &[u8]) -> Result<(), Error> {
        let Some(whole) = &mut partial.bytes else { return Ok(()) };
        if piece.len > self.limit as u64 {
            return Err(Error::TooLarge { announced: piece.len });
        }
        if piece.len != partial.len || piece.offset != whole.len() as u64 {
            return Err(Error::Incomplete);
        }
        whole.try_reserve(bytes.len()).map_err(|_| Error::OutOfMemory)?;
        whole.extend_from_slice(bytes);
        Ok(())
    }

    /// Drops the message that has waited longest, if there are too many or they hold too much.
    fn make_room(&mut self) -> Result<(), Error> {
        let held: usize =
            self.partial.iter().flat_map(|partial| &partial.bytes).map(Vec::len).sum();
        let crowded =
            self.partial.len() > MOST_PARTIAL || held > self.limit.saturating_mul(PARTIAL_FACTOR);
        match crowded.then(|| self.partial.remove(0)) {
            Some(Partial { bytes: Some(_), .. }) => Err(Error::Incomplete),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(id: u64, len: u64, offset: u64, bytes: &[u8]) -> Vec<u8> {
        [&Piece { id, len, offset, tag: id as u8 }.encode()[..], bytes].concat()
    }

    #[test]
    fn a_header_has_the_documented_bytes() {
        let expected =
            [[0, 0, 0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 0, 1, 0], [0, 0, 0, 0, 0, 0, 0, 2]];
        assert_eq!(record(1, 256, 2, b"x"), [expected.as_flattened(), &[1], b"x"].concat());
    }

    #[test]
    fn mixed_messages_come_apart() {
        let mut assembler = Assembler::new(4);
        assert_eq!(assembler.push(&record(1, 4, 0, b"ab")), Ok(None));
        assert_eq!(assembler.push(&record(2, 2, 0, b"x")), Ok(None));
        assert_eq!(assembler.push(&record(3, 0, 0, b"")), Ok(Some((3, vec![]))));
        assert_eq!(assembler.push(&record(1, 4, 2, b"cd")), Ok(Some((1, b"abcd".to_vec()))));
        assert!(assembler.is_midway());
        assert_eq!(assembler.push(&record(2, 2, 1, b"y")), Ok(Some((2, b"xy".to_vec()))));
        assert!(!assembler.is_midway());
    }

    #[test]
    fn each_bad_message_is_reported_once() {
        let mut assembler = Assembler::new(4);
        assert_eq!(assembler.push(b"plain"), Err(Error::Malformed));
        assert_eq!(assembler.push(&record(1, 1, u64::MAX, b"x")), Err(Error::Malformed));
        assert_eq!(assembler.push(&record(1, 5, 0, b"abc")), Err(Error::TooLarge { announced: 5 }));
        assert_eq!(assembler.push(&record(1, 5, 3, b"de")), Ok(None));
        assert_eq!(assembler.push(&record(2, 4, 2, b"c")), Err(Error::Incomplete));
        assert_eq!(assembler.push(&record(2, 4, 3, b"d")), Ok(None));
    }

    #[test]
    fn abandoned_messages_do_not_pile_up() {
        let mut assembler = Assembler::new(4);
        let dropped = (0..100).filter(|&id| assembler.push(&record(id, 4, 0, b"ab")).is_err());
        assert_eq!(dropped.count(), 100 - 4 * PARTIAL_FACTOR / 2);
    }
}
