//! A message in the hands of C or C++.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;

use super::Message;
use super::slot::RawSpace;

const _: () = assert!(size_of::<RawMessage>() <= size_of::<RawSpace>());
const _: () = assert!(align_of::<RawMessage>() <= align_of::<RawSpace>());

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
        let slot = message.slot.as_ptr();
        // SAFETY: the slot is lent to this message, so nothing else uses `raw`. The assertions above
        // show that `Self` fits there.
        unsafe {
            let lent =
                if message.has_trivial_drop() { &raw const (*slot).lent } else { std::ptr::null() };
            let place = UnsafeCell::raw_get(&raw const (*slot).raw).cast::<Self>();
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
        // SAFETY: `new` wrote a value there, and the caller reads it only this once.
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
