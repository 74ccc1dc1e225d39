//! POSIX message queues. On Linux a queue is a descriptor.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::ptr;
use std::time::{Duration, SystemTime};

use rustix::fs::OFlags;
use rustix::io::Errno;

/// Some of `struct mq_attr`.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    /// The longest message, in bytes.
    pub message_size: usize,
    /// How many messages are in the queue.
    pub queued: usize,
}

fn check(result: isize) -> Result<usize, Errno> {
    crate::error::queue_result(result, Errno::TIMEDOUT)
}

/// Opens a queue. One that this creates has mode 600, and holds `depth` messages of `size` bytes.
pub fn open(name: &CStr, flags: OFlags, (depth, size): (usize, usize)) -> Result<OwnedFd, Errno> {
    // SAFETY: zeroes are a valid `mq_attr`, the name ends in NUL, and the descriptor is new.
    crate::fd::create(|| unsafe {
        let mut attributes: libc::mq_attr = std::mem::zeroed();
        (attributes.mq_maxmsg, attributes.mq_msgsize) = (depth as _, size as _);
        let flags = (flags | OFlags::CLOEXEC).bits() as libc::c_int;
        let queue = libc::mq_open(name.as_ptr(), flags, 0o600 as libc::c_uint, &raw mut attributes);
        check(queue as isize).map(|_| OwnedFd::from_raw_fd(queue))
    })
}

/// Removes a queue's name, if it can. The queue lasts until its last descriptor is closed.
pub fn unlink(name: &CStr) {
    // SAFETY: the name ends in NUL.
    unsafe { libc::mq_unlink(name.as_ptr()) };
}

/// Looks at a queue.
pub fn attributes(queue: impl AsFd) -> Result<Attributes, Errno> {
    // SAFETY: zeroes are a valid `mq_attr`, and the call writes one.
    let found = unsafe {
        let mut found: libc::mq_attr = std::mem::zeroed();
        check(libc::mq_getattr(queue.as_fd().as_raw_fd(), &raw mut found) as isize).map(|_| found)
    }?;
    Ok(Attributes { message_size: found.mq_msgsize as _, queued: found.mq_curmsgs as _ })
}

/// When a wait that starts now ends. The kernel wants that on the wall clock, which can jump, so a
/// timeout that must be exact belongs in `poll`.
fn end_of(wait: Duration) -> libc::timespec {
    // Any time in the past ends the wait at once, so the clock need not be read for that.
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let end = if wait.is_zero() { Duration::ZERO } else { now().saturating_add(wait) };
    libc::timespec { tv_sec: end.as_secs() as _, tv_nsec: end.subsec_nanos() as _ }
}

/// Sends a message. It gives `EAGAIN` if the queue is still full after `wait`.
pub fn send(
    queue: impl AsFd,
    bytes: &[u8],
    priority: u8,
    wait: Option<Duration>,
) -> Result<(), Errno> {
    let queue = queue.as_fd().as_raw_fd();
    let end = wait.map(end_of);
    let end = end.as_ref().map_or(ptr::null(), ptr::from_ref);
    let (start, len) = (bytes.as_ptr().cast(), bytes.len());
    // SAFETY: the call reads the bytes, and the time if there is one.
    let sent = unsafe { libc::mq_timedsend(queue, start, len, priority.into(), end) };
    check(sent as isize).map(drop)
}

/// Takes a message, and gives its length and priority. It gives `EAGAIN` if the queue is still
/// empty after `wait`, and `EMSGSIZE` if `buffer` is shorter than the longest message.
pub fn receive(
    queue: impl AsFd,
    buffer: &mut [u8],
    wait: Option<Duration>,
) -> Result<(usize, u32), Errno> {
    let queue = queue.as_fd().as_raw_fd();
    let end = wait.map(end_of);
    let end = end.as_ref().map_or(ptr::null(), ptr::from_ref);
    let (start, room) = (buffer.as_mut_ptr().cast(), buffer.len());
    let mut priority = 0;
    // SAFETY: the call reads the time if there is one, and writes the buffer and one priority.
    let len = unsafe { libc::mq_timedreceive(queue, start, room, &raw mut priority, end) };
    Ok((check(len)?, priority))
}
