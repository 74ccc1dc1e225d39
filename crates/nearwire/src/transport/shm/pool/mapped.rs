//! The receiver's view of a sender's pool, and the messages that it holds there.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use nearwire_sys::fork::Origin;
use nearwire_sys::mapping::Mapping;

use crate::address::options::Options;
use crate::error::{Error, Result};
use crate::memory::held::{Held, Returns, enrol};
use crate::memory::layout::{RETURN_COUNT, RETURNS, SEGMENTS, TICKETS};
use crate::memory::region::{Access, Region, Shared};
use crate::message::Message;
use crate::message::slots::Slots;
use crate::transport::shm::connection::control::Control;

#[derive(Debug)]
pub struct MappedPool {
    segments: BTreeMap<usize, Arc<Mapping>>,
    returns: Arc<Returns>,
    most_bytes: usize,
    /// How many tickets were taken, ever.
    taken: usize,
    /// The process whose forks look after the held messages, from the first of them on.
    enrolled: Option<Origin>,
}

impl MappedPool {
    /// Beyond `most_bytes` or half the tickets, further messages are copied out. So a receiver
    /// that keeps its messages never starves the sender, and dropping one never has to wake it.
    pub fn new(region: Region, most_bytes: usize) -> Self {
        let returns = Returns::new(region);
        Self {
            segments: BTreeMap::new(),
            returns: Arc::new(returns),
            most_bytes,
            taken: 0,
            enrolled: None,
        }
    }

    /// Adds a segment, or drops one.
    pub fn set_segment(&mut self, id: usize, mapping: Option<Mapping>) -> Result<()> {
        if mapping.is_some() && self.segments.len() > 2 * SEGMENTS {
            return Err(Error::corrupt("number of segments"));
        }
        let held = &mut self.returns.tally().held;
        if let Some(old) = self.segments.remove(&id) {
            // SAFETY: it is out of the table, through which alone new messages are read.
            unsafe { held.retire(&old) };
        }
        if let Some(mapping) = mapping.map(Arc::new) {
            held.add_segment(Arc::clone(&mapping));
            self.segments.insert(id, mapping);
        }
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
        let _ = self.returns.kept_alive.set(Box::new(HangUpOnDrop(control, Origin::here())));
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

    /// Copies a message that has no ticket, so that the sender may be writing over it. The caller
    /// must check afterwards that it was not.
    pub fn copy_unclaimed(
        &self,
        tag: u8,
        place @ [_, offset, len, _]: [usize; 4],
        slots: &mut Slots,
    ) -> Result<Message> {
        static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
            libc::memcpy;
        let from = self.segment_of(place)?.at(offset, len);
        // SAFETY: both ranges are mapped, and no reference to the source is made. The volatile read
        // hides which function is called, so the compiler assumes nothing about the bytes. To the
        // processor, a racing write only makes some of them newer.
        slots.write(tag, len, |to| unsafe {
            std::ptr::read_volatile(&MEMCPY)(to.as_mut_ptr().cast(), from.cast(), len);
        })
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
        if !self.enrolled.is_some_and(Origin::is_here) {
            self.enrolled = Some(enrol(&self.returns));
        }
        let segment = self.segment_of(place)?;
        let start =
            NonNull::new(segment.at(offset, len)).ok_or_else(|| Error::corrupt("segment"))?;
        let bytes = NonNull::slice_from_raw_parts(start, len);
        let (mut tally, mut copy) = (self.returns.tally(), None);
        let full = tally.held.len() >= TICKETS / 2 || tally.bytes >= self.most_bytes;
        if len <= options.max_message && (options.copy || full) {
            drop(tally);
            // SAFETY: the range is mapped, and the sender leaves it alone while its ticket is out.
            copy = Some(slots.copy(tag, unsafe { bytes.as_ref() })?);
            tally = self.returns.tally();
        }
        tally.bytes = tally.bytes.wrapping_add(len);
        let key = tally.held.insert(segment, offset..offset + len);
        drop(tally);
        // Once it is copied, holding it is only the way to return its ticket.
        let returns = Arc::clone(&self.returns);
        // SAFETY: the entry was made just above for these bytes, and the record names the ticket.
        let held = unsafe { Held::new(bytes, key, returns, ticket as u32) };
        self.taken = self.taken.wrapping_add(1);
        Ok(copy.unwrap_or_else(|| slots.hold(tag, held)))
    }
}

impl Drop for MappedPool {
    fn drop(&mut self) {
        if self.enrolled.is_some_and(Origin::is_here) {
            let held = &mut self.returns.tally().held;
            // SAFETY: only `self` reads the segments other than through a held message.
            self.segments.values().for_each(|segment| unsafe { held.retire(segment) });
        }
    }
}

/// The connection of a subscriber that has closed. The publisher takes its hang-up as the sign that
/// all held memory may be used again.
#[derive(Debug)]
struct HangUpOnDrop(Control, Origin);

impl Drop for HangUpOnDrop {
    fn drop(&mut self) {
        if self.1.is_here() {
            self.0.hang_up();
        }
    }
}
