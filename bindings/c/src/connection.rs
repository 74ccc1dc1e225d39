//! Two-way connections to a name.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::null;

use nearwire::embed::Source;

use crate::arguments::{required, timeout, utf8};
use crate::channel::{nw_receiver, nw_sender, return_ends};
use crate::results::{handle_from_end, return_opened, return_value};
use crate::status::{close, nw_status};

/// The owner of a name that others connect to.
pub struct nw_listener {
    pub end: nearwire::Listener,
    address: CString,
}

handle_from_end!(nw_listener, nearwire::Listener);

/// Becomes the owner of a name that others connect to, on shm, unix, seqpacket or tcp.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_listen(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_listener>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { return_opened(address, out, |address| nearwire::listen(address)) }
}

/// Waits for the next connection.
#[unsafe(no_mangle)]
extern "C" fn nw_listener_accept(
    listener: Option<&mut nw_listener>,
    timeout_ns: i64,
    sender: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
    receiver: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    return_ends(sender, receiver, || {
        let listener = required(listener, "listener")?;
        Ok(listener.end.take(timeout(timeout_ns))?)
    })
}

/// A descriptor for an event loop. It is readable until an accept with a timeout of 0 gives
/// NW_TIMED_OUT, and again when that may have changed. The listener closes it.
#[unsafe(no_mangle)]
extern "C" fn nw_listener_descriptor(
    listener: Option<&mut nw_listener>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> nw_status {
    return_value(out, || Ok(required(listener, "listener")?.end.descriptor()?.as_raw_fd()))
}

/// The listener's address, until it is closed. For port 0, it has the real port. Null for a null
/// handle.
#[unsafe(no_mangle)]
extern "C" fn nw_listener_address(listener: Option<&nw_listener>) -> *const c_char {
    listener.map_or(null(), |listener| listener.address.as_ptr())
}

/// Frees the name. Accepted ends live on. It fails if that loses messages from a peer that was never
/// accepted and cannot be told. Either way the handle is freed.
#[unsafe(no_mangle)]
extern "C" fn nw_listener_close(listener: Option<Box<nw_listener>>) -> nw_status {
    close(listener, |listener| listener.end.close())
}

/// Connects both ways to a name on which someone listens, or will within 5 seconds
/// (?connect_timeout).
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_connect(
    address: *const c_char,
    sender: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
    receiver: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    return_ends(sender, receiver, || {
        // SAFETY: the caller passes a string.
        let address = unsafe { utf8(address, "address") }?;
        Ok(nearwire::connect(address)?)
    })
}
