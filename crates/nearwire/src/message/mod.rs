//! A received message.
//!
//! A message is a pointer into a slot that its receiver lent it. That keeps it small enough to
//! stay in registers. With its bytes inside it, each move would cost as much as the rest of `recv`.
#![allow(unsafe_code)]

pub mod alloc;
pub mod array;
pub mod limit;
pub mod loan;
pub mod raw;
pub mod receipt;
mod slot;
pub mod slots;

use std::fmt;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Release;

use self::receipt::Receipt;
use self::slot::{Slot, SlotBox};
use crate::error::Result;

/// A received message. It derefs to its bytes.
///
/// It borrows nothing: it may outlive its receiver, move to another thread, and be dropped in any
/// order. A large message from `shm` is the shared memory itself. One from `file` stays in its
/// queue until it is dropped.
pub struct Message {
    bytes: NonNull<[u8]>,
    slot: NonNull<Slot>,
    /// The tag, the bits below, and from bit [`MISSED_SHIFT`] up, what `missed` gives.
    flags: u64,
}

/// The slot holds a large buffer, shared memory, descriptors or a receipt, to be dropped with the
/// message.
const HAS_RESOURCES: u64 = 1 << 8;
/// The slot is in no pool, so the message must free it.
const OWNS_SLOT: u64 = 1 << 9;
const MISSED_SHIFT: u32 = 10;

// SAFETY: a message is the only user of its slot's content, all of which is `Send`.
unsafe impl Send for Message {}
// SAFETY: the content is `Sync`, and changes only through `&mut self`.
unsafe impl Sync for Message {}
impl std::panic::UnwindSafe for Message {}
impl std::panic::RefUnwindSafe for Message {}

impl Message {
    /// The tag that the message was sent with, or 0.
    #[inline]
    pub fn tag(&self) -> u8 {
        self.flags as u8
    }

    /// How many of the same publisher's messages the [`Subscriber`](crate::Subscriber) lost just
    /// before this one. It is 0 everywhere else.
    #[inline]
    pub fn missed(&self) -> u64 {
        self.flags >> MISSED_SHIFT
    }

    pub(crate) fn set_missed(&mut self, missed: u64) {
        let other_bits = self.flags & ((1 << MISSED_SHIFT) - 1);
        let missed = missed.min(u64::MAX >> MISSED_SHIFT);
        self.flags = other_bits | missed << MISSED_SHIFT;
    }

    /// Says that a job from a `file` queue is done, so that it leaves the queue now and not when the
    /// message is dropped. The bytes stay readable. Only the first `ack` or [`nack`](Self::nack)
    /// counts, and on other schemes neither does anything.
    pub fn ack(&self) -> Result<()> {
        self.receipt().map_or(Ok(()), Receipt::ack)
    }

    /// Says that a job from a `file` queue has failed, so that it stays and is delivered again.
    pub fn nack(&self) -> Result<()> {
        self.receipt().map_or(Ok(()), Receipt::nack)
    }

    /// How often a job from a `file` queue has been delivered, counting this time. It is 1
    /// everywhere else.
    pub fn deliveries(&self) -> u32 {
        self.receipt().map_or(1, Receipt::deliveries)
    }

    /// Whether this is a job from a `file` queue that has had neither `ack` nor `nack`.
    #[inline]
    pub fn awaits_ack(&self) -> bool {
        self.receipt().is_some_and(Receipt::is_open)
    }

    #[inline]
    fn receipt(&self) -> Option<&Receipt> {
        if self.flags & HAS_RESOURCES == 0 {
            return None;
        }
        // SAFETY: the content is this message's, and changes only through `&mut self`.
        unsafe { (*self.slot.as_ref().content.get()).receipt.as_ref() }
    }

    /// Takes the descriptors that came with the message. Those left are closed with it.
    #[inline]
    pub fn take_fds(&mut self) -> Vec<OwnedFd> {
        if self.flags & HAS_RESOURCES == 0 { Vec::new() } else { std::mem::take(self.fds()) }
    }

    pub(crate) fn set_fds(&mut self, fds: Vec<OwnedFd>) {
        *self.fds() = fds;
        self.flags |= HAS_RESOURCES;
    }

    pub(crate) fn set_receipt(&mut self, receipt: Receipt) {
        *self.receipt_mut() = Some(receipt);
        self.flags |= HAS_RESOURCES;
    }

    /// Drops a message that the program has not seen. True if its queue keeps it for the next receive.
    pub(crate) fn put_back(mut self) -> bool {
        self.receipt_mut().take().map(Receipt::put_back).is_some()
    }

    /// Whether dropping the message only has to clear its slot's `lent` flag.
    #[inline(always)]
    fn has_trivial_drop(&self) -> bool {
        self.flags & (HAS_RESOURCES | OWNS_SLOT) == 0
    }

    fn receipt_mut(&mut self) -> &mut Option<Receipt> {
        // SAFETY: the content is this message's, and `bytes` does not point into this field.
        unsafe { &mut (*self.slot.as_ref().content.get()).receipt }
    }

    fn fds(&mut self) -> &mut Vec<OwnedFd> {
        // SAFETY: the content is this message's, and `bytes` does not point into this field.
        unsafe { &mut (*self.slot.as_ref().content.get()).fds }
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the slot keeps the bytes alive and unchanged for as long as it is lent.
        unsafe { self.bytes.as_ref() }
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        if !self.has_trivial_drop() {
            // SAFETY: this is the message's last use of its slot.
            unsafe { release_slot(self.slot, self.flags) }
        } else {
            // SAFETY: a slot is not freed while it is lent.
            unsafe { &(*self.slot.as_ptr()).lent }.store(false, Release);
        }
    }
}

/// Drops what a message kept in its slot, and frees or returns the slot.
///
/// # Safety
///
/// `slot` must be lent to the caller, who must not use it again.
#[inline(never)]
unsafe fn release_slot(slot: NonNull<Slot>, flags: u64) {
    if flags & OWNS_SLOT != 0 {
        return drop(SlotBox(slot));
    }
    // SAFETY: the content is the caller's until the store below.
    unsafe { &mut *slot.as_ref().content.get() }.release();
    // SAFETY: a slot is not freed while it is lent.
    unsafe { &(*slot.as_ptr()).lent }.store(false, Release);
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = self[..self.len().min(32)].escape_ascii();
        let more = if self.len() > 32 { "…" } else { "" };
        write!(f, "Message {{ tag: {}, len: {}, \"{start}{more}\" }}", self.tag(), self.len())
    }
}
