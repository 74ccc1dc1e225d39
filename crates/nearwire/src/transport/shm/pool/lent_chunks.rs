//! The chunks that one receiver may be reading.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use slab::Slab;

use crate::error::{Error, Result};
use crate::memory::layout::{RETURN_COUNT, RETURNS, TICKETS};
use crate::memory::region::{Access, Region, Shared};

/// Keeps each `T`, and with it a chunk, until the receiver returns its ticket.
#[derive(Debug)]
pub struct LentChunks<T> {
    region: Region,
    sent: Slab<T>,
    returned: u64,
}

impl<T> LentChunks<T> {
    pub fn new(region: Region) -> Self {
        Self { region, sent: Slab::new(), returned: 0 }
    }

    pub fn len(&self) -> usize {
        self.sent.len()
    }

    pub fn get(&self, ticket: usize) -> Option<&T> {
        self.sent.get(ticket)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.sent.iter_mut().map(|(_, kept)| kept)
    }

    pub fn issue(&mut self, kept: T) -> Result<usize> {
        if self.sent.len() == TICKETS {
            self.reclaim()?;
        }
        if self.sent.len() == TICKETS {
            return Err(Error::corrupt("count of returned messages"));
        }
        Ok(self.sent.insert(kept))
    }

    /// Ends a ticket that the receiver can no longer come to have.
    pub fn cancel(&mut self, ticket: usize) {
        self.sent.try_remove(ticket);
    }

    /// Asks for the lines that [`reclaim`](Self::reclaim) will read, without waiting for them.
    pub fn prefetch(&self) {
        for at in [RETURN_COUNT, RETURNS + self.returned as usize % TICKETS * 8] {
            std::hint::black_box(self.region.view().load(at, Relaxed));
        }
    }

    /// Lets go of the chunks whose tickets came back.
    pub fn reclaim(&mut self) -> Result<()> {
        // Acquire: the tickets are written, and the receiver is done reading their chunks.
        let count = self.region.view().load(RETURN_COUNT, Acquire);
        while self.returned != count {
            let ticket =
                self.region.view().load(RETURNS + self.returned as usize % TICKETS * 8, Relaxed);
            let kept = usize::try_from(ticket).ok().and_then(|ticket| self.sent.try_remove(ticket));
            drop(kept.ok_or_else(|| Error::corrupt("list of returned messages"))?);
            self.returned += 1;
        }
        Ok(())
    }
}
