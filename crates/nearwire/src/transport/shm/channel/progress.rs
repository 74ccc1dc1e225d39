//! Lets a receiver copy the start of a large message out while the sender still copies the rest in.
//!
//! The sender numbers each copy, and announces where it goes and how far it has come. The receiver's
//! copy is only a guess, since the send can still fail and the memory be used again. It counts once
//! the message's record has come with the same number and place. So a message is still published by
//! one store, and a sender that dies halfway has sent nothing.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::memory::layout::progress::{OFFSET, SEGMENT, STATE, UNIT, UNIT_BITS};
use crate::memory::region::Access;

/// A shorter message is copied in one piece.
pub const SHORTEST: usize = 4 * SHORTEST_PIECE;
const SHORTEST_PIECE: usize = 2 * UNIT;
/// Each announcement costs the sender a cache miss, and the last piece is not overlapped.
const PIECES: usize = 16;

/// One copy into the sender's pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    /// Counts from 1. A record has 0 if its message was not announced.
    pub number: u64,
    pub segment: usize,
    pub offset: usize,
}

impl Source {
    /// The sender's side: calls `copy` for each piece of `len` bytes, and announces it.
    pub fn write(self, memory: &impl Access, len: usize, mut copy: impl FnMut(Range<usize>)) {
        memory.store(SEGMENT, self.segment as u64, Relaxed);
        memory.store(OFFSET, self.offset as u64, Relaxed);
        let piece = (len / PIECES).next_multiple_of(UNIT).max(SHORTEST_PIECE);
        for start in (0..len).step_by(piece) {
            let end = len.min(start + piece);
            copy(start..end);
            // Withdrawing the announcement at the end keeps the next receive from copying it again.
            let state = if end < len { self.number << UNIT_BITS | (end / UNIT) as u64 } else { 0 };
            memory.store(STATE, state, Release);
        }
    }
}

/// The receiver's side: what it has copied so far.
#[derive(Debug, Default)]
pub struct Prefix {
    source: Option<Source>,
    len: usize,
}

impl Prefix {
    /// Calls `copy` for the bytes that were announced since the last call, and says whether it did.
    /// `copy` must check the range, and may refuse it. Only the first source that is seen is followed.
    pub fn extend(
        &mut self,
        memory: &impl Access,
        copy: impl FnOnce(Source, Range<usize>) -> bool,
    ) -> bool {
        let state = memory.load(STATE, Acquire);
        let end = ((state % (1 << UNIT_BITS)) as usize).saturating_mul(UNIT);
        if end <= self.len {
            return false;
        }
        // These two may already be of a later copy. They then differ from the record's, or are right.
        let [segment, offset] = [SEGMENT, OFFSET].map(|at| memory.load(at, Relaxed) as usize);
        let source = Source { number: state >> UNIT_BITS, segment, offset };
        let is_copied = *self.source.get_or_insert(source) == source && copy(source, self.len..end);
        if is_copied {
            self.len = end;
        }
        is_copied
    }

    /// How many of the copied bytes are those of the message that a record says is at `source`.
    pub fn len_of(&self, source: Source) -> usize {
        if self.source == Some(source) { self.len } else { 0 }
    }
}

#[cfg(test)]
mod model {
    use std::rc::Rc;

    use loom::sync::atomic::AtomicU64;

    use super::*;
    use crate::memory::region::SharedMemory;
    use crate::transport::shm::ring::model::{Model, explore};

    /// The first send fails after its copy, and the second uses the same memory or other memory.
    #[test]
    fn a_prefix_counts_only_if_it_has_the_bytes_of_the_message_that_was_sent() {
        for offsets in [[0, 0], [1, 0]] {
            explore(move || {
                let memory = Model::with_words(1, [STATE, SEGMENT, OFFSET].into_iter());
                // The first piece at each offset.
                let pool = Rc::new([AtomicU64::new(0), AtomicU64::new(0)]);
                let source = move |number| Source {
                    number,
                    segment: 0,
                    offset: offsets[number as usize - 1],
                };
                let (senders_memory, senders_pool) = (memory.clone(), Rc::clone(&pool));
                let sender = loom::thread::spawn(move || {
                    for number in [1, 2] {
                        source(number).write(&senders_memory.view(), SHORTEST_PIECE + 1, |piece| {
                            if piece.start == 0 {
                                senders_pool[source(number).offset].store(number, Relaxed);
                            }
                        });
                    }
                });
                let (mut prefix, mut copied) = (Prefix::default(), 0);
                for _ in 0..2 {
                    prefix.extend(&memory.view(), |source, _| {
                        copied = pool[source.offset].load(Relaxed);
                        true
                    });
                }
                sender.join().unwrap();
                assert!(prefix.len_of(source(2)) == 0 || copied == 2, "another send's bytes");
            });
        }
    }
}
