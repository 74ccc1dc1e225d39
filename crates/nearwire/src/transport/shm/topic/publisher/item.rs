//! A published message, as all subscriptions and the history share it.

use std::sync::Arc;

use crate::memory::layout::LONGEST_SMALL;
use crate::memory::pool::Chunk;
use crate::transport::shm::topic::broadcast_ring::{Words, to_bytes};

#[derive(Clone, Debug)]
pub struct Item {
    pub tag: u8,
    pub len: usize,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub enum Body {
    Inline(Words),
    Pooled(Arc<Chunk>),
}

impl Item {
    /// Whether subscribers lease it. They copy a smaller one.
    pub fn is_large(&self) -> bool {
        self.len > LONGEST_SMALL
    }

    pub fn with_bytes(&self, read: impl FnOnce(&[u8])) {
        match &self.body {
            Body::Inline(words) => read(&to_bytes(*words)[..self.len]),
            Body::Pooled(chunk) => read(&chunk.bytes()[..self.len]),
        }
    }
}
