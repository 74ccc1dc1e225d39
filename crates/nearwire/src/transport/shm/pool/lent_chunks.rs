//! The chunks that one receiver may be reading.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use slab::Slab;

use crate::error::{Error, Result};
use crate::memory::layout::{LEASES, RELEASE_COUNT, released_at};
use crate::memory::region::Region;
use crate::memory::touch;

/// The sender's side of the list in which a receiver releases leases.
#[derive(Debug)]
pub struct Releases {
    region: Region,
    /// How many of them have been handled, ever.
    handled: u64,
}

impl Releases {
    pub fn new(region: Region) -> Self {
        Self { region, handled: 0 }
    }

    /// Gives `release` the number of each lease that was released. That says whether there was one.
    #[inline]
    pub fn read(&mut self, mut release: impl FnMut(usize) -> bool) -> Result<()> {
        // Acquire: the leases' numbers are written, and the receiver is done reading their chunks.
        let count = self.region.load(RELEASE_COUNT, Acquire);
        while self.handled != count {
            let lease = self.region.load(released_at(self.handled), Relaxed);
            if !release(usize::try_from(lease).unwrap_or(usize::MAX)) {
                return Err(Error::corrupt("list of returned messages"));
            }
            self.handled += 1;
        }
        Ok(())
    }
}

/// Keeps each `T`, and with it a chunk, until the receiver releases its lease.
#[derive(Debug)]
pub struct LentChunks<T> {
    releases: Releases,
    /// By the numbers of their leases.
    pub chunks: Slab<T>,
}

impl<T> LentChunks<T> {
    pub fn new(region: Region) -> Self {
        Self { releases: Releases::new(region), chunks: Slab::new() }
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
        for at in [RELEASE_COUNT, released_at(self.releases.handled)] {
            std::hint::black_box(self.releases.region.load(at, Relaxed));
        }
    }

    /// Gives `released` the chunks whose leases were released.
    #[inline]
    pub fn reclaim(&mut self, mut released: impl FnMut(T)) -> Result<()> {
        self.releases.read(|lease| self.chunks.try_remove(lease).map(&mut released).is_some())
    }
}
