//! Messages on a byte stream: the payload's length, one tag byte, then the payload.
//!
//! A length up to 253 is one byte. Up to 65,535 it is 254 and two bytes; above that, 255 and eight
//! bytes. Both are big-endian.

use std::fmt;

/// A decoder's first buffer.
const FIRST_BUFFER: usize = 4 << 10;
/// How far the buffer grows to take many small frames in one read.
const BATCH_BUFFER: usize = 128 << 10;
/// No buffer above this size is kept for a later frame.
const KEPT_BUFFER: usize = 2 * BATCH_BUFFER;

/// What `malloc` aligns to.
const ALIGNMENT: usize = 16;

/// How a byte stream is cut into messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Framing {
    /// A [`Header`] before each message.
    #[default]
    Frames,
    /// Each message is a line. LF or CRLF ends it, and so does the end of the stream.
    Lines,
    /// Not at all: a message is whatever bytes have arrived.
    None,
}

/// The bytes in front of a payload.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    bytes: [u8; 10],
    size: usize,
}

impl Header {
    /// Says that a sender failed, where a cut frame would swallow the next sender's bytes. It
    /// announces 2<sup>63</sup> bytes, and none follow.
    pub const ABORT: Self = Self { bytes: [255, 128, 0, 0, 0, 0, 0, 0, 0, 0], size: 10 };

    /// Encodes the header for a payload of `len` bytes.
    #[inline]
    pub fn new(len: usize, tag: u8) -> Self {
        let mut bytes = [0; 10];
        let size = if len <= 253 {
            bytes[0] = len as u8;
            2
        } else if let Ok(len) = u16::try_from(len) {
            bytes[0] = 254;
            bytes[1..3].copy_from_slice(&len.to_be_bytes());
            4
        } else {
            bytes[0] = 255;
            bytes[1..9].copy_from_slice(&(len as u64).to_be_bytes());
            10
        };
        bytes[size - 1] = tag;
        Self { bytes, size }
    }

    /// Reads the header that `bytes` start with: the payload's length, the tag, and its own size.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<(u64, u8, usize)> {
        match *bytes {
            [len @ 0..=253, tag, ..] => Some((len.into(), tag, 2)),
            [254, a, b, tag, ..] => Some((u16::from_be_bytes([a, b]).into(), tag, 4)),
            [255, a, b, c, d, e, f, g, h, tag, ..] => {
                Some((u64::from_be_bytes([a, b, c, d, e, f, g, h]), tag, 10))
            }
            _ => None,
        }
    }

    /// The encoded header.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.size]
    }
}

/// Why a [`Decoder`] cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// A header announces more than the limit.
    TooLarge {
        /// The payload length in the header, or the length of a line so far.
        announced: u64,
    },
    /// The buffer could not grow. Nothing is lost, and the call can be repeated.
    OutOfMemory,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge { announced } => {
                write!(f, "a frame of {announced} bytes is over the limit")
            }
            Self::OutOfMemory => f.write_str("no memory for the rest of a frame"),
        }
    }
}

impl std::error::Error for Error {}

/// Where the parts of the first buffered frame lie, counted from its first byte.
#[derive(Clone, Copy, Debug)]
struct Extent {
    tag: u8,
    /// Where the payload starts, and its length.
    payload: usize,
    len: usize,
    /// Where the next frame starts.
    end: usize,
}

/// Cuts a byte stream into frames.
///
/// A header alone cannot make it allocate: its buffer grows only as bytes arrive, or at once to the
/// size of the last large frame that did arrive.
#[derive(Debug)]
pub struct Decoder {
    /// The bytes from `start` to `end` have arrived and are not yet taken.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    limit: usize,
    /// The room that the last large frame took.
    last_large: usize,
    framing: Framing,
    /// How many bytes of the first line are known to hold no LF.
    searched: usize,
    /// Whether the stream has ended.
    finished: bool,
    /// The bytes of a refused frame that are still to be thrown away. A line's length is not known,
    /// so for a line any number but 0 means everything up to its LF.
    skipping: u64,
}

impl Decoder {
    /// A decoder that refuses payloads over `limit` bytes.
    pub fn new(framing: Framing, limit: usize) -> Self {
        let limit = limit.min(isize::MAX as usize);
        Self {
            buffer: Vec::new(),
            start: 0,
            end: 0,
            limit,
            last_large: 0,
            framing,
            searched: 0,
            finished: false,
            skipping: 0,
        }
    }

    /// Room for the next bytes of the stream, never empty. Call [`filled`](Self::filled) after.
    pub fn space(&mut self) -> Result<&mut [u8], Error> {
        let was_full = self.end == self.buffer.len();
        let frame = self.extent().ok().flatten();
        // A large frame takes this buffer along, and its payload may then be read as numbers. So it
        // is moved to where its payload is aligned. Other frames move to the front.
        let large = frame.filter(|frame| frame.end > KEPT_BUFFER);
        let start = large.map_or(0, |frame| frame.payload.wrapping_neg() % ALIGNMENT);
        let (size, end) = (self.buffer.len(), start + self.buffered());
        if end == 0 && size > KEPT_BUFFER {
            self.buffer = Vec::new();
            (self.start, self.end) = (0, 0);
            self.grow(FIRST_BUFFER)?;
        } else if end >= size || (was_full && size < BATCH_BUFFER) {
            // Either there is no room, or the last read filled it and a larger one may take more.
            let doubled = size.saturating_mul(2).max(FIRST_BUFFER);
            let frame_end = self.extent()?.map_or(0, |frame| start + frame.end);
            let is_for_one_frame = frame_end > end.max(BATCH_BUFFER);
            let for_one_frame = doubled.max(self.last_large).min(frame_end);
            self.grow(if is_for_one_frame { for_one_frame } else { doubled })?;
        }
        if self.start != start {
            self.buffer.copy_within(self.start..self.end, start);
            (self.start, self.end) = (start, end);
        }
        Ok(&mut self.buffer[self.end..])
    }

    /// Records that the first `count` bytes of [`space`](Self::space) now hold stream data.
    pub fn filled(&mut self, count: usize) {
        self.end = self.end.saturating_add(count).min(self.buffer.len());
        self.search();
    }

    /// In place of [`space`](Self::space) and [`filled`](Self::filled), for a reader that appends to
    /// a vector. `read` gets the bytes that are not yet taken, and must only add to them.
    pub fn append<T>(&mut self, read: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        self.buffer.truncate(self.end);
        self.buffer.drain(..self.start);
        let outcome = read(&mut self.buffer);
        self.start = 0;
        self.end = self.buffer.len();
        self.search();
        outcome
    }

    /// The tag, the payload's length and the payload so far of a next frame that is incomplete, and
    /// with its header longer than `size`. To read the rest elsewhere, call [`clear`](Self::clear).
    pub fn peek_longer_than(&self, size: usize) -> Option<(u8, usize, &[u8])> {
        let frame = self.extent().ok()??;
        let arrived = &self.buffer[self.start + frame.payload..self.end];
        (frame.end > size && arrived.len() < frame.len).then_some((frame.tag, frame.len, arrived))
    }

    /// Forgets the bytes that are not yet taken. The next byte must start a frame.
    pub fn clear(&mut self) {
        self.start = self.end;
        self.searched = 0;
    }

    /// After [`Error::TooLarge`], throws that message away as it arrives, and goes on behind it.
    pub fn skip(&mut self) {
        if let Err(Error::TooLarge { announced }) = self.extent() {
            let header = match Header::parse(&self.buffer[self.start..self.end]) {
                Some((_, _, size)) if self.framing == Framing::Frames => size,
                _ => 0,
            };
            self.skipping = announced.saturating_add(header as u64);
            self.searched = 0;
            self.search();
        }
    }

    /// Records the end of the stream, which completes a last line.
    pub fn finish(&mut self) {
        self.finished = true;
    }

    /// Throws away what has come of a refused frame, and looks for the end of the first line. Call
    /// it whenever bytes were added or taken.
    fn search(&mut self) {
        if self.skipping > 0 {
            let bytes = &self.buffer[self.start..self.end];
            let rest = match self.framing {
                Framing::Lines => bytes
                    .iter()
                    .position(|&byte| byte == b'\n')
                    .map_or(u64::MAX, |at| at as u64 + 1),
                _ => self.skipping,
            };
            let count = rest.min(bytes.len() as u64);
            self.start += count as usize;
            self.skipping = rest - count;
        }
        if self.framing == Framing::Lines {
            let rest = &self.buffer[self.start + self.searched..self.end];
            self.searched += rest.iter().position(|&byte| byte == b'\n').unwrap_or(rest.len());
        }
    }

    /// The tag and payload of the next frame, if all of it has arrived. It stays buffered.
    #[inline]
    pub fn peek(&self) -> Result<Option<(u8, &[u8])>, Error> {
        let bytes = &self.buffer[self.start..self.end];
        Ok(self
            .extent()?
            .filter(|frame| frame.end <= bytes.len())
            .map(|frame| (frame.tag, &bytes[frame.payload..][..frame.len])))
    }

    /// Takes the tag and payload of the next frame, if all of it has arrived.
    #[inline]
    pub fn next_frame(&mut self) -> Result<Option<(u8, &[u8])>, Error> {
        let Some(frame) = self.extent()?.filter(|frame| frame.end <= self.buffered()) else {
            return Ok(None);
        };
        let payload = self.start + frame.payload;
        self.start += frame.end;
        self.searched = 0;
        self.search();
        Ok(Some((frame.tag, &self.buffer[payload..][..frame.len])))
    }

    /// Takes the next frame together with the buffer, if it is whole and large. That saves a copy, and
    /// leaves an idle decoder small. Gives the tag, the buffer, and where in it the payload starts.
    #[inline]
    pub fn take_large(&mut self) -> Option<(u8, Vec<u8>, usize)> {
        if self.buffered() <= KEPT_BUFFER {
            return None;
        }
        let frame = self.extent().ok()??;
        if frame.end <= KEPT_BUFFER || frame.end > self.buffered() {
            return None;
        }
        let (payload, rest) = (self.start + frame.payload, self.start + frame.end..self.end);
        let mut next = Vec::new();
        next.try_reserve_exact(rest.len()).ok()?;
        next.extend_from_slice(&self.buffer[rest]);
        (self.start, self.end) = (0, next.len());
        self.searched = 0;
        self.last_large = frame.end + ALIGNMENT;
        let mut buffer = std::mem::replace(&mut self.buffer, next);
        self.search();
        buffer.truncate(payload + frame.len);
        buffer.shrink_to_fit();
        Some((frame.tag, buffer, payload))
    }

    /// Takes [`Header::ABORT`] if that comes next, and says whether it did.
    pub fn take_abort(&mut self) -> bool {
        let bytes = &self.buffer[self.start..self.end];
        let is_next =
            self.framing == Framing::Frames && bytes.starts_with(Header::ABORT.as_bytes());
        self.start += if is_next { Header::ABORT.size } else { 0 };
        is_next
    }

    /// Bytes that arrived and were not yet taken. At the end of a stream, they are a cut frame.
    pub fn buffered(&self) -> usize {
        self.end - self.start
    }

    /// Where the first frame lies, once that is known. With a header, that is before all of it has
    /// arrived.
    #[inline]
    fn extent(&self) -> Result<Option<Extent>, Error> {
        let bytes = &self.buffer[self.start..self.end];
        let within_limit = |announced: u64| match usize::try_from(announced) {
            Ok(len) if len <= self.limit => Ok(len),
            _ => Err(Error::TooLarge { announced }),
        };
        let bare = |len, end| Extent { tag: 0, payload: 0, len, end };
        let (announced, tag, payload) = match (self.framing, bytes) {
            (_, []) => return Ok(None),
            (Framing::None, _) => {
                let len = within_limit(bytes.len().min(self.limit).max(1) as u64)?;
                return Ok(Some(bare(len, len)));
            }
            (Framing::Lines, _) => {
                let line = &bytes[..self.searched];
                let len = within_limit(line.strip_suffix(b"\r").unwrap_or(line).len() as u64)?;
                let has_lf = bytes.len() > line.len();
                let end = line.len() + usize::from(has_lf);
                return Ok((has_lf || self.finished).then_some(bare(len, end)));
            }
            _ => match Header::parse(bytes) {
                Some(header) => header,
                None => return Ok(None),
            },
        };
        let len = within_limit(announced)?;
        Ok(Some(Extent { tag, payload, len, end: payload + len }))
    }

    fn grow(&mut self, size: usize) -> Result<(), Error> {
        self.buffer.try_reserve_exact(size - self.buffer.len()).map_err(|_| Error::OutOfMemory)?;
        self.buffer.resize(size, 0);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn decode(
        decoder: &mut Decoder,
        mut bytes: &[u8],
        step: usize,
    ) -> Result<Vec<(u8, Vec<u8>)>, Error> {
        let mut frames = Vec::new();
        while !bytes.is_empty() {
            let space = decoder.space()?;
            let count = space.len().min(step).min(bytes.len());
            assert!(count > 0);
            space[..count].copy_from_slice(&bytes[..count]);
            decoder.filled(count);
            bytes = &bytes[count..];
            if let Some((tag, buffer, start)) = decoder.take_large() {
                frames.push((tag, buffer[start..].to_vec()));
            }
            while let Some((tag, payload)) = decoder.next_frame()? {
                frames.push((tag, payload.to_vec()));
            }
        }
        Ok(frames)
    }

    #[test]
    fn headers_have_the_documented_bytes() {
        assert_eq!(Header::new(0, 0).as_bytes(), [0, 0]);
        assert_eq!(Header::new(253, 9).as_bytes(), [253, 9]);
        assert_eq!(Header::new(254, 9).as_bytes(), [254, 0, 254, 9]);
        assert_eq!(Header::new(65_535, 9).as_bytes(), [254, 255, 255, 9]);
        assert_eq!(Header::new(65_536, 9).as_bytes(), [255, 0, 0, 0, 0, 0, 1, 0, 0, 9]);
    }

    #[test]
    fn a_length_over_the_limit_is_refused_from_its_header() {
        let refused =
            decode(&mut Decoder::new(Framing::Frames, 1000), Header::new(1001, 0).as_bytes(), 1);
        assert_eq!(refused, Err(Error::TooLarge { announced: 1001 }));
        let refused = decode(&mut Decoder::new(Framing::Frames, usize::MAX), &[255; 10], 1);
        assert_eq!(refused, Err(Error::TooLarge { announced: u64::MAX }));
    }

    #[test]
    fn memory_follows_the_bytes_that_arrived() {
        let mut decoder = Decoder::new(Framing::Frames, 1 << 30);
        let bytes = [Header::new(1 << 30, 0).as_bytes(), &[0; 300_000]].concat();
        assert_eq!(decode(&mut decoder, &bytes, 5000), Ok(vec![]));
        assert!(decoder.buffer.capacity() <= 600_000);
    }

    #[test]
    fn a_large_buffer_is_freed_once_frames_are_small() {
        let mut decoder = Decoder::new(Framing::Frames, 1 << 30);
        for len in [8 << 20, 1, 1] {
            let bytes = [Header::new(len, 0).as_bytes(), &vec![0; len]].concat();
            assert_eq!(decode(&mut decoder, &bytes, usize::MAX).unwrap().len(), 1);
        }
        assert_eq!(decoder.buffer.capacity(), FIRST_BUFFER);
    }

    #[test]
    fn a_large_frame_takes_its_buffer_along_and_leaves_what_follows() {
        let payload = vec![7; 1 << 20];
        let framed = [Header::new(payload.len(), 0).as_bytes(), &payload, &[1, 0, 9]].concat();
        let lines = [&payload[..], b"\r\n\x09\n"].concat();
        for (framing, bytes) in [(Framing::Frames, framed), (Framing::Lines, lines)] {
            let (mut decoder, mut bytes) = (Decoder::new(framing, 1 << 30), &bytes[..]);
            let (_, buffer, start) = loop {
                let count = std::io::Read::read(&mut bytes, decoder.space().unwrap()).unwrap();
                decoder.filled(count);
                if let Some(large) = decoder.take_large() {
                    break large;
                }
            };
            assert_eq!(start % ALIGNMENT, 0);
            assert!(buffer[start..] == payload && decoder.buffer.capacity() < FIRST_BUFFER);
            let rest =
                decoder.next_frame().unwrap().map(|(tag, bytes)| vec![(tag, bytes.to_vec())]);
            assert_eq!(rest.or(decode(&mut decoder, bytes, 9).ok()), Some(vec![(0, vec![9])]));
        }
    }

    #[test]
    fn the_rest_of_a_long_frame_can_be_read_elsewhere() {
        let mut decoder = Decoder::new(Framing::Frames, 100);
        decoder.append(|bytes| bytes.extend([1, 0, 5, 50, 7, 1, 2]));
        assert_eq!(decoder.peek_longer_than(0), None);
        assert_eq!(decoder.next_frame(), Ok(Some((0, &[5][..]))));
        assert_eq!(decoder.peek_longer_than(52), None);
        assert_eq!(decoder.peek_longer_than(51), Some((7, 50, &[1, 2][..])));
        decoder.clear();
        decoder.append(|bytes| bytes.extend([1, 3, 9]));
        assert_eq!(decoder.next_frame(), Ok(Some((3, &[9][..]))));
    }

    #[test]
    fn lines_end_in_lf_or_crlf_or_with_the_stream() {
        for step in 1..8 {
            let mut decoder = Decoder::new(Framing::Lines, 3);
            let lines = decode(&mut decoder, b"abc\r\n\n\xff\rx\nend", step).unwrap();
            assert_eq!(lines, [&b"abc"[..], b"", b"\xff\rx"].map(|line| (0, line.to_vec())));
            decoder.finish();
            assert_eq!(decoder.next_frame(), Ok(Some((0, &b"end"[..]))));
            assert_eq!(decoder.next_frame(), Ok(None));
            assert!(decode(&mut Decoder::new(Framing::Lines, 3), b"abcd", step).is_err());
        }
    }

    #[test]
    fn unframed_bytes_come_in_pieces_within_the_limit() {
        let pieces = decode(&mut Decoder::new(Framing::None, 2), b"abc", 9);
        assert_eq!(pieces, Ok(vec![(0, b"ab".to_vec()), (0, b"c".to_vec())]));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn frames_survive_any_split(
            shapes in prop::collection::vec(
                (any::<u8>(), prop_oneof![0..300usize, 65_530..65_540usize, 0..600_000usize]), 0..8),
            step in prop_oneof![1..20usize, 1..300_000usize],
        ) {
            let frames: Vec<(u8, Vec<u8>)> = shapes
                .iter()
                .map(|&(tag, len)| (tag, (0..len).map(|i| (i % 251) as u8 ^ tag).collect()))
                .collect();
            let bytes: Vec<u8> = frames
                .iter()
                .flat_map(|(tag, body)| [Header::new(body.len(), *tag).as_bytes(), body].concat())
                .collect();
            let mut decoder = Decoder::new(Framing::Frames, 600_000);
            prop_assert_eq!(decode(&mut decoder, &bytes, step), Ok(frames));
            prop_assert_eq!(decoder.buffered(), 0);
        }

        #[test]
        fn noise_decodes_the_same_however_it_is_split(
            bytes in prop::collection::vec(any::<u8>(), 0..2000),
            step in 1..50usize,
        ) {
            let whole = decode(&mut Decoder::new(Framing::Frames, 500), &bytes, usize::MAX);
            prop_assert_eq!(decode(&mut Decoder::new(Framing::Frames, 500), &bytes, step), whole);
        }
    }
}
