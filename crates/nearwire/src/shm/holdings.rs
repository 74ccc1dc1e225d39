//! The receiver's view of a sender's pool, and the messages that it holds there.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::layout::{RETURN_COUNT, RETURNS, SEGMENTS, TICKETS};
use super::region::{Access, Region, Shared};
use crate::sys::fork::Origin;
use crate::sys::mapping::Mapping;
use crate::{Error, Result};

/// Beyond this many messages or bytes held, further ones are copied out. So a receiver that keeps
/// its messages never starves the sender, and dropping one never has to wake it.
const MOST_HELD: (usize, usize) = (TICKETS / 2, 1 << 30);

#[derive(Debug, Default)]
struct Tally {
    returned: u64,
    messages: usize,
    bytes: usize,
}

#[derive(Debug)]
struct Returns {
    region: Region,
    // Messages are dropped on any thread, and the region's words have one writer at a time.
    tally: Mutex<Tally>,
}

impl Returns {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug)]
pub struct Holdings {
    segments: Vec<Option<Arc<Mapping>>>,
    returns: Arc<Returns>,
}

impl Holdings {
    pub fn new(region: Region) -> Self {
        Self {
            segments: Vec::new(),
            returns: Arc::new(Returns { region, tally: Mutex::default() }),
        }
    }

    /// Adds a segment, or drops one.
    pub fn set_segment(&mut self, id: usize, mapping: Option<Mapping>) -> Result<()> {
        if id >= SEGMENTS {
            return Err(Error::corrupt("segment number"));
        }
        self.segments.resize(self.segments.len().max(id + 1), None);
        self.segments[id] = mapping.map(Arc::new);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        Arc::strong_count(&self.returns) == 1
    }

    pub fn is_full(&self) -> bool {
        let tally = self.returns.tally();
        tally.messages >= MOST_HELD.0 || tally.bytes >= MOST_HELD.1
    }

    fn segment_of(&self, [segment, offset, len, _]: [usize; 4]) -> Result<&Arc<Mapping>> {
        let mapping = self.segments.get(segment).and_then(Option::as_ref);
        mapping
            .filter(|mapping| offset <= mapping.len() && len <= mapping.len() - offset)
            .ok_or_else(|| Error::corrupt("description of a large message"))
    }

    /// The message that a `POOLED` record describes, before [`hold`](Self::hold) is called for it.
    pub fn view(&self, place @ [_, offset, len, _]: [usize; 4]) -> Result<&[u8]> {
        // SAFETY: the range is mapped while `self` is borrowed, and its ticket is still out.
        Ok(unsafe { std::slice::from_raw_parts(self.segment_of(place)?.at(offset, len), len) })
    }

    /// Takes hold of the message that a `POOLED` record describes.
    pub fn hold(&self, place @ [_, offset, len, ticket]: [usize; 4]) -> Result<Held> {
        let mapping = self.segment_of(place)?;
        let mut tally = self.returns.tally();
        tally.messages += 1;
        tally.bytes = tally.bytes.wrapping_add(len);
        let (mapping, returns) = (Arc::clone(mapping), Arc::clone(&self.returns));
        Ok(Held { mapping, returns, offset, len, ticket: ticket as u32, origin: Origin::here() })
    }
}

/// A message in the sender's pool. Dropping it returns its ticket.
#[derive(Debug)]
pub struct Held {
    mapping: Arc<Mapping>,
    returns: Arc<Returns>,
    offset: usize,
    len: usize,
    ticket: u32,
    origin: Origin,
}

impl Deref for Held {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped for as long as `self` lives, and the sender does not reuse
        // it before the ticket is back. Trusting the sender in that is what `?copy` turns off.
        unsafe { std::slice::from_raw_parts(self.mapping.at(self.offset, self.len), self.len) }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // A forked child's copy must not free what the parent still reads.
        if self.origin.is_here() {
            let (region, mut tally) = (&self.returns.region, self.returns.tally());
            let at = RETURNS + tally.returned as usize % TICKETS * 8;
            region.view().store(at, self.ticket.into(), Relaxed);
            tally.returned += 1;
            region.view().store(RETURN_COUNT, tally.returned, Release);
            tally.messages -= 1;
            tally.bytes = tally.bytes.wrapping_sub(self.len);
        }
    }
}
