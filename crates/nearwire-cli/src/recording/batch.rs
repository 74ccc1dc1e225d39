//! Messages in memory, on their way into a chunk or out of one.

use std::ops::Range;

use mcap::records::MessageHeader;

/// The size at which a batch is complete.
pub const FULL: usize = 1 << 20;

type Entry = (MessageHeader, Range<usize>);

#[derive(Default)]
pub struct Batch {
    entries: Vec<Entry>,
    payloads: Vec<u8>,
}

impl Batch {
    pub fn push(&mut self, header: MessageHeader, payload: &[u8]) {
        let start = self.payloads.len();
        self.payloads.extend_from_slice(payload);
        self.entries.push((header, start..self.payloads.len()));
    }

    pub fn get(&self, index: usize) -> Option<(&MessageHeader, &[u8])> {
        let (header, payload) = self.entries.get(index)?;
        Some((header, &self.payloads[payload.clone()]))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&MessageHeader, &[u8])> {
        (0..).map_while(|index| self.get(index))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.payloads.len() + self.entries.len() * size_of::<Entry>() >= FULL
    }

    /// The bytes that it has allocated.
    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.payloads.capacity() + self.entries.capacity() * size_of::<Entry>()
    }

    /// Messages with equal times keep their order.
    pub fn sort_by_time(&mut self) {
        self.entries.sort_by_key(|(header, _)| header.log_time);
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.payloads.clear();
    }
}
