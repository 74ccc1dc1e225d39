//! A queue of records with one writer and one reader.
//!
//! The reader polls the header of the next record, not the writer's position, so a short message
//! reaches it in one cache line. Each side stores its position after every record. That is cheap
//! because the line stays its own: the peer reads it only when the ring looks full or stuck.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::{Error, Result};
use crate::memory::layout::{
    FIRST_LINE, HEADER, Header, LINE, RECEIVER, RING, SENDER, footprint, kind,
};
use crate::memory::region::{Access, SharedMemory};

/// How far ahead of itself the writer prefetches, unless one record is longer.
const PREFETCH_AHEAD: u64 = 48 * LINE as u64;

#[derive(Debug)]
pub struct Writer<S> {
    memory: S,
    position: u64,
    /// How far the writer may go: the reader's position when it was last read, plus the capacity.
    limit: u64,
}

impl<S: SharedMemory> Writer<S> {
    pub fn new(memory: S) -> Self {
        let limit = memory.view().capacity() as u64;
        Self { memory, position: 0, limit }
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The reader's position at the last [`refresh`](Self::refresh).
    #[inline]
    pub fn taken(&self) -> u64 {
        self.limit - self.memory.view().capacity() as u64
    }

    /// Reads the reader's position again.
    pub fn refresh(&mut self) -> Result<u64> {
        // Acquire: the reader is done with the bytes before this position.
        let taken = self.memory.view().load(RECEIVER.position, Acquire);
        if !(self.taken()..=self.position).contains(&taken) || !taken.is_multiple_of(LINE as u64) {
            return Err(Error::corrupt("position in the ring"));
        }
        self.limit = taken + self.memory.view().capacity() as u64;
        Ok(taken)
    }

    /// The position that the reader must reach before a payload of `len` bytes fits.
    #[inline]
    pub fn room_at(&self, len: usize) -> u64 {
        let (size, left) = (footprint(len), self.left_in_lap());
        let needed = if size <= left { size } else { left + size };
        (self.position + needed as u64).saturating_sub(self.memory.view().capacity() as u64)
    }

    /// The position that the reader must reach before `count` records of one line fit.
    pub fn room_for_lines_at(&self, count: usize) -> u64 {
        (self.position + (count * LINE) as u64).saturating_sub(self.memory.view().capacity() as u64)
    }

    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        if len <= FIRST_LINE {
            self.position < self.limit
        } else {
            self.room_at(len) <= self.taken()
        }
    }

    /// Publishes a record and gives the new position, or `None` if there is no room.
    #[inline(always)]
    pub fn push(&mut self, kind: u8, tag: u8, payload: &[u8]) -> Option<u64> {
        if !self.has_room(payload.len()) {
            return None;
        }
        let size = footprint(payload.len());
        if size > LINE && size > self.left_in_lap() {
            self.skip();
        }
        let (memory, position) = (self.memory.view(), self.position);
        let (at, next) = (offset(&memory, position), position + size as u64);
        clear_stale_header(&memory, next);
        // The reader polls the first line. Writing it last moves it between the caches only once.
        let (first, rest) = payload.split_at(payload.len().min(FIRST_LINE));
        // SAFETY: there is room, so the reader has left these bytes, and it does not come back to
        // them before the header is stored.
        unsafe {
            if !rest.is_empty() {
                memory.write(at + LINE, rest);
            }
            memory.write(at + HEADER, first);
        }
        memory.store(at, Header::new(position, kind, tag, payload.len()).0, Release);
        memory.store(SENDER.position, next, Release);
        self.position = next;

        // Free lines are still in the reader's cache from the last lap, and slow to get back.
        let ahead = PREFETCH_AHEAD.max((size + LINE) as u64);
        if next + ahead <= self.limit {
            for line in (next + ahead - size as u64..next + ahead).step_by(LINE) {
                memory.prefetch(offset(&memory, line));
            }
        }
        Some(next)
    }

    /// Fills the rest of the lap, because a record never wraps.
    #[cold]
    fn skip(&mut self) {
        let (memory, next) = (self.memory.view(), self.position + self.left_in_lap() as u64);
        clear_stale_header(&memory, next);
        let header = Header::new(self.position, kind::SKIP, 0, 0);
        memory.store(offset(&memory, self.position), header.0, Release);
        self.position = next;
    }

    #[inline]
    fn left_in_lap(&self) -> usize {
        RING + self.memory.view().capacity() - offset(&self.memory.view(), self.position)
    }
}

/// Makes sure that the ring looks empty at `position`, where the reader will poll next. The word
/// there may be payload of an earlier lap that happens to look like a header. If the ring is full
/// it is a header that is still unread, which has the last lap's sequence and is left alone.
#[inline(always)]
fn clear_stale_header(memory: &impl Access, position: u64) {
    let stale = memory.load(offset(memory, position), Relaxed);
    if Header(stale).is_for(position) {
        memory.store(offset(memory, position), !stale, Relaxed);
    }
}

#[derive(Debug)]
pub struct Reader<S> {
    memory: S,
    position: u64,
}

/// The place of the next record. It holds all that it needs by value, so that nothing has to be
/// loaded between a record's arrival and its use.
pub struct Cursor<'a, S: SharedMemory + 'a> {
    memory: S::View<'a>,
    position: u64,
    reader: &'a mut u64,
}

/// The next record. It stays in the ring until [`take`](Self::take).
pub struct Record<'a, S: SharedMemory> {
    cursor: Cursor<'a, S>,
    header: Header,
    size: usize,
}

impl<S: SharedMemory> Reader<S> {
    pub fn new(memory: S) -> Self {
        Self { memory, position: 0 }
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    #[inline(always)]
    pub fn cursor(&mut self) -> Cursor<'_, S> {
        Cursor { memory: self.memory.view(), position: self.position, reader: &mut self.position }
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        header_at(&self.memory.view(), self.position).is_some()
    }

    /// Whether a message waits, perhaps behind records that only add or drop segments.
    pub fn has_message(&self) -> bool {
        let memory = self.memory.view();
        let lap = (self.position..).step_by(LINE).take(memory.capacity() / LINE);
        let mut headers = lap.map_while(|position| header_at(&memory, position));
        headers.any(|header| !matches!(header.kind(), kind::ADD_SEGMENT | kind::DROP_SEGMENT))
    }

    pub fn peek(&mut self) -> Result<Option<Record<'_, S>>> {
        let cursor = self.cursor();
        let Some(header) = cursor.header() else { return Ok(None) };
        cursor.record(header).map(Some).ok_or_else(|| Error::corrupt("record header"))
    }

    /// The next record, if it is a message of up to `limit` bytes in the ring, with no descriptors.
    #[inline]
    pub fn peek_plain(&mut self, limit: usize) -> Option<Record<'_, S>> {
        let (cursor, limit) = (self.cursor(), limit.try_into().unwrap_or(u16::MAX));
        let header = cursor.header().filter(|header| header.is_plain(limit))?;
        cursor.record(header)
    }
}

impl<'a, S: SharedMemory> Cursor<'a, S> {
    #[inline(always)]
    pub fn header(&self) -> Option<Header> {
        header_at(&self.memory, self.position)
    }

    /// Takes a record whose header claims a single line. It lends all the line's payload bytes to
    /// `read`, and gives the reader's new position as well.
    #[inline(always)]
    pub fn take_line<T>(self, read: impl FnOnce(&[u8; FIRST_LINE]) -> T) -> (T, u64) {
        let record = Record { cursor: self, header: Header(FIRST_LINE as u64), size: LINE };
        (read(&record.payload().as_chunks().0[0]), record.take())
    }

    /// The record whose header [`header`](Self::header) gave, unless it would overrun the ring.
    #[inline(always)]
    fn record(self, header: Header) -> Option<Record<'a, S>> {
        let left = RING + self.memory.capacity() - offset(&self.memory, self.position);
        if header.len() > FIRST_LINE && footprint(header.len()) > left {
            return None;
        }
        let size = if header.kind() == kind::SKIP { left } else { footprint(header.len()) };
        Some(Record { cursor: self, header, size })
    }
}

impl<S: SharedMemory> Record<'_, S> {
    #[inline]
    pub fn header(&self) -> Header {
        self.header
    }

    #[inline(always)]
    pub fn payload(&self) -> &[u8] {
        let Cursor { memory, position, .. } = &self.cursor;
        // SAFETY: the bytes are inside this record, which the writer leaves alone until `take`,
        // and that ends the borrow.
        unsafe { memory.bytes(offset(memory, *position) + HEADER, self.header.len()) }
    }

    /// A payload of numbers. Each is read once, so the peer cannot change it after a check.
    pub fn words<const N: usize>(&self) -> Result<[u64; N]> {
        let Cursor { memory, position, .. } = &self.cursor;
        let at = offset(memory, *position) + HEADER;
        let read = |index| memory.load(at + index * 8, Relaxed);
        let words = (self.header.len() == N * 8).then(|| std::array::from_fn(read));
        words.ok_or_else(|| Error::corrupt("record length"))
    }

    /// Frees the record, and gives the reader's new position.
    #[inline(always)]
    pub fn take(self) -> u64 {
        let next = self.cursor.position + self.size as u64;
        *self.cursor.reader = next;
        self.cursor.memory.store(RECEIVER.position, next, Release);
        next
    }
}

/// The reader's position once a quarter of a full queue is free. A writer first waits a moment for
/// this, so that a slow reader does not have to wake it for every message.
pub fn batch_position(written: u64, capacity: usize) -> u64 {
    written.saturating_sub((capacity - capacity / 4) as u64)
}

/// The writer's position, in either kind of ring. Every record before it is visible from then on.
pub fn written(memory: &impl Access) -> u64 {
    memory.load(SENDER.position, Acquire)
}

/// Whether the writer is past the reader's `position`, and yet the reader finds no record there. A
/// damaged header would otherwise hide its record, and all that follow, for ever.
pub fn hides_record(memory: &impl Access, position: u64, has_record: impl Fn() -> bool) -> bool {
    written(memory) > position && !has_record()
}

#[inline(always)]
fn header_at(memory: &impl Access, position: u64) -> Option<Header> {
    let header = Header(memory.load(offset(memory, position), Acquire));
    header.is_for(position).then_some(header)
}

#[inline]
fn offset(memory: &impl Access, position: u64) -> usize {
    RING + (position as usize & (memory.capacity() - 1) & !(LINE - 1))
}
