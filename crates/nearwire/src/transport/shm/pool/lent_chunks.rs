//! The chunks that one receiver may be reading.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use slab::Slab;

use crate::error::{Error, Result};
use crate::memory::layout::{LEASES, RELEASE_COUNT, released_at};
use crate::memory::region::Region;
use crate::memory::touch;

/// Keeps each `T`, and with it a chunk, until the receiver releases its lease.
#[derive(Debug)]
pub struct LentChunks<T> {
    region: Region,
    /// By the numbers of their leases.
    pub chunks: Slab<T>,
    /// How many of the receiver's releases have been handled, ever.
    released: u64,
}

impl<T> LentChunks<T> {
    pub fn new(region: Region) -> Self {
        Self { region, chunks: Slab::new(), released: 0 }
    }

    /// Makes room for every lease, while there is none.
    pub fn reserve(&mut self, any_chunk: T) {
        self.chunks = touch::slab(LEASES, any_chunk);
    }

    /// Makes sure that a lease is free, if need be by a [`reclaim`](Self::reclaim). Each side limits
    /// itself to half of the leases, so they run out only if the receiver breaks the protocol.
    #[inline(always)]
    pub fn make_room(&mut self, released: impl FnMut(T)) -> Result<()> {
        if self.chunks.len() == LEASES {
            self.reclaim(released)?;
        }
        if self.chunks.len() == LEASES {
            return Err(Error::corrupt("count of returned messages"));
        }
        Ok(())
    }

    /// Starts fetching the cache lines that [`reclaim`](Self::reclaim) will read.
    pub fn prefetch(&self) {
        for at in [RELEASE_COUNT, released_at(self.released)] {
            std::hint::black_box(self.region.load(at, Relaxed));
        }
    }

    /// Gives `released` the chunks whose leases were released.
    #[inline]
    pub fn reclaim(&mut self, mut released: impl FnMut(T)) -> Result<()> {
        // Acquire: the leases' numbers are written, and the receiver is done reading their chunks.
        let count = self.region.load(RELEASE_COUNT, Acquire);
        while self.released != count {
            let lease = self.region.load(released_at(self.released), Relaxed);
            let lease = usize::try_from(lease).unwrap_or(usize::MAX);
            let chunk = self.chunks.try_remove(lease);
            released(chunk.ok_or_else(|| Error::corrupt("list of returned messages"))?);
            self.released += 1;
        }
        Ok(())
    }
}
