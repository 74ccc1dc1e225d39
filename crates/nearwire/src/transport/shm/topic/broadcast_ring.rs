//! A ring of one-line slots whose writer may overwrite what was not read.
//!
//! The reader copies a slot and then checks that the writer had not come round to it, so small
//! messages need no read-modify-write. A large message keeps memory alive, so the two sides settle
//! who has it with one compare-and-swap on its header.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::{Error, Result};
use crate::memory::copy::copy;
use crate::memory::layout::{
    FIRST_LINE, HEADER, LINE, RECEIVER, RING, SENDER, SlotHeader, slot_kind,
};
use crate::memory::region::{Access, SharedMemory};
use crate::transport::shm::ring::buffer::written;

/// The payload of a slot.
pub type Words = [u64; FIRST_LINE / 8];

/// Pads a payload that fits a slot.
#[inline(always)]
pub fn to_words(payload: &[u8]) -> Words {
    let mut line = [0; FIRST_LINE];
    copy(&mut line[..payload.len()], payload);
    std::array::from_fn(|index| u64::from_ne_bytes(line.as_chunks().0[index]))
}

#[inline(always)]
pub fn to_bytes(words: Words) -> [u8; FIRST_LINE] {
    let mut line = [0; FIRST_LINE];
    line.copy_from_slice(words.map(u64::to_ne_bytes).as_flattened());
    line
}

/// How many slots ahead of itself the writer prefetches.
const PREFETCH_AHEAD: u64 = 48;

/// The slots for a reader that wants the newest `depth`. The rest give it time to copy a slot
/// before the writer comes round.
pub fn slots_for(depth: usize) -> usize {
    (2 * depth).next_power_of_two().max(256)
}

#[inline(always)]
fn slots(memory: &impl Access) -> u64 {
    (memory.capacity() / LINE) as u64
}

#[inline(always)]
fn offset(memory: &impl Access, position: u64) -> usize {
    RING + ((position as usize).wrapping_mul(LINE) & (memory.capacity() - 1) & !(LINE - 1))
}

#[inline(always)]
fn lap(memory: &impl Access, position: u64) -> u64 {
    (position >> slots(memory).trailing_zeros()) + 1
}

#[inline(always)]
fn change_kind(memory: &impl Access, position: u64, header: SlotHeader, kind: u8) -> bool {
    memory.compare_exchange(offset(memory, position), header.0, header.with_kind(kind).0)
}

#[derive(Debug)]
pub struct Writer<S> {
    memory: S,
    position: u64,
    /// The reader's position when last seen.
    taken: u64,
}

impl<S: SharedMemory> Writer<S> {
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

    pub fn capacity(&self) -> usize {
        slots(&self.memory.view()) as usize
    }

    /// Whether the memory of the message at `position` may be reused: the reader was past it when
    /// last seen, or its slot has been overwritten.
    pub fn is_past(&self, position: u64) -> bool {
        position < self.taken || position + slots(&self.memory.view()) < self.position
    }

    /// Reads the reader's position again.
    pub fn refresh(&mut self) -> Result<u64> {
        // Acquire: the reader is done with the messages before this position.
        let taken = self.memory.view().load(RECEIVER.position, Acquire);
        if !(self.taken..=self.position).contains(&taken) {
            return Err(Error::corrupt("position in the ring"));
        }
        self.taken = taken;
        Ok(taken)
    }

    /// Publishes a slot. A large message in its slot must have been claimed or revoked.
    #[inline(always)]
    pub fn push(&mut self, kind: u8, tag: u8, len: u8, words: &[u64]) -> SlotHeader {
        let (memory, position) = (self.memory.view(), self.position);
        let at = offset(&memory, position);
        let header = SlotHeader::new(lap(&memory, position), kind, tag, len);
        // This orders the earlier headers before the stores that follow, here and in the pool. So a
        // reader that has copied any overwritten byte also sees a header that shows it was lapped.
        S::fence(Release);
        for (index, &word) in words.iter().take(FIRST_LINE / 8).enumerate() {
            memory.store(at + HEADER + index * 8, word, Relaxed);
        }
        memory.store(at, header.0, Release);
        self.position = position + 1;
        memory.store(SENDER.position, self.position, Release);
        memory.prefetch(offset(&memory, position + PREFETCH_AHEAD));
        header
    }

    /// Prefetches the next slot ahead of a push.
    pub fn prefetch(&self) {
        self.memory.view().prefetch(offset(&self.memory.view(), self.position));
    }

    /// Takes a large message back. False if the reader has claimed it.
    pub fn revoke(&self, position: u64, header: SlotHeader) -> bool {
        change_kind(&self.memory.view(), position, header, slot_kind::GONE)
    }
}

#[derive(Debug)]
pub struct Reader<S> {
    memory: S,
    position: u64,
    /// How many of the newest messages are wanted.
    depth: u64,
}

impl<S: SharedMemory> Reader<S> {
    pub fn new(memory: S, depth: usize) -> Self {
        let depth = (depth as u64).min(slots(&memory.view()) - 1);
        Self { memory, position: 0, depth }
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The header in the next slot, if that has changed since the last lap.
    #[inline(always)]
    pub fn header(&self) -> Option<SlotHeader> {
        self.header_at(self.position)
    }

    #[inline(always)]
    fn header_at(&self, position: u64) -> Option<SlotHeader> {
        let memory = self.memory.view();
        let header = SlotHeader(memory.load(offset(&memory, position), Acquire));
        (!header.is_from_lap(lap(&memory, position) - 1)).then_some(header)
    }

    /// The hot path: the slot that [`header`](Self::header) found, unless it is too old or damaged.
    #[inline(always)]
    pub fn read(&self, header: SlotHeader) -> Option<Words> {
        let words = self.words();
        (self.is_fresh() && header.is_from_lap(lap(&self.memory.view(), self.position)))
            .then_some(words)
    }

    /// Like [`read`](Self::read), for a large message. Only claiming it shows that the words are
    /// whole and that it is still wanted.
    #[inline(always)]
    pub fn read_large(&self, header: SlotHeader) -> Option<Words> {
        (header.kind() == slot_kind::LARGE
            && header.is_from_lap(lap(&self.memory.view(), self.position)))
        .then(|| self.words())
    }

    #[inline(always)]
    fn words(&self) -> Words {
        let memory = self.memory.view();
        let at = offset(&memory, self.position) + HEADER;
        std::array::from_fn(|index| memory.load(at + index * 8, Relaxed))
    }

    /// What the last slot that was taken holds now. It may be any mix of old and new.
    pub fn last(&self) -> (SlotHeader, Words) {
        let memory = self.memory.view();
        let at = offset(&memory, self.position.wrapping_sub(1));
        let words = std::array::from_fn(|index| memory.load(at + HEADER + index * 8, Relaxed));
        (SlotHeader(memory.load(at, Relaxed)), words)
    }

    /// Whether the next message is still among the newest, which shows that what was read of it is
    /// whole. It checks the slot `depth` further on, which is more likely to be in this CPU's cache
    /// than the writer's position, because it is written only once a lap.
    #[inline(always)]
    fn is_fresh(&self) -> bool {
        S::fence(Acquire);
        self.header_at(self.position + self.depth).is_none()
    }

    /// Whether all that was read of the next message so far, in its slot or in the pool, is whole.
    pub fn is_intact(&self) -> bool {
        self.is_fresh() || self.written() < self.position + slots(&self.memory.view())
    }

    pub fn capacity(&self) -> u64 {
        slots(&self.memory.view())
    }

    /// How many messages were published after the reader's position, overwritten or not.
    pub fn unread(&self) -> u64 {
        self.written().saturating_sub(self.position)
    }

    pub fn written(&self) -> u64 {
        written(&self.memory.view())
    }

    /// Skips to the oldest message that is wanted, adds those skipped to `missed`, and reads it.
    pub fn peek(&mut self, missed: &mut u64) -> Result<Option<(SlotHeader, Words)>> {
        let corrupt = || Error::corrupt("record header");
        loop {
            let Some(header) = self.header() else { return Ok(None) };
            if let Some(words) = self.read_large(header).or_else(|| self.read(header)) {
                return Ok(Some((header, words)));
            }
            let written = self.written();
            // No real writer gets this far, and sums of positions must not overflow.
            if written >> 62 != 0 {
                return Err(corrupt());
            }
            let oldest = written.saturating_sub(self.depth).max(self.position);
            *missed += oldest - self.position;
            self.position = oldest;
            // The message need only be whole, and not still among the newest. Otherwise a fast
            // writer could keep the reader skipping for ever.
            let (header, words) = (self.header().ok_or_else(corrupt)?, self.words());
            if self.is_intact() {
                let expected = header.is_from_lap(lap(&self.memory.view(), self.position));
                return if expected { Ok(Some((header, words))) } else { Err(corrupt()) };
            }
        }
    }

    /// Prefetches the next slot for writing, so that reading and claiming it take one cache miss.
    pub fn prefetch(&self) {
        self.memory.view().prefetch(offset(&self.memory.view(), self.position));
    }

    /// Takes the next message, a large one. False if the writer has taken it back.
    pub fn claim(&self, header: SlotHeader) -> bool {
        change_kind(&self.memory.view(), self.position, header, slot_kind::CLAIMED)
    }

    /// Moves past the next message, and gives the new position.
    #[inline(always)]
    pub fn advance(&mut self) -> u64 {
        self.position += 1;
        self.memory.view().store(RECEIVER.position, self.position, Release);
        self.position
    }
}
