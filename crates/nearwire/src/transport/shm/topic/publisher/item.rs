//! A published message, as it is handed to each subscription and to the history.

use crate::memory::layout::LONGEST_SMALL;
use crate::memory::pool::SegmentInfo;
use crate::transport::shm::topic::broadcast_ring::Words;

#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub tag: u8,
    pub len: usize,
    pub body: Body,
}

#[derive(Clone, Copy, Debug)]
pub enum Body {
    Inline(Words),
    Pooled(Place),
}

/// Where a message lies in the [store](super::store). It is valid while its chunk is held.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub chunk: usize,
    pub segment: SegmentInfo,
    /// From the start of the segment.
    pub offset: usize,
}

impl Item {
    /// Whether subscribers lease it. They copy a smaller one.
    pub fn is_large(&self) -> bool {
        self.len > LONGEST_SMALL
    }

    pub fn place(&self) -> Option<Place> {
        match self.body {
            Body::Inline(_) => None,
            Body::Pooled(place) => Some(place),
        }
    }
}

impl Place {
    /// The words of a slot for `len` bytes here.
    #[inline(always)]
    pub fn words(&self, len: usize, lease: usize) -> [u64; 4] {
        [self.segment.serial.into(), self.offset as u64, len as u64, lease as u64]
    }
}
