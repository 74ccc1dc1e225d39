//! Received messages, and the slots that keep them from allocating.
//!
//! A message is a pointer into a slot that its receiver lent it. That keeps it small enough to
//! stay in registers; with its bytes inside it, each move cost as much as the rest of `recv`.
#![allow(unsafe_code)]

pub mod array;
pub mod limit;
pub mod loan;
pub mod receipt;

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nearwire_sys::fork::PerProcess;
use nearwire_wire::units::format_size;

use self::receipt::Receipt;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::held::Held;
use crate::memory::layout::FIRST_LINE;

/// The longest message whose buffer is used again.
const LONGEST_KEPT: usize = 64 << 10;
/// How many messages a program can keep at once before each further one allocates.
const SLOTS: usize = 1024;
/// How many slots are tried before a new one is made.
const TRIES: usize = 8;

/// Slots that were still lent when their receiver let go of them. A later sweep frees them, which
/// lets a message give its slot back with a plain store.
static ORPHANS: PerProcess<Mutex<Vec<Owned>>> = PerProcess::new();

#[repr(C, align(64))]
struct Slot {
    /// Belongs to the message while `lent`, and otherwise to the slot's owner.
    content: UnsafeCell<Content>,
    lent: AtomicBool,
    /// The message itself, while another language has it.
    parked: UnsafeCell<MaybeUninit<RawMessage>>,
}

#[repr(C)]
struct Content {
    line: [u8; 64],
    buffer: Vec<u8>,
    held: Option<Held>,
    fds: Vec<OwnedFd>,
    receipt: Option<Receipt>,
}

/// A received message. It derefs to its bytes.
///
/// It borrows nothing: it may outlive its receiver, move to another thread, and be dropped in any
/// order. A large message from `shm` is the shared memory itself. One from `file` stays in its
/// queue until it is dropped.
pub struct Message {
    bytes: NonNull<[u8]>,
    slot: NonNull<Slot>,
    /// The tag, the bits below, and from bit [`MISSED`] up, what `missed` gives.
    flags: u64,
}

/// The slot holds something that must go with the message.
const LADEN: u64 = 1 << 8;
/// The slot is the message's own.
const SOLE: u64 = 1 << 9;
const MISSED: u32 = 10;

// SAFETY: a message is the only user of its slot's content, all of which is `Send` and `Sync`.
unsafe impl Send for Message {}
// SAFETY: as above.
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
        self.flags >> MISSED
    }

    pub(crate) fn set_missed(&mut self, missed: u64) {
        let rest = self.flags & ((1 << MISSED) - 1);
        self.flags = rest | missed.min(u64::MAX >> MISSED) << MISSED;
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
        if self.flags & LADEN == 0 {
            return None;
        }
        // SAFETY: the content is this message's, and changes only through `&mut self`.
        unsafe { (*self.slot.as_ref().content.get()).receipt.as_ref() }
    }

    /// Takes the descriptors that came with the message. Those left are closed with it.
    #[inline]
    pub fn take_fds(&mut self) -> Vec<OwnedFd> {
        if self.flags & LADEN == 0 { Vec::new() } else { std::mem::take(self.fds()) }
    }

    pub(crate) fn set_fds(&mut self, fds: Vec<OwnedFd>) {
        *self.fds() = fds;
        self.flags |= LADEN;
    }

    pub(crate) fn set_receipt(&mut self, receipt: Receipt) {
        // SAFETY: as for `fds`.
        unsafe { (*self.slot.as_ref().content.get()).receipt = Some(receipt) };
        self.flags |= LADEN;
    }

    /// Drops a message that nobody has seen. True if a file keeps it for the next receive.
    pub(crate) fn put_back(self) -> bool {
        // SAFETY: as for `fds`.
        let receipt = unsafe { (*self.slot.as_ref().content.get()).receipt.take() };
        receipt.map(Receipt::abandon).is_some()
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
        if self.flags & (LADEN | SOLE) != 0 {
            // SAFETY: this is the message's last use of its slot.
            unsafe { unload(self.slot, self.flags) }
        } else {
            // SAFETY: a slot is not freed while it is lent.
            unsafe { &(*self.slot.as_ptr()).lent }.store(false, Release);
        }
    }
}

/// # Safety
///
/// `slot` must be lent to the caller, who must not use it again.
#[inline(never)]
unsafe fn unload(slot: NonNull<Slot>, flags: u64) {
    if flags & SOLE != 0 {
        return drop(Owned(slot));
    }
    // SAFETY: the content is the caller's until the store below.
    let content = unsafe { &mut *slot.as_ref().content.get() };
    (content.held, content.receipt) = (None, None);
    content.fds.clear();
    if content.buffer.capacity() > 2 * LONGEST_KEPT {
        content.buffer = Vec::new();
    }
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

/// A message that another language holds by a pointer. It takes no allocation, and its first three
/// words let that language read it, and mostly drop it, without a call.
#[repr(C)]
#[derive(Debug)]
pub struct RawMessage {
    data: *const u8,
    len: usize,
    /// Unless it is null, storing a zero byte there with release ordering drops the message.
    lent: *const AtomicBool,
    message: Message,
}

impl RawMessage {
    /// Gives a pointer that is good until it goes to [`take`](Self::take).
    #[inline(always)]
    pub fn new(message: Message) -> NonNull<Self> {
        let (slot, is_bare) = (message.slot.as_ptr(), message.flags & (LADEN | SOLE) == 0);
        // SAFETY: the slot is lent to this message, and nothing else uses `parked`.
        unsafe {
            let lent = if is_bare { &raw const (*slot).lent } else { std::ptr::null() };
            let place = UnsafeCell::raw_get(&raw const (*slot).parked).cast::<Self>();
            place.write(Self { data: message.as_ptr(), len: message.len(), lent, message });
            NonNull::new_unchecked(place)
        }
    }

    /// Gives the message back.
    ///
    /// # Safety
    ///
    /// `raw` must come from [`new`](Self::new), and must not be used again.
    #[inline(always)]
    pub unsafe fn take(raw: NonNull<Self>) -> Message {
        // SAFETY: the caller's promise.
        unsafe { raw.read() }.message
    }

    /// The message.
    #[inline(always)]
    pub fn get(&self) -> &Message {
        &self.message
    }

    /// As for [`Message::take_fds`].
    pub fn take_fds(&mut self) -> Vec<OwnedFd> {
        self.message.take_fds()
    }
}

/// A slot's allocation. It must not be dropped while another holder has the slot on loan.
#[derive(Debug)]
struct Owned(NonNull<Slot>);

// SAFETY: the owner touches the content only while the slot is not lent, and through `&mut`.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    fn new() -> Self {
        let content = Content {
            line: [0; 64],
            buffer: Vec::new(),
            held: None,
            fds: Vec::new(),
            receipt: None,
        };
        let slot = Slot {
            content: UnsafeCell::new(content),
            lent: AtomicBool::new(false),
            parked: MaybeUninit::uninit().into(),
        };
        Self(NonNull::from(Box::leak(Box::new(slot))))
    }

    #[inline(always)]
    fn is_free(&self) -> bool {
        // SAFETY: the slot lives as long as `self`. Acquire: the last message is done with it.
        !unsafe { self.0.as_ref() }.lent.load(Acquire)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and no message is left that uses it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A receiver's slots. One is free again when its message is dropped, on whichever thread.
#[derive(Debug)]
pub(crate) struct Slots {
    /// The slot that was lent last, which is usually free again and warm.
    current: ManuallyDrop<Owned>,
    /// The others, with the one that was lent longest ago first.
    others: VecDeque<Owned>,
}

impl Default for Slots {
    fn default() -> Self {
        Self { current: ManuallyDrop::new(Owned::new()), others: Default::default() }
    }
}

impl Slots {
    /// Makes room for a short message, ahead of its arrival. `None` if that would allocate.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_>> {
        (self.current.is_free() || self.advance()).then_some(Vacancy(self.current.0, PhantomData))
    }

    /// Copies a message of up to 64 KiB.
    #[inline]
    pub fn copy_small(&mut self, tag: u8, bytes: &[u8]) -> Message {
        self.lend(tag.into(), |content| match content.line.get_mut(..bytes.len()) {
            Some(line) => {
                line.copy_from_slice(bytes);
                line
            }
            None => {
                content.buffer.clear();
                content.buffer.extend_from_slice(bytes);
                &content.buffer
            }
        })
    }

    /// Copies a message of any size.
    pub fn copy(&mut self, tag: u8, bytes: &[u8]) -> Result<Message> {
        if bytes.len() <= LONGEST_KEPT {
            return Ok(self.copy_small(tag, bytes));
        }
        let mut buffer = Vec::new();
        reserve(&mut buffer, bytes.len())?;
        buffer.extend_from_slice(bytes);
        Ok(self.adopt(tag, buffer))
    }

    /// Makes a message of `len` bytes that `write` fills.
    pub fn write(&mut self, tag: u8, len: usize, write: impl FnOnce(&mut [u8])) -> Result<Message> {
        if len <= LONGEST_KEPT {
            return Ok(self.lend(tag.into(), |content| {
                content.buffer.resize(len, 0);
                write(&mut content.buffer);
                &content.buffer
            }));
        }
        let mut buffer = zeroed(len)?;
        write(&mut buffer);
        Ok(self.adopt(tag, buffer))
    }

    pub fn adopt(&mut self, tag: u8, buffer: Vec<u8>) -> Message {
        self.adopt_from(tag, buffer, 0)
    }

    pub fn adopt_from(&mut self, tag: u8, buffer: Vec<u8>, start: usize) -> Message {
        self.lend(u64::from(tag) | LADEN, |content| {
            content.buffer = buffer;
            &content.buffer[start..]
        })
    }

    /// Makes a message of shared memory.
    #[inline(always)]
    pub fn hold(&mut self, tag: u8, held: Held) -> Message {
        self.lend(u64::from(tag) | LADEN, |content| content.held.insert(held))
    }

    #[inline(always)]
    fn lend(&mut self, flags: u64, fill: impl FnOnce(&mut Content) -> &[u8]) -> Message {
        match self.vacancy() {
            Some(vacancy) => vacancy.fill(flags, fill),
            None => {
                Vacancy(ManuallyDrop::new(Owned::new()).0, PhantomData).fill(flags | SOLE, fill)
            }
        }
    }

    /// Makes a free slot the current one, unless all [`SLOTS`] are lent.
    #[inline(never)]
    fn advance(&mut self) -> bool {
        let found = self.others.iter().take(TRIES).position(Owned::is_free);
        // Slots that are kept for long go to the back, out of the way.
        self.others.rotate_left(found.unwrap_or(if self.others.len() > TRIES { TRIES } else { 0 }));
        let free = found.and_then(|_| self.others.pop_front());
        if free.is_none() && self.others.len() + 1 == SLOTS {
            return false;
        }
        self.others
            .push_back(std::mem::replace(&mut self.current, free.unwrap_or_else(Owned::new)));
        true
    }
}

/// A slot that is not lent.
pub(crate) struct Vacancy<'a>(NonNull<Slot>, PhantomData<&'a mut Slots>);

impl Vacancy<'_> {
    /// Makes a message of the first `len` bytes of `line`. Copying all is quicker than counting.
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
        let mut orphans = orphans();
        // SAFETY: `current` is not used again.
        orphans.push(unsafe { ManuallyDrop::take(&mut self.current) });
        orphans.extend(self.others.drain(..));
        orphans.retain(|slot| !slot.is_free());
    }
}

fn orphans() -> MutexGuard<'static, Vec<Owned>> {
    ORPHANS.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes room for `len` more bytes, with an error in place of an abort.
pub(crate) fn reserve(bytes: &mut Vec<u8>, len: usize) -> Result<()> {
    let failed =
        |_| Error::new(ErrorKind::Exhausted, format!("cannot allocate {}", format_size(len)));
    bytes.try_reserve_exact(len).map_err(failed)
}

pub(crate) fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reserve(&mut bytes, len)?;
    bytes.resize(len, 0);
    Ok(bytes)
}
