//! The limit on queued large messages. Each takes only one line of a ring, so the size of the ring
//! does not bound the memory that they pin.

use std::collections::VecDeque;

use crate::memory::touch;

/// One large message, with whatever the queue's owner keeps for it.
#[derive(Debug)]
pub struct Queued<T> {
    /// The reader's position once it has taken the message.
    pub end: u64,
    pub len: usize,
    pub value: T,
}

/// The large messages that may still be in a ring, oldest first.
#[derive(Debug)]
pub struct LargeQueue<T> {
    pub entries: VecDeque<Queued<T>>,
    /// The sum of the entries' lengths.
    bytes: usize,
    most_messages: usize,
    most_bytes: usize,
}

impl<T> LargeQueue<T> {
    pub fn new(most_messages: usize, most_bytes: usize) -> Self {
        Self { entries: VecDeque::new(), bytes: 0, most_messages, most_bytes }
    }

    /// Makes room for all that an empty queue may come to hold.
    pub fn reserve(&mut self) {
        self.entries = touch::vec(self.most_messages + 1).into();
    }

    pub fn push(&mut self, end: u64, len: usize, value: T) {
        self.entries.push_back(Queued { end, len, value });
        self.bytes += len;
    }

    pub fn pop_front(&mut self) {
        self.bytes -= self.entries.pop_front().map_or(0, |oldest| oldest.len);
    }

    /// Forgets the messages that a reader at `position` has taken.
    pub fn forget_before(&mut self, position: u64) {
        while self.entries.front().is_some_and(|oldest| oldest.end <= position) {
            self.pop_front();
        }
    }

    /// For a writer that drops: whether the oldest has to go. One message may have any size.
    pub fn is_over_limit(&self) -> bool {
        let count = self.entries.len();
        count > self.most_messages || (count > 1 && self.bytes > self.most_bytes)
    }

    /// For a writer that waits: the position that the reader must reach before a message of `len`
    /// bytes may be queued, or 0. Two messages always fit, so that both sides can work at once.
    #[inline]
    pub fn room_at(&self, len: usize) -> u64 {
        let (mut count, mut bytes, mut room) = (self.entries.len(), self.bytes + len, 0);
        for oldest in &self.entries {
            if count < 2 || (count < self.most_messages && bytes <= self.most_bytes) {
                break;
            }
            count -= 1;
            bytes -= oldest.len;
            room = oldest.end;
        }
        room
    }
}
