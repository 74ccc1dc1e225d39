//! A received message.
//!
//! A message is a pointer into a slot that its receiver lent it. That keeps it small enough to
//! stay in registers. With its bytes inside it, each move would cost as much as the rest of `recv`.
#![allow(unsafe_code)]

pub mod alloc;
pub mod array;
pub mod arrays;
pub mod limit;
pub mod loan;
pub mod parts;
pub mod peer;
pub mod raw;
pub mod receipt;
mod slot;
pub mod slots;
pub mod stamp;

use std::fmt;
use std::ops::{Deref, Range};
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Release;

use std::time::{Duration, SystemTime};

use self::arrays::Arrays;
use self::parts::Parts;
use self::peer::{Peer, Source};
use self::receipt::Receipt;
use self::slot::{Content, Slot, SlotBox};
use self::stamp::{Stamp, TopicId};
use crate::error::{Error, Result};
use crate::memory::private_view::PrivateView;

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

/// The slot holds a large buffer, shared memory, descriptors, a receipt or a subject, to be dropped
/// with the message.
const HAS_RESOURCES: u64 = 1 << 8;
/// The slot is in no pool, so the message must free it.
const OWNS_SLOT: u64 = 1 << 9;
/// The slot's `source` and `sequence`, its `time`, or its `route`, are this message's.
const HAS_SOURCE: u64 = 1 << 10;
const HAS_TIME: u64 = 1 << 11;
const HAS_ROUTE: u64 = 1 << 12;
const MISSED_SHIFT: u32 = 13;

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

    /// The parts that the message was sent in. Any other message gives
    /// [`InvalidData`](crate::ErrorKind::InvalidData).
    pub fn parts(&self) -> Result<Parts<'_>> {
        Parts::read(self)
    }

    /// The named arrays and the metadata that the message holds. Any other message gives
    /// [`InvalidData`](crate::ErrorKind::InvalidData).
    pub fn arrays(&self) -> Result<Arrays<'_>> {
        Arrays::read(self)
    }

    /// The end that sent the message. On a scheme without connections it needs `?stamp` there.
    pub fn sender(&self) -> Option<Peer> {
        self.source().peer()
    }

    /// How many messages its [`sender`](Self::sender) had sent before this one.
    pub fn sequence(&self) -> Option<u64> {
        self.sender().map(|_| self.content().sequence)
    }

    /// When it was sent, by the sender's clock, if the sender has `?stamp`.
    pub fn time(&self) -> Option<SystemTime> {
        let since_1970 = || Duration::from_nanos(self.content().time);
        (self.flags & HAS_TIME != 0).then(|| SystemTime::UNIX_EPOCH + since_1970())
    }

    /// The subject that it was sent to, on `nats`.
    pub fn subject(&self) -> Option<&str> {
        self.content().subject.as_deref()
    }

    /// False if it may have come from the network or from another user, unless the receiver's
    /// address has `?trust`. Check it before a step that lets the sender run code.
    pub fn is_trusted(&self) -> bool {
        let source = self.source();
        source.is_trusted || source.trusts_all
    }

    /// The topics from which bridges have taken it.
    #[doc(hidden)]
    pub fn route(&self) -> &[TopicId] {
        // SAFETY: the route lies among the bytes that the slot keeps alive and unchanged.
        if self.flags & HAS_ROUTE != 0 { unsafe { self.content().route.as_ref() } } else { &[] }
    }

    fn source(&self) -> Source {
        if self.flags & HAS_SOURCE != 0 { self.content().source } else { Source::default() }
    }

    #[inline(always)]
    pub(crate) fn set_source(&mut self, (source, sequence): (Source, u64)) {
        let content = self.content_ptr();
        // SAFETY: the content is this message's, and `bytes` does not point into these fields.
        unsafe { ((*content).source, (*content).sequence) = (source, sequence) };
        self.flags |= HAS_SOURCE;
    }

    #[inline(always)]
    pub(crate) fn set_sequence(&mut self, sequence: u64) {
        // SAFETY: the content is this message's, and `bytes` does not point into this field.
        unsafe { (*self.content_ptr()).sequence = sequence };
    }

    #[inline]
    pub(crate) fn source_mut(&mut self) -> &mut Source {
        if self.flags & HAS_SOURCE == 0 {
            self.set_source(Default::default());
        }
        // SAFETY: the content is this message's, and `bytes` does not point into this field.
        unsafe { &mut (*self.content_ptr()).source }
    }

    pub(crate) fn set_subject(&mut self, subject: Box<str>) {
        // SAFETY: the content is this message's, and `bytes` does not point into this field.
        unsafe { (*self.content_ptr()).subject = Some(subject) };
        self.flags |= HAS_RESOURCES;
    }

    /// If the message ends in a stamp, takes that off and notes what it says. It gives the stamp's
    /// schema, if that has one.
    #[inline]
    pub(crate) fn take_stamp(&mut self) -> Option<&[u8]> {
        // SAFETY: the slot keeps the bytes alive and unchanged, also those that are cut off below.
        let (payload, stamp) = Stamp::split(unsafe { self.bytes.as_ref() })?;
        self.bytes = NonNull::from(payload);
        let source = self.source();
        if source.id == 0 {
            self.set_source((Source { id: stamp.sender, ..source }, stamp.sequence));
        }
        if stamp.time != 0 {
            // SAFETY: the content is this message's, and `bytes` does not point into this field.
            unsafe { (*self.content_ptr()).time = stamp.time };
            self.flags |= HAS_TIME;
        }
        if stamp.is_untrusted {
            self.source_mut().is_trusted = false;
        }
        if !stamp.route.is_empty() {
            // SAFETY: the content is this message's, and `bytes` does not point into this field.
            unsafe { (*self.content_ptr()).route = NonNull::from(stamp.route) };
            self.flags |= HAS_ROUTE;
        }
        Some(stamp.schema).filter(|schema| !schema.is_empty())
    }

    /// Whether the bytes lie in their sender's memory, where a write would end this process.
    #[doc(hidden)]
    pub fn is_shared(&self) -> bool {
        self.content().held.is_some()
    }

    /// A writable view of some of the bytes, which takes no copy if they are many and shared.
    #[doc(hidden)]
    pub fn private_view(&self, range: Range<usize>) -> Result<PrivateView> {
        let bytes =
            self.get(range).ok_or(Error::invalid_data("the range is outside the message"))?;
        PrivateView::new(bytes, self.content().held.as_ref())
    }

    /// If this is a job, moves what finishes it to an empty message, so that the job can end before
    /// or after these bytes are dropped.
    #[doc(hidden)]
    pub fn split_off_job(&mut self) -> Option<Self> {
        let receipt = self.receipt_mut().take()?;
        let slot = std::mem::ManuallyDrop::new(SlotBox::new());
        let mut job = Self { bytes: NonNull::from(&[][..]), slot: slot.0, flags: OWNS_SLOT };
        job.set_receipt(receipt);
        Some(job)
    }

    #[inline(always)]
    fn content_ptr(&self) -> *mut Content {
        // SAFETY: a slot is not freed while it is lent.
        unsafe { self.slot.as_ref() }.content.get()
    }

    fn content(&self) -> &Content {
        // SAFETY: the content is this message's, and changes only through `&mut self`.
        unsafe { &*self.content_ptr() }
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
        self.content().receipt.as_ref()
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
        unsafe { &mut (*self.content_ptr()).receipt }
    }

    fn fds(&mut self) -> &mut Vec<OwnedFd> {
        // SAFETY: the content is this message's, and `bytes` does not point into this field.
        unsafe { &mut (*self.content_ptr()).fds }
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
