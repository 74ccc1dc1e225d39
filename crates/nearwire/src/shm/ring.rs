//! A queue of records with one writer and one reader.
//!
//! The reader polls the header of the next record, not the writer's position, so a short message
//! reaches it in one cache line. Each side stores its position after every record. That is cheap
//! because the line stays its own: the peer reads it only when the ring looks full or stuck.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{FIRST_LINE, HEADER, Header, LINE, RECEIVER, RING, SENDER, footprint, kind};
use super::region::Shared;

/// The peer wrote something that the protocol rules out.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

#[derive(Debug)]
pub struct Writer<S> {
    memory: S,
    position: u64,
    /// The reader's position when last seen.
    taken: u64,
}

impl<S: Shared> Writer<S> {
    pub fn new(memory: S) -> Self {
        Self { memory, position: 0, taken: 0 }
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    #[inline]
    pub fn taken(&self) -> u64 {
        self.taken
    }

    /// Reads the reader's position again.
    pub fn refresh(&mut self) -> Result<u64, Corrupt> {
        // Acquire: the reader is done with the bytes before this position.
        let taken = self.memory.load(RECEIVER.position, Acquire);
        if !(self.taken..=self.position).contains(&taken) || !taken.is_multiple_of(LINE as u64) {
            return Err(Corrupt);
        }
        self.taken = taken;
        Ok(taken)
    }

    /// The position that the reader must reach before a payload of `len` bytes fits.
    #[inline]
    pub fn room_at(&self, len: usize) -> u64 {
        let (size, left) = (footprint(len), self.left_in_lap());
        let needed = if size <= left { size } else { left + size };
        (self.position + needed as u64).saturating_sub(self.memory.capacity() as u64)
    }

    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.room_at(len) <= self.taken
    }

    /// Publishes a record, for which there must be room.
    #[inline(always)]
    pub fn push(&mut self, kind: u8, tag: u8, payload: &[u8]) {
        assert!(self.has_room(payload.len()));
        let size = footprint(payload.len());
        if size > self.left_in_lap() {
            self.skip();
        }
        let at = offset(&self.memory, self.position) + HEADER;
        // The reader polls the first line, so that one is written last and taken from it once.
        let (first, rest) = payload.split_at(payload.len().min(FIRST_LINE));
        // SAFETY: there is room, so the reader has left these bytes, and it does not come back to
        // them before the header is stored.
        unsafe {
            if !rest.is_empty() {
                self.memory.write(at + FIRST_LINE, rest);
            }
            self.memory.write(at, first);
        }
        self.publish(Header::new(self.position, kind, tag, payload.len()), size);
    }

    #[cold]
    fn skip(&mut self) {
        self.publish(Header::new(self.position, kind::SKIP, 0, 0), self.left_in_lap());
    }

    #[inline(always)]
    fn publish(&mut self, header: Header, size: usize) {
        // The reader polls the word after this record next. It may be payload from an earlier lap
        // that happens to look like the next header. If the ring is full it is a header that is
        // still unread, but that has the mark of the last lap and is left alone.
        let next = self.position + size as u64;
        let stale = self.memory.load(offset(&self.memory, next), Relaxed);
        if Header(stale).is_for(next) {
            self.memory.store(offset(&self.memory, next), !stale, Relaxed);
        }
        self.memory.store(offset(&self.memory, self.position), header.0, Release);
        self.position = next;
        self.memory.store(SENDER.position, next, Release);
    }

    #[inline]
    fn left_in_lap(&self) -> usize {
        RING + self.memory.capacity() - offset(&self.memory, self.position)
    }
}

#[derive(Debug)]
pub struct Reader<S> {
    memory: S,
    position: u64,
}

/// The next record. It stays in the ring until [`take`](Self::take).
pub struct Record<'a, S> {
    reader: &'a mut Reader<S>,
    header: Header,
    size: usize,
}

impl<S: Shared> Reader<S> {
    pub fn new(memory: S) -> Self {
        Self { memory, position: 0 }
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    #[inline]
    fn header(&self) -> Option<Header> {
        let header = Header(self.memory.load(offset(&self.memory, self.position), Acquire));
        header.is_for(self.position).then_some(header)
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        self.header().is_some()
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Record<'_, S>>, Corrupt> {
        let Some(header) = self.header() else { return Ok(None) };
        let left = RING + self.memory.capacity() - offset(&self.memory, self.position);
        if footprint(header.len()) > left {
            return Err(Corrupt);
        }
        let size = if header.kind() == kind::SKIP { left } else { footprint(header.len()) };
        Ok(Some(Record { reader: self, header, size }))
    }

    /// Checks that a ring that looks empty is so. A damaged header would hide its record, and all
    /// that follow, for ever.
    pub fn audit(&self) -> Result<(), Corrupt> {
        let written = self.memory.load(SENDER.position, Acquire);
        if written > self.position && !self.has_record() { Err(Corrupt) } else { Ok(()) }
    }
}

impl<S: Shared> Record<'_, S> {
    #[inline]
    pub fn header(&self) -> Header {
        self.header
    }

    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.bytes(self.header.len())
    }

    /// A payload of numbers. Each is read once, so the peer cannot change it after a check.
    pub fn words<const N: usize>(&self) -> Result<[u64; N], Corrupt> {
        let Reader { memory, position } = &*self.reader;
        let at = offset(memory, *position) + HEADER;
        let read = |index| memory.load(at + index * 8, Relaxed);
        if self.header.len() == N * 8 { Ok(std::array::from_fn(read)) } else { Err(Corrupt) }
    }

    /// The payload, and whatever follows it in a record of a single line.
    #[inline]
    pub fn first_line(&self) -> &[u8] {
        self.bytes(FIRST_LINE)
    }

    #[inline]
    fn bytes(&self, len: usize) -> &[u8] {
        let Reader { memory, position } = &*self.reader;
        // SAFETY: the bytes are inside this record, which the writer leaves alone until `take`,
        // and that ends the borrow.
        unsafe { memory.bytes(offset(memory, *position) + HEADER, len) }
    }

    #[inline]
    pub fn take(self) {
        self.reader.position += self.size as u64;
        self.reader.memory.store(RECEIVER.position, self.reader.position, Release);
    }
}

#[inline]
fn offset(memory: &impl Shared, position: u64) -> usize {
    RING + (position as usize & (memory.capacity() - 1))
}
