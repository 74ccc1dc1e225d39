//! The storage behind one received message.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use super::peer::Source;
use super::receipt::Receipt;
use super::stamp::TopicId;
use crate::memory::held::Held;

/// The longest message whose buffer stays in its slot, to be used again.
pub const LONGEST_KEPT: usize = 64 << 10;

#[repr(C, align(64))]
pub struct Slot {
    /// Belongs to the message while `lent` is set, and otherwise to the slot's owner.
    pub content: UnsafeCell<Content>,
    pub lent: AtomicBool,
    /// Holds the message itself, as a `RawMessage`, while another language has it.
    pub raw: UnsafeCell<RawSpace>,
}

pub type Line = [u8; 64];
pub type RawSpace = MaybeUninit<[u64; 7]>;

/// A message's bytes are in one of the first three fields.
#[repr(C)]
pub struct Content {
    pub line: Line,
    pub buffer: Vec<u8>,
    /// Shared memory that is read in place.
    pub held: Option<Held>,
    pub fds: Vec<OwnedFd>,
    pub receipt: Option<Receipt>,
    pub subject: Option<Box<str>>,
    /// These four count only if the message's flags say so. The last two are written for every
    /// message, and so lie beside `lent`.
    pub route: NonNull<[TopicId]>,
    pub time: u64,
    pub source: Source,
    pub sequence: u64,
}

impl Content {
    /// Drops all that must not outlast its message.
    #[inline]
    pub fn release(&mut self) {
        self.held = None;
        self.receipt = None;
        self.subject = None;
        self.fds.clear();
        // A buffer that grows by doubling can be twice as large as the longest message it held.
        if self.buffer.capacity() > 2 * LONGEST_KEPT {
            self.buffer = Vec::new();
        }
    }
}

/// Owns a slot's allocation. Unlike a `Box`, it lets a message point into the slot. It must not be
/// dropped while such a message is left.
#[derive(Debug)]
pub struct SlotBox(pub NonNull<Slot>);

// SAFETY: the content is `Send`, and the owner touches it only while the slot is not lent.
unsafe impl Send for SlotBox {}
// SAFETY: a shared reference is used only to read the atomic `lent`.
unsafe impl Sync for SlotBox {}

impl SlotBox {
    pub fn new() -> Self {
        Self::with_buffer(Vec::new())
    }

    pub fn with_buffer(buffer: Vec<u8>) -> Self {
        let content = Content {
            line: [0; 64],
            buffer,
            held: None,
            fds: Vec::new(),
            receipt: None,
            subject: None,
            route: NonNull::from(&[][..]),
            time: 0,
            source: Source::default(),
            sequence: 0,
        };
        let slot = Slot {
            content: UnsafeCell::new(content),
            lent: AtomicBool::new(false),
            raw: UnsafeCell::new(MaybeUninit::uninit()),
        };
        Self(NonNull::from(Box::leak(Box::new(slot))))
    }

    #[inline(always)]
    pub fn is_free(&self) -> bool {
        // SAFETY: the slot lives as long as `self`.
        let slot = unsafe { self.0.as_ref() };
        // Pairs with the store in a message's drop, which follows its last use of the content.
        !slot.lent.load(Ordering::Acquire)
    }
}

impl Drop for SlotBox {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and no message is left that uses it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
