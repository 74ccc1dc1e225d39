//! A receiver's pool of slots, in which it makes messages without allocating.
//!
//! A message that is copied here is aligned to a cache line, as one in shared memory is.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use nearwire_sys::fork::PerProcess;

use super::alloc::{padding, reserve, zeroed_aligned};
use super::parts::may_have_parts;
use super::slot::{Content, LONGEST_KEPT, Line, Slot, SlotBox};
use super::{HAS_RESOURCES, Message, OWNS_SLOT};
use crate::error::Result;
use crate::memory::copy::PIECE;
use crate::memory::held::Held;
use crate::memory::layout::{FIRST_LINE, LINE, LONGEST_SMALL};
use crate::memory::touch;

/// How many messages a program can keep at once before each further one allocates.
const SLOTS: usize = 1024;
/// How many slots are tried before a new one is made.
const TRIES: usize = 8;

/// Slots that were still lent when their pool was dropped. The drop of a later pool frees them. So
/// a message never has to ask whether its pool is alive, and returns its slot with a plain store.
static STILL_LENT: PerProcess<Mutex<Vec<SlotBox>>> = PerProcess::new();

/// A receiver's slots. One is free again when its message is dropped, on whichever thread.
#[derive(Debug)]
pub struct Slots {
    /// The slot that was lent last, which is usually free again and in the cache.
    current: ManuallyDrop<SlotBox>,
    /// The others, with the one that was lent longest ago first.
    others: VecDeque<SlotBox>,
}

impl Default for Slots {
    fn default() -> Self {
        Self { current: ManuallyDrop::new(SlotBox::new()), others: Default::default() }
    }
}

impl Slots {
    /// Slots whose buffers, each for the longest message that `shm` copies, add up to `bytes`. With 0
    /// they are made as they are needed.
    pub fn reserved(bytes: usize) -> Self {
        if bytes == 0 {
            return Self::default();
        }
        let slot = || SlotBox::with_buffer(touch::vec(LONGEST_SMALL + LINE));
        let count = (bytes / LONGEST_SMALL).clamp(2 * TRIES, SLOTS);
        let mut others = touch::vec(count);
        others.resize_with(count - 1, slot);
        Self { current: ManuallyDrop::new(slot()), others: others.into() }
    }

    /// Finds a slot, which a hot path does before its message arrives. `None` if all are lent.
    #[inline(always)]
    pub fn free_slot(&mut self) -> Option<FreeSlot<'_>> {
        (self.current.is_free() || self.advance()).then_some(FreeSlot(self.current.0, PhantomData))
    }

    /// Copies a message of up to 64 KiB.
    #[inline(never)]
    pub fn copy_small(&mut self, tag: u8, bytes: &[u8]) -> Message {
        self.lend(tag.into(), |content| match content.line.get_mut(..bytes.len()) {
            Some(line) => {
                line.copy_from_slice(bytes);
                line
            }
            None => {
                let start = make_room(&mut content.buffer, bytes.len());
                content.buffer.resize(start, 0);
                bytes.chunks(PIECE).for_each(|piece| content.buffer.extend_from_slice(piece));
                &content.buffer[start..]
            }
        })
    }

    /// Copies a short message and drops it, which loads the next slot and that code into the caches.
    pub fn warm_up(&mut self) {
        for len in [size_of::<Line>(), 2 * size_of::<Line>()] {
            drop(self.copy_small(0, &[0; 2 * size_of::<Line>()][..len]));
        }
    }

    /// Copies a message of any size.
    pub fn copy(&mut self, tag: u8, bytes: &[u8]) -> Result<Message> {
        if bytes.len() <= LONGEST_KEPT {
            return Ok(self.copy_small(tag, bytes));
        }
        let mut buffer = Vec::new();
        reserve(&mut buffer, bytes.len() + LINE)?;
        let start = padding(&buffer);
        buffer.resize(start, 0);
        buffer.extend_from_slice(bytes);
        Ok(self.adopt_from(tag, buffer, start))
    }

    /// Makes a message of `len` bytes that `write` fills.
    pub fn write(&mut self, tag: u8, len: usize, write: impl FnOnce(&mut [u8])) -> Result<Message> {
        if len <= LONGEST_KEPT {
            return Ok(self.lend(tag.into(), |content| {
                let start = make_room(&mut content.buffer, len);
                content.buffer.resize(start + len, 0);
                write(&mut content.buffer[start..]);
                &content.buffer[start..]
            }));
        }
        let (mut buffer, start) = zeroed_aligned(len)?;
        write(&mut buffer[start..]);
        Ok(self.adopt_from(tag, buffer, start))
    }

    /// Makes a message of `buffer`. Its bytes are moved only if they are parts, to align those.
    pub fn adopt(&mut self, tag: u8, buffer: Vec<u8>) -> Message {
        self.adopt_from(tag, buffer, 0)
    }

    /// Like [`adopt`](Self::adopt), for the bytes from `start` on.
    pub fn adopt_from(&mut self, tag: u8, mut buffer: Vec<u8>, mut start: usize) -> Message {
        if padding(&buffer[start..]) != 0 && may_have_parts(&buffer[start..]) {
            start = align(&mut buffer, start);
        }
        self.lend(u64::from(tag) | HAS_RESOURCES, |content| {
            content.buffer = buffer;
            &content.buffer[start..]
        })
    }

    /// Makes a message of shared memory.
    #[inline(always)]
    pub fn hold(&mut self, tag: u8, held: Held) -> Message {
        self.lend(u64::from(tag) | HAS_RESOURCES, |content| content.held.insert(held))
    }

    #[inline(always)]
    fn lend(&mut self, flags: u64, fill: impl FnOnce(&mut Content) -> &[u8]) -> Message {
        match self.free_slot() {
            Some(free_slot) => free_slot.fill(flags, fill),
            None => {
                let extra = ManuallyDrop::new(SlotBox::new());
                FreeSlot(extra.0, PhantomData).fill(flags | OWNS_SLOT, fill)
            }
        }
    }

    /// Makes a free slot the current one, unless all [`SLOTS`] are lent.
    #[inline(never)]
    fn advance(&mut self) -> bool {
        let found = self.others.iter().take(TRIES).position(SlotBox::is_free);
        // The slots that were tried in vain go to the back, so that the next search starts past them.
        let tried_in_vain = found.unwrap_or(if self.others.len() > TRIES { TRIES } else { 0 });
        self.others.rotate_left(tried_in_vain);
        let free = found.and_then(|_| self.others.pop_front());
        if free.is_none() && self.others.len() + 1 == SLOTS {
            return false;
        }
        let previous = std::mem::replace(&mut *self.current, free.unwrap_or_else(SlotBox::new));
        self.others.push_back(previous);
        true
    }
}

/// Makes a slot's buffer large enough for `len` aligned bytes, and gives where those start.
#[inline(always)]
fn make_room(buffer: &mut Vec<u8>, len: usize) -> usize {
    if buffer.capacity() < len + LINE {
        buffer.clear();
        buffer.reserve(len + LINE);
    }
    padding(buffer)
}

/// Moves the bytes from `start` on to an aligned place, and gives that. Without memory they stay.
#[cold]
fn align(buffer: &mut Vec<u8>, start: usize) -> usize {
    if reserve(buffer, LINE).is_err() {
        return start;
    }
    let (end, aligned) = (buffer.len(), padding(buffer));
    buffer.resize(end + LINE, 0);
    buffer.copy_within(start..end, aligned);
    buffer.truncate(aligned + end - start);
    aligned
}

/// A slot that is not lent.
pub struct FreeSlot<'a>(NonNull<Slot>, PhantomData<&'a mut Slots>);

impl FreeSlot<'_> {
    /// Makes a message of the first `len` bytes of `line`. It copies the whole line, since a copy
    /// of a fixed size is quicker.
    #[inline(always)]
    pub fn copy_line(self, tag: u8, line: &[u8; FIRST_LINE], len: usize) -> Message {
        self.fill(tag.into(), |content| {
            content.line[..FIRST_LINE].copy_from_slice(line);
            &content.line[..len]
        })
    }

    #[inline(always)]
    fn fill(self, flags: u64, fill: impl FnOnce(&mut Content) -> &[u8]) -> Message {
        // SAFETY: the slot is alive and not lent, so nothing else uses its content.
        let bytes = unsafe {
            let bytes = NonNull::from(fill(&mut *self.0.as_ref().content.get()));
            self.0.as_ref().lent.store(true, Relaxed);
            bytes
        };
        Message { bytes, slot: self.0, flags }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        let mut still_lent = STILL_LENT.get().lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: `current` is not used again.
        still_lent.push(unsafe { ManuallyDrop::take(&mut self.current) });
        still_lent.extend(self.others.drain(..));
        still_lent.retain(|slot| !slot.is_free());
    }
}
