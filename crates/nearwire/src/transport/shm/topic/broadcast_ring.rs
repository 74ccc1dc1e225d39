//! A ring of one-line slots whose writer may overwrite what was not read.
//!
//! The reader copies a line and then checks that the writer had not come round to it, so small
//! messages need no read-modify-write. A large message keeps memory alive, so the two sides settle
//! who has it with one compare-and-swap on its stamp.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::memory::layout::{FIRST_LINE, HEADER, LINE, RECEIVER, RING, SENDER, Stamp, form};
use crate::memory::region::{Access, Shared};
use crate::transport::shm::ring::buffer::Corrupt;

/// The payload of a line.
pub type Words = [u64; FIRST_LINE / 8];

/// How many slots ahead of itself the writer prefetches.
const AHEAD: u64 = 48;

/// The slots for a reader that wants the newest `depth`. The rest give it time to copy a line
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

    /// Whether the reader has no more use for what `position` pointed to, as far as is known.
    pub fn is_past(&self, position: u64) -> bool {
        position < self.taken || position + slots(&self.memory.view()) < self.position
    }

    /// Reads the reader's position again.
    pub fn refresh(&mut self) -> Result<u64, Corrupt> {
        // Acquire: the reader is done with the messages before this position.
        let taken = self.memory.view().load(RECEIVER.position, Acquire);
        if !(self.taken..=self.position).contains(&taken) {
            return Err(Corrupt);
        }
        self.taken = taken;
        Ok(taken)
    }

    /// Publishes a line. A large message in its slot must have been claimed or revoked.
    #[inline(always)]
    pub fn push(&mut self, form: u8, tag: u8, len: u8, words: &[u64]) -> Stamp {
        let (memory, position) = (self.memory.view(), self.position);
        let at = offset(&memory, position);
        let stamp = Stamp::new(lap(&memory, position), form, tag, len);
        // A reader that sees any store after this, here or in the pool, sees that it was lapped.
        S::half_fence(Release);
        for (index, &word) in words.iter().take(FIRST_LINE / 8).enumerate() {
            memory.store(at + HEADER + index * 8, word, Relaxed);
        }
        memory.store(at, stamp.0, Release);
        self.position = position + 1;
        memory.store(SENDER.position, self.position, Release);
        memory.prefetch(offset(&memory, position + AHEAD));
        stamp
    }

    /// Asks for the next line ahead of a push.
    pub fn prefetch(&self) {
        self.memory.view().prefetch(offset(&self.memory.view(), self.position));
    }

    /// Takes a large message back. False if the reader has claimed it.
    pub fn revoke(&self, position: u64, stamp: Stamp) -> bool {
        let memory = self.memory.view();
        memory.exchange(offset(&memory, position), stamp.0, stamp.with_form(form::GONE).0)
    }
}

#[derive(Debug)]
pub struct Reader<S> {
    memory: S,
    position: u64,
    /// How many of the newest messages are wanted.
    depth: u64,
}

impl<S: Shared> Reader<S> {
    pub fn new(memory: S, depth: usize) -> Self {
        let depth = (depth as u64).min(slots(&memory.view()) - 1);
        Self { memory, position: 0, depth }
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The stamp in the next slot, if that has changed since the last lap.
    #[inline(always)]
    pub fn look(&self) -> Option<Stamp> {
        self.stamp_at(self.position)
    }

    #[inline(always)]
    fn stamp_at(&self, position: u64) -> Option<Stamp> {
        let memory = self.memory.view();
        let stamp = Stamp(memory.load(offset(&memory, position), Acquire));
        (!stamp.is_of(lap(&memory, position) - 1)).then_some(stamp)
    }

    /// The hot path: the line that [`look`](Self::look) found, unless it is too old or damaged.
    #[inline(always)]
    pub fn read(&self, stamp: Stamp) -> Option<Words> {
        let words = self.words();
        (self.is_fresh() && stamp.is_of(lap(&self.memory.view(), self.position))).then_some(words)
    }

    /// Like [`read`](Self::read), for a large message. Only claiming it shows that the words are
    /// whole and that it is still wanted.
    #[inline(always)]
    pub fn read_large(&self, stamp: Stamp) -> Option<Words> {
        (stamp.form() == form::LARGE && stamp.is_of(lap(&self.memory.view(), self.position)))
            .then(|| self.words())
    }

    #[inline(always)]
    fn words(&self) -> Words {
        let memory = self.memory.view();
        let at = offset(&memory, self.position) + HEADER;
        std::array::from_fn(|index| memory.load(at + index * 8, Relaxed))
    }

    /// Whether the next message is still among the newest, which shows that what was read of it is
    /// whole. Unlike the writer's position, the slot that tells is seldom written.
    #[inline(always)]
    fn is_fresh(&self) -> bool {
        S::half_fence(Acquire);
        self.stamp_at(self.position + self.depth).is_none()
    }

    /// Whether all that was read of the next message so far, in its line or in the pool, is whole.
    pub fn is_intact(&self) -> bool {
        self.is_fresh() || self.written() < self.position + slots(&self.memory.view())
    }

    pub fn slots(&self) -> u64 {
        slots(&self.memory.view())
    }

    pub fn written(&self) -> u64 {
        self.memory.view().load(SENDER.position, Acquire)
    }

    /// Skips to the oldest message that is wanted, adds those skipped to `missed`, and reads it.
    pub fn peek(&mut self, missed: &mut u64) -> Result<Option<(Stamp, Words)>, Corrupt> {
        loop {
            let Some(stamp) = self.look() else { return Ok(None) };
            if let Some(words) = self.read_large(stamp).or_else(|| self.read(stamp)) {
                return Ok(Some((stamp, words)));
            }
            let written = self.written();
            if written >> 62 != 0 {
                return Err(Corrupt);
            }
            let oldest = written.saturating_sub(self.depth).max(self.position);
            *missed += oldest - std::mem::replace(&mut self.position, oldest);
            // Being among the newest a moment ago is enough, or a flood would starve the reader.
            let (stamp, words) = (self.look().ok_or(Corrupt)?, self.words());
            if self.is_intact() {
                let expected = stamp.is_of(lap(&self.memory.view(), self.position));
                return if expected { Ok(Some((stamp, words))) } else { Err(Corrupt) };
            }
        }
    }

    /// Asks for the next line, so that reading it and claiming it are one transfer.
    pub fn prefetch(&self) {
        self.memory.view().prefetch(offset(&self.memory.view(), self.position));
    }

    /// Takes the next message, a large one. False if the writer has taken it back.
    pub fn claim(&self, stamp: Stamp) -> bool {
        let memory = self.memory.view();
        memory.exchange(offset(&memory, self.position), stamp.0, stamp.with_form(form::CLAIMED).0)
    }

    /// Moves past the next message, and gives the new position.
    #[inline(always)]
    pub fn advance(&mut self) -> u64 {
        self.position += 1;
        self.memory.view().store(RECEIVER.position, self.position, Release);
        self.position
    }

    /// Checks that a wheel that looks empty is so.
    pub fn audit(&self) -> Result<(), Corrupt> {
        if self.written() > self.position && self.look().is_none() { Err(Corrupt) } else { Ok(()) }
    }

    /// Whether the reader stands exactly where a writer that has stopped left off.
    pub fn is_at_end(&self) -> bool {
        self.written() == self.position
    }
}
