//! Received messages.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;
use std::ptr::{NonNull, null, null_mut};

use nearwire::embed::RawMessage;

use crate::arguments::required;
use crate::origin::nw_origin;
use crate::results::return_value;
use crate::status::{Failure, Outcome, free, guard, nw_status};

/// The most descriptors that go with one message.
pub const NW_MAX_FDS: usize = 253;

/// A received message. A large one from shm:// is the shared memory itself, and read-only.
pub struct nw_message(RawMessage);

/// The first fields of every nw_message. nearwire.hpp reads them in place, which saves it three
/// calls into the library for each message.
#[repr(C)]
pub struct nw_message_head {
    data: *const c_void,
    size: usize,
    /// Unless it is null, storing 0 there with release ordering is the same as nw_message_free.
    lent: *mut u8,
}

// A pointer to a `RawMessage` is handed out as an `nw_message`, and C++ reads it as the head.
const _: () = assert!(size_of::<nw_message>() == size_of::<RawMessage>());
const _: () = assert!(size_of::<nw_message_head>() < size_of::<RawMessage>());

/// Runs a call whose result is a message. Unlike other handles, a message needs no allocation.
#[inline(always)]
pub fn return_message(
    out: Option<&mut MaybeUninit<*mut nw_message>>,
    receive: impl FnOnce() -> Outcome<nearwire::Message>,
) -> nw_status {
    guard(|| {
        let out = required(out, "out")?.write(null_mut());
        *out = RawMessage::new(receive()?).as_ptr().cast();
        Ok(())
    })
}

/// The bytes of a message, until it is freed. Null for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_message_data(message: Option<&nw_message>) -> *const c_void {
    message.map_or(null(), |message| message.0.get().as_ptr().cast())
}

/// How many bytes a message has. 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_message_size(message: Option<&nw_message>) -> usize {
    message.map_or(0, |message| message.0.get().len())
}

/// The tag that a message was sent with, or 0.
#[unsafe(no_mangle)]
extern "C" fn nw_message_tag(message: Option<&nw_message>) -> u8 {
    message.map_or(0, |message| message.0.get().tag())
}

/// How many of the same publisher's messages the subscriber lost just before this one.
#[unsafe(no_mangle)]
extern "C" fn nw_message_missed(message: Option<&nw_message>) -> u64 {
    message.map_or(0, |message| message.0.get().missed())
}

/// Says where a message came from.
#[unsafe(no_mangle)]
extern "C" fn nw_message_origin(
    message: Option<&nw_message>,
    out: Option<&mut MaybeUninit<nw_origin>>,
) -> nw_status {
    return_value(out, || Ok(required(message, "message")?.0.get().into()))
}

/// Takes the descriptors that came with a message, for the caller to close. `fds` must have room for
/// NW_MAX_FDS. Descriptors that nobody takes are closed with the message.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_message_take_fds(
    message: Option<&mut nw_message>,
    fds: *mut c_int,
    count: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    guard(|| {
        let count = required(count, "count")?.write(0);
        let message = required(message, "message")?;
        if fds.is_null() {
            return Err(Failure::Argument("fds", "is null"));
        }
        for fd in message.0.take_fds().into_iter().take(NW_MAX_FDS) {
            // SAFETY: the caller has room for that many.
            unsafe { fds.add(*count).write(fd.into_raw_fd()) };
            *count += 1;
        }
        Ok(())
    })
}

/// Says that a job from file:// is done, so that it leaves its queue now. The message must still be
/// freed. Only the first ack or nack counts, and on other schemes neither does anything.
#[unsafe(no_mangle)]
extern "C" fn nw_message_ack(message: Option<&nw_message>) -> nw_status {
    guard(|| Ok(required(message, "message")?.0.get().ack()?))
}

/// Says that a job from file:// has failed, so that it stays and is delivered again.
#[unsafe(no_mangle)]
extern "C" fn nw_message_nack(message: Option<&nw_message>) -> nw_status {
    guard(|| Ok(required(message, "message")?.0.get().nack()?))
}

/// How often a job from file:// has been delivered, counting this time. It is 1 on other schemes,
/// and 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_message_deliveries(message: Option<&nw_message>) -> u32 {
    message.map_or(0, |message| message.0.get().deliveries())
}

/// Whether a message is a job from file:// that has had neither an ack nor a nack.
#[unsafe(no_mangle)]
extern "C" fn nw_message_awaits_ack(message: Option<&nw_message>) -> bool {
    message.is_some_and(|message| message.0.get().awaits_ack())
}

/// Frees a message. A job from file:// then counts as done, unless it has had nw_message_nack.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_message_free(message: *mut nw_message) {
    // SAFETY: the caller gives up a pointer that `return_message` made.
    free(NonNull::new(message).map(|raw| unsafe { RawMessage::take(raw.cast()) }));
}
