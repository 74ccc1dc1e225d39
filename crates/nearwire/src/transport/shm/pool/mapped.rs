//! The receiver's view of a sender's pool, and the messages that it holds there.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use nearwire_sys::fork::Origin;
use nearwire_sys::mapping::Mapping;
use nearwire_sys::racy_copy;

use crate::address::options::Options;
use crate::error::{Error, Result};
use crate::memory::backing;
use crate::memory::copy::PIECE;
use crate::memory::held::{Held, HeldMessages, register_for_forks};
use crate::memory::layout::{LEASES, RELEASE_COUNT, SEGMENTS, packet, released_at};
use crate::memory::private_view::file_to_keep;
use crate::memory::region::{Access, Region, SharedMemory};
use crate::message::Message;
use crate::message::slots::Slots;
use crate::transport::shm::connection::control::{Control, Packet};

/// Where a sender says that a message lies in its pool. Nothing here has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    pub segment: usize,
    pub offset: usize,
    pub len: usize,
    pub lease: usize,
}

impl Location {
    /// Reads the first four words of a record or a slot.
    #[inline(always)]
    pub fn from_words(words: &[u64]) -> Self {
        let word = |index: usize| usize::try_from(words[index]).unwrap_or(usize::MAX);
        Self { segment: word(0), offset: word(1), len: word(2), lease: word(3) }
    }
}

#[derive(Debug)]
pub struct MappedPool {
    segments: BTreeMap<usize, Arc<Mapping>>,
    held: Arc<HeldMessages>,
    most_bytes: usize,
    /// How many more bytes of new segments are touched when they are mapped, for `?reserve`.
    to_touch: usize,
    /// How many leased messages were taken, ever.
    taken: u64,
    /// The process whose forks copy the held messages. It is set when the first is taken.
    registered_in: Option<Origin>,
}

impl MappedPool {
    /// While `most_bytes` or half the leases are held, further messages are copied out. So the
    /// sender never has to wait for a held message, and dropping one never has to wake it.
    pub fn new(region: Region, most_bytes: usize) -> Self {
        let held = Arc::new(HeldMessages::new(region));
        Self {
            segments: BTreeMap::new(),
            held,
            most_bytes,
            to_touch: 0,
            taken: 0,
            registered_in: None,
        }
    }

    /// Prepares a new pool for a sender's first `bytes`, so that holding messages there takes no
    /// allocation and no page fault.
    pub fn reserve(&mut self, bytes: usize) {
        self.to_touch = bytes;
        self.held.lock().ranges.reserve(LEASES / 2 + 1);
        self.registered_in = Some(register_for_forks(&self.held));
    }

    /// Adds a segment with the `file` that it maps, or with `None` removes one.
    pub fn set_segment(
        &mut self,
        id: usize,
        mapping: Option<Mapping>,
        file: Option<OwnedFd>,
    ) -> Result<()> {
        if mapping.is_some() && self.segments.len() > 2 * SEGMENTS {
            return Err(Error::corrupt("number of segments"));
        }
        if let Some(mapping) = mapping.as_ref().filter(|_| self.to_touch > 0) {
            // The sender rounds its segment up, by less than this.
            mapping.touch(self.to_touch.saturating_mul(2).max(1 << 20));
            self.to_touch = self.to_touch.saturating_sub(mapping.len());
        }
        let ranges = &mut self.held.lock().ranges;
        if let Some(old) = self.segments.remove(&id) {
            // SAFETY: new messages are read only through `segments`, which no longer has it.
            unsafe { ranges.retire(&old) };
        }
        if let Some(mapping) = mapping.map(Arc::new) {
            ranges.add_segment(Arc::clone(&mapping), file.and_then(file_to_keep));
            self.segments.insert(id, mapping);
        }
        Ok(())
    }

    /// Handles a packet that adds or drops a segment, from a sender that has many receivers.
    pub fn handle_packet(&mut self, packet: &mut Packet, options: &Options) -> Result<()> {
        let id = packet.number() as usize;
        match (packet.bytes[0], &packet.fds[..]) {
            (packet::ADD_SEGMENT, [file]) => {
                let mapping = backing::map_segment(file.as_fd(), options)?;
                self.set_segment(id, Some(mapping), packet.fds.pop())
            }
            (packet::DROP_SEGMENT, []) => self.set_segment(id, None, None),
            _ => Err(Error::corrupt("control packet")),
        }
    }

    /// Prefetches the lines that releasing the next message will write, if all before it were.
    pub fn prefetch(&self) {
        for at in [RELEASE_COUNT, released_at(self.taken)] {
            self.held.region.view().prefetch(at);
        }
    }

    #[inline]
    pub fn has_segment(&self, id: usize) -> bool {
        self.segments.contains_key(&id)
    }

    /// Hangs `control` up once no message is held.
    pub fn hang_up_when_released(self, control: Control) {
        let _ = self.held.kept_alive.set(Box::new(HangUpOnDrop(control, Origin::here())));
    }

    pub fn holds_messages(&self) -> bool {
        Arc::strong_count(&self.held) > 1
    }

    /// The segment of a message, if the whole message lies inside it.
    #[inline(always)]
    fn segment_of(&self, Location { segment, offset, len, .. }: Location) -> Result<&Arc<Mapping>> {
        let mapping = self.segments.get(&segment);
        mapping
            .filter(|mapping| offset <= mapping.len() && len <= mapping.len() - offset)
            .ok_or_else(|| Error::corrupt("description of a large message"))
    }

    /// Copies a message that has no lease, so that the sender may be writing over it. The caller
    /// must check afterwards that it was not.
    pub fn copy_unleased(&self, tag: u8, at: Location, slots: &mut Slots) -> Result<Message> {
        let segment = self.segment_of(at)?;
        slots.write(tag, at.len, |to| {
            for (index, piece) in to.chunks_mut(PIECE).enumerate() {
                racy_copy::copy_out(segment, at.offset + index * PIECE, piece);
            }
        })
    }

    /// Fills `to` from bytes that the sender may be writing over. False if they are not in the pool.
    pub fn copy_unleased_to(&self, segment: usize, offset: usize, to: &mut [u8]) -> bool {
        let mapping = self.segment_of(Location { segment, offset, len: to.len(), lease: 0 });
        mapping.map(|mapping| racy_copy::copy_out(mapping, offset, to)).is_ok()
    }

    /// Makes a message of leased bytes, in place or as a copy. After `Exhausted` nothing has
    /// changed.
    #[inline(always)]
    pub fn message(
        &mut self,
        tag: u8,
        location: Location,
        options: &Options,
        slots: &mut Slots,
    ) -> Result<Message> {
        if !self.registered_in.is_some_and(Origin::is_here) {
            self.registered_in = Some(register_for_forks(&self.held));
        }
        let Location { offset, len, lease, .. } = location;
        let segment = self.segment_of(location)?;
        let start =
            NonNull::new(segment.at(offset, len)).ok_or_else(|| Error::corrupt("segment"))?;
        let bytes = NonNull::slice_from_raw_parts(start, len);
        let mut state = self.held.lock();
        let is_full = state.ranges.len() >= LEASES / 2 || state.ranges.bytes() >= self.most_bytes;
        let mut copy = None;
        // A message over `max_message` is not copied, since the caller is about to drop it.
        if len <= options.max_message && (options.copy || is_full) {
            drop(state);
            // SAFETY: the range is mapped, and the sender leaves it alone during the lease.
            copy = Some(slots.copy(tag, unsafe { bytes.as_ref() })?);
            state = self.held.lock();
        }
        let key = state.ranges.insert(segment, offset..offset + len);
        drop(state);
        // SAFETY: the entry was made just above for these bytes, and the sender named the lease.
        let held = unsafe { Held::new(bytes, key, Arc::clone(&self.held), lease as u32) };
        self.taken = self.taken.wrapping_add(1);
        // If there is a copy, `held` is dropped here, which releases the lease.
        Ok(copy.unwrap_or_else(|| slots.hold(tag, held)))
    }
}

impl Drop for MappedPool {
    fn drop(&mut self) {
        if self.registered_in.is_some_and(Origin::is_here) {
            let ranges = &mut self.held.lock().ranges;
            // SAFETY: only `self` reads the segments other than through a held message.
            self.segments.values().for_each(|segment| unsafe { ranges.retire(segment) });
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
