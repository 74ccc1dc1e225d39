//! A client's queue of requests, from which several servers take. Its bytes are described in
//! [`layout`](crate::memory::layout#shared-services).
//!
//! A request waits until one compare-and-swap gives it a taker: a server, or the client itself, which
//! withdraws it. Only then may the client reuse the slot. So a server copies a request first and
//! claims it second, and if the claim succeeds, the copy is whole.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::address::options::Options;
use crate::error::{Error, Result};
use crate::memory::backing;
use crate::memory::layout::queue::{PAYLOAD, SLOT, SLOTS, TAKER_BITS, WAITING};
use crate::memory::layout::{Header, RING};
use crate::memory::region::{Access, Region, SharedMemory};

const CAPACITY: usize = SLOTS as usize * SLOT;

/// What a slot shows of the request at some position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The client has not come so far.
    Unwritten,
    Waiting,
    Taken {
        taker: u32,
    },
    /// It was taken, and so were all before the position `oldest`. The slot has a later request.
    Overwritten {
        oldest: u64,
    },
}

/// A copy of a slot's request.
#[derive(Debug)]
pub struct Entry {
    pub kind: u8,
    len: usize,
    words: [[u8; 8]; PAYLOAD / 8],
}

impl Entry {
    pub fn payload(&self) -> &[u8] {
        &self.words.as_flattened()[..self.len]
    }

    /// The payload's first four words.
    pub fn numbers(&self) -> [u64; 4] {
        std::array::from_fn(|index| u64::from_ne_bytes(self.words[index]))
    }
}

#[derive(Debug)]
pub struct Queue(Region);

#[inline(always)]
fn slot_at(position: u64) -> usize {
    RING + (position % SLOTS) as usize * SLOT
}

#[inline(always)]
fn state_word(position: u64, taker: u32) -> u64 {
    (position / SLOTS + 1) << TAKER_BITS | u64::from(taker)
}

impl Queue {
    /// An empty queue, and the file through which servers map it.
    pub fn create(options: &Options) -> Result<(OwnedFd, Self)> {
        let mut options = *options;
        options.capacity = CAPACITY;
        backing::create_region(&options).map(|(file, region)| (file, Self(region)))
    }

    pub fn map(file: BorrowedFd<'_>, options: &Options) -> Result<Self> {
        let region = backing::map_region(file, options)?;
        let is_right = region.view().capacity() == CAPACITY;
        if is_right { Ok(Self(region)) } else { Err(Error::corrupt("size of the queue")) }
    }

    /// Adds a request of up to [`PAYLOAD`] bytes. The one before it in its slot must have a taker.
    #[inline]
    pub fn publish(&self, position: u64, kind: u8, payload: &[u8]) {
        let slot = slot_at(position);
        let (whole, rest) = payload.as_chunks();
        let mut last = [0; 8];
        last[..rest.len()].copy_from_slice(rest);
        let words = whole.iter().chain((!rest.is_empty()).then_some(&last));
        for (index, &word) in words.enumerate() {
            self.0.store(slot + 16 + index * 8, u64::from_ne_bytes(word), Relaxed);
        }
        self.0.store(slot + 8, Header::new(0, kind, 0, payload.len()).0, Relaxed);
        self.0.store(slot, state_word(position, WAITING), Release);
    }

    #[inline(always)]
    pub fn state(&self, position: u64) -> State {
        let word = self.0.load(slot_at(position), Acquire);
        let (lap, taker) = (word >> TAKER_BITS, word as u32 % (1 << TAKER_BITS));
        match lap.checked_sub(position / SLOTS + 1) {
            None => State::Unwritten,
            Some(0) if taker == WAITING => State::Waiting,
            Some(0) => State::Taken { taker },
            Some(ahead) => State::Overwritten { oldest: position + (ahead - 1) * SLOTS + 1 },
        }
    }

    /// Copies a request that was seen waiting. The copy means nothing unless it is then claimed.
    #[inline]
    pub fn copy(&self, position: u64) -> Entry {
        let slot = slot_at(position);
        let header = Header(self.0.load(slot + 8, Relaxed));
        let len = header.len().min(PAYLOAD);
        let mut entry = Entry { kind: header.kind(), len, words: Default::default() };
        for (index, word) in entry.words[..len.div_ceil(8)].iter_mut().enumerate() {
            *word = self.0.load(slot + 16 + index * 8, Relaxed).to_ne_bytes();
        }
        entry
    }

    /// Gives a request to `taker`, if it still waits.
    #[inline]
    pub fn claim(&self, position: u64, taker: u32) -> bool {
        let (waiting, taken) = (state_word(position, WAITING), state_word(position, taker));
        self.0.view().compare_exchange(slot_at(position), waiting, taken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::scheme::Scheme;

    #[test]
    fn a_reader_that_was_lapped_misses_no_request_that_waits() {
        let (_, queue) = Queue::create(&Options::new(Scheme::Shm)).unwrap();
        let (first_waiting, end) = (3 * SLOTS + 7, 4 * SLOTS + 7);
        for position in 0..end {
            queue.publish(position, 1, &position.to_ne_bytes()[..5]);
            assert!(position >= first_waiting || queue.claim(position, 9));
        }
        assert!(!queue.claim(first_waiting - 1, 9) && queue.state(end) == State::Unwritten);
        for start in 0..first_waiting {
            let mut position = start;
            while let State::Overwritten { oldest } = queue.state(position) {
                position = oldest;
            }
            assert_eq!((position, queue.state(position)), (first_waiting, State::Waiting));
        }
        assert_eq!(queue.copy(first_waiting).payload(), &first_waiting.to_ne_bytes()[..5]);
    }
}
