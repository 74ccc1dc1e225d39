//! The receiver's view of a sender's pool, and the messages that it holds there.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::control::Control;
use super::layout::{RETURN_COUNT, RETURNS, SEGMENTS, TICKETS};
use super::region::{Access, Region, Shared};
use crate::message::{Message, Slots};
use crate::options::Options;
use crate::sys::fork::Origin;
use crate::sys::mapping::Mapping;
use crate::{Error, Result};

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
    /// The connection of a subscriber that has closed. Its hang-up frees what is held.
    farewell: OnceLock<(Control, Origin)>,
}

impl Drop for Returns {
    fn drop(&mut self) {
        if let Some((control, origin)) = self.farewell.get()
            && origin.is_here()
        {
            control.hang_up();
        }
    }
}

impl Returns {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug)]
pub struct Holdings {
    segments: BTreeMap<usize, Arc<Mapping>>,
    returns: Arc<Returns>,
    most_bytes: usize,
    /// How many tickets were taken, ever.
    taken: usize,
}

impl Holdings {
    /// Beyond `most_bytes` or half the tickets, further messages are copied out. So a receiver
    /// that keeps its messages never starves the sender, and dropping one never has to wake it.
    pub fn new(region: Region, most_bytes: usize) -> Self {
        let returns = Returns { region, tally: Mutex::default(), farewell: OnceLock::new() };
        Self { segments: BTreeMap::new(), returns: Arc::new(returns), most_bytes, taken: 0 }
    }

    /// Adds a segment, or drops one.
    pub fn set_segment(&mut self, id: usize, mapping: Option<Mapping>) -> Result<()> {
        match mapping {
            Some(_) if self.segments.len() > 2 * SEGMENTS => {
                return Err(Error::corrupt("number of segments"));
            }
            Some(mapping) => self.segments.insert(id, Arc::new(mapping)),
            None => self.segments.remove(&id),
        };
        Ok(())
    }

    /// Asks for the lines that dropping the next message will write, if the last was dropped.
    pub fn prefetch(&self) {
        for at in [RETURN_COUNT, RETURNS + self.taken % TICKETS * 8] {
            self.returns.region.view().prefetch(at);
        }
    }

    pub fn has_segment(&self, id: usize) -> bool {
        self.segments.contains_key(&id)
    }

    /// Hangs `control` up once no message is held.
    pub fn hang_up_last(self, control: Control) {
        let _ = self.returns.farewell.set((control, Origin::here()));
    }

    pub fn is_empty(&self) -> bool {
        Arc::strong_count(&self.returns) == 1
    }

    fn segment_of(&self, [segment, offset, len, _]: [usize; 4]) -> Result<&Arc<Mapping>> {
        let mapping = self.segments.get(&segment);
        mapping
            .filter(|mapping| offset <= mapping.len() && len <= mapping.len() - offset)
            .ok_or_else(|| Error::corrupt("description of a large message"))
    }

    /// The message that a record describes, before it is held.
    pub fn view(&self, place @ [_, offset, len, _]: [usize; 4]) -> Result<&[u8]> {
        // SAFETY: the range is mapped while `self` is borrowed. Either its ticket is still out, or
        // the caller copies it and then checks that it was not written meanwhile.
        Ok(unsafe { std::slice::from_raw_parts(self.segment_of(place)?.at(offset, len), len) })
    }

    /// Makes a message of what a record describes. After `Exhausted` nothing has changed.
    #[inline(always)]
    pub fn message(
        &mut self,
        tag: u8,
        place @ [_, offset, len, ticket]: [usize; 4],
        options: &Options,
        slots: &mut Slots,
    ) -> Result<Message> {
        let (mapping, mut tally, mut copy) = (self.segment_of(place)?, self.returns.tally(), None);
        let full = tally.messages >= TICKETS / 2 || tally.bytes >= self.most_bytes;
        if len <= options.max_message && (options.copy || full) {
            drop(tally);
            copy = Some(slots.copy(tag, self.view(place)?)?);
            tally = self.returns.tally();
        }
        (tally.messages, tally.bytes) = (tally.messages + 1, tally.bytes.wrapping_add(len));
        drop(tally);
        // Once it is copied, holding it is only the way to return its ticket.
        let (mapping, returns) = (Arc::clone(mapping), Arc::clone(&self.returns));
        let held =
            Held { mapping, returns, offset, len, ticket: ticket as u32, origin: Origin::here() };
        self.taken = self.taken.wrapping_add(1);
        Ok(copy.unwrap_or_else(|| slots.hold(tag, held)))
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
