//! The chunks that one receiver may be reading.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use slab::Slab;

use crate::error::{Error, Result};
use crate::memory::layout::{LEASES, RELEASE_COUNT, released_at};
use crate::memory::region::Region;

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

    /// Gives the number of a new lease. Each side limits itself to half of the leases, so they run
    /// out only if the receiver breaks the protocol.
    #[inline(always)]
    pub fn lend(&mut self, chunk: T) -> Result<usize> {
        if self.chunks.len() == LEASES {
            self.reclaim()?;
        }
        if self.chunks.len() == LEASES {
            return Err(Error::corrupt("count of returned messages"));
        }
        Ok(self.chunks.insert(chunk))
    }

    /// Starts fetching the cache lines that [`reclaim`](Self::reclaim) will read.
    pub fn prefetch(&self) {
        for at in [RELEASE_COUNT, released_at(self.released)] {
            std::hint::black_box(self.region.load(at, Relaxed));
        }
    }

    /// Drops the chunks whose leases were released.
    pub fn reclaim(&mut self) -> Result<()> {
        // Acquire: the leases' numbers are written, and the receiver is done reading their chunks.
        let count = self.region.load(RELEASE_COUNT, Acquire);
        while self.released != count {
            let lease = self.region.load(released_at(self.released), Relaxed);
            let lease = usize::try_from(lease).unwrap_or(usize::MAX);
            if self.chunks.try_remove(lease).is_none() {
                return Err(Error::corrupt("list of returned messages"));
            }
            self.released += 1;
        }
        Ok(())
    }
}
