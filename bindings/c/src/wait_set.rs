//! Waiting for the first of several ends and descriptors.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};

use nearwire::Waitable;

use crate::arguments::{open_fd, required, slice, timeout};
use crate::channel::nw_receiver;
use crate::connection::nw_listener;
use crate::results::{return_handle, return_value};
use crate::service::{nw_client, nw_server};
use crate::status::{Failure, Outcome, free, nw_status};
use crate::topic::nw_subscriber;

/// Waits for the first of several sources to be ready, and serves busy ones in turn. It owns none
/// of them, so they can differ from one wait to the next.
pub struct nw_wait_set(nearwire::WaitSet);

/// An end or a descriptor to wait for. Make it with one of the calls that end in _waitable, and
/// leave its fields alone. It needs no freeing, and must not be used after its end is closed.
#[repr(C)]
pub struct nw_waitable {
    kind: c_int,
    fd: c_int,
    end: *mut c_void,
}

// The values of `kind`. None is 0, so that a zeroed struct is refused.
const FD: c_int = 1;
const RECEIVER: c_int = 2;
const SUBSCRIBER: c_int = 3;
const SERVER: c_int = 4;
const CLIENT: c_int = 5;
const LISTENER: c_int = 6;

impl nw_waitable {
    fn of_end<Handle>(kind: c_int, handle: *mut Handle) -> Self {
        Self { kind, fd: -1, end: handle.cast() }
    }

    /// # Safety
    ///
    /// `self.end` must be null, or a live handle of the type that `self.kind` names. Nothing else
    /// may use that handle for as long as the result is used.
    unsafe fn borrow_end<'a>(&self) -> Outcome<&'a mut dyn Waitable> {
        let handle = NonNull::new(self.end);
        let handle = handle.ok_or(Failure::Argument("sources", "has a null handle"))?;
        // SAFETY: the caller promises a handle of this type, and that it is not in use elsewhere.
        unsafe {
            Ok(match self.kind {
                RECEIVER => handle.cast::<nw_receiver>().as_mut().for_next(),
                SUBSCRIBER => &mut handle.cast::<nw_subscriber>().as_mut().end,
                SERVER => &mut handle.cast::<nw_server>().as_mut().end,
                CLIENT => &mut handle.cast::<nw_client>().as_mut().end,
                LISTENER => &mut handle.cast::<nw_listener>().as_mut().end,
                _ => return Err(Failure::Argument("sources", "has an item of no known kind")),
            })
        }
    }
}

/// Any open descriptor. It is ready when poll finds it readable, hung up or failed.
#[unsafe(no_mangle)]
extern "C" fn nw_fd_waitable(fd: c_int) -> nw_waitable {
    nw_waitable { kind: FD, fd, end: null_mut() }
}

/// A receiver is ready when nw_receiver_recv returns at once, with a message or an error.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_waitable(receiver: *mut nw_receiver) -> nw_waitable {
    nw_waitable::of_end(RECEIVER, receiver)
}

/// A subscriber is ready when nw_subscriber_recv returns at once, with a message or an error.
#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_waitable(subscriber: *mut nw_subscriber) -> nw_waitable {
    nw_waitable::of_end(SUBSCRIBER, subscriber)
}

/// A server is ready when nw_server_recv returns at once, with a request or an error.
#[unsafe(no_mangle)]
extern "C" fn nw_server_waitable(server: *mut nw_server) -> nw_waitable {
    nw_waitable::of_end(SERVER, server)
}

/// A client is ready when nw_client_try_wait_any gives a call or an error.
#[unsafe(no_mangle)]
extern "C" fn nw_client_waitable(client: *mut nw_client) -> nw_waitable {
    nw_waitable::of_end(CLIENT, client)
}

/// A listener is ready when nw_listener_accept returns at once, with a connection or an error.
#[unsafe(no_mangle)]
extern "C" fn nw_listener_waitable(listener: *mut nw_listener) -> nw_waitable {
    nw_waitable::of_end(LISTENER, listener)
}

/// Makes a wait set. It holds no descriptor, so a forked child can go on using its copy.
#[unsafe(no_mangle)]
extern "C" fn nw_wait_set_new(
    out: Option<&mut MaybeUninit<Option<Box<nw_wait_set>>>>,
) -> nw_status {
    return_handle(out, || Ok(nw_wait_set(nearwire::WaitSet::new())))
}

/// Waits until one of `sources` is ready, and gives its index.
///
/// A null handle, a descriptor that is not open, or an end that is there twice is
/// NW_INVALID_ARGUMENT. Waiting for no source without a limit is NW_INVALID_DATA. An end that was
/// inherited through a fork is ready, and its next call gives NW_FORKED.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_wait_set_wait(
    set: Option<&mut nw_wait_set>,
    sources: *const nw_waitable,
    count: usize,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    return_value(out, || {
        let set = &mut required(set, "set")?.0;
        // SAFETY: the caller passes that many sources.
        let sources = unsafe { slice(sources, count, "sources") }?;
        refuse_repeated_ends(sources)?;

        // The library takes each source by reference, so the descriptors need a place to live.
        let mut fds: Vec<BorrowedFd<'_>> = Vec::new();
        for source in sources.iter().filter(|source| source.kind == FD) {
            // SAFETY: the caller keeps its descriptors open during the call.
            fds.push(unsafe { open_fd(source.fd, "sources") }?);
        }
        let mut fds = fds.iter_mut();
        let mut waitables: Vec<&mut dyn Waitable> = Vec::with_capacity(count);
        for source in sources {
            waitables.push(match source.kind {
                FD => fds.next().expect("the loop above pushed one for each such source"),
                // SAFETY: a _waitable call paired the kind with the handle, which the caller keeps
                // open and to this thread. No handle is there twice, as was checked above.
                _ => unsafe { source.borrow_end() }?,
            });
        }

        Ok(match timeout(timeout_ns) {
            Some(timeout) => set.wait_timeout(&mut waitables, timeout),
            None => set.wait(&mut waitables),
        }?)
    })
}

/// Two mutable references to one end would be undefined behaviour.
fn refuse_repeated_ends(sources: &[nw_waitable]) -> Outcome {
    let mut ends: Vec<_> = sources.iter().map(|source| source.end).collect();
    ends.sort_unstable();
    if ends.windows(2).any(|pair| pair[0] == pair[1] && !pair[0].is_null()) {
        return Err(Failure::Argument("sources", "has the same end twice"));
    }
    Ok(())
}

/// Frees a wait set, and none of the sources that it waited for.
#[unsafe(no_mangle)]
extern "C" fn nw_wait_set_free(set: Option<Box<nw_wait_set>>) {
    free(set);
}
