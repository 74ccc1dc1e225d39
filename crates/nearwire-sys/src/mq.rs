//! POSIX message queues. On Linux a queue is a descriptor.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::ptr;
use std::time::{Duration, SystemTime};

use rustix::fs::OFlags;
use rustix::io::Errno;

#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub message_size: usize,
    pub queued: usize,
}

fn check(result: isize) -> Result<usize, Errno> {
    crate::error::queue_result(result, Errno::TIMEDOUT)
}

/// Opens a queue. One that this creates is private, and has `depth` messages of `size` bytes.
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

pub fn unlink(name: &CStr) {
    // SAFETY: the name ends in NUL.
    unsafe { libc::mq_unlink(name.as_ptr()) };
}

pub fn attributes(queue: impl AsFd) -> Result<Attributes, Errno> {
    // SAFETY: zeroes are a valid `mq_attr`, and the call writes one.
    let found = unsafe {
        let mut found: libc::mq_attr = std::mem::zeroed();
        check(libc::mq_getattr(queue.as_fd().as_raw_fd(), &raw mut found) as isize).map(|_| found)
    }?;
    Ok(Attributes { message_size: found.mq_msgsize as _, queued: found.mq_curmsgs as _ })
}

/// These calls time out on the wall clock, so users' timeouts go to `poll` instead.
fn moment(wait: Duration) -> libc::timespec {
    let at = if wait.is_zero() {
        wait
    } else {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_add(wait)
    };
    libc::timespec { tv_sec: at.as_secs() as _, tv_nsec: at.subsec_nanos() as _ }
}

pub fn send(
    queue: impl AsFd,
    bytes: &[u8],
    priority: u8,
    wait: Option<Duration>,
) -> Result<(), Errno> {
    let until = wait.map(moment);
    let (start, until) = (bytes.as_ptr().cast(), until.as_ref().map_or(ptr::null(), ptr::from_ref));
    // SAFETY: the call reads the bytes, and the time if there is one.
    check(unsafe {
        libc::mq_timedsend(queue.as_fd().as_raw_fd(), start, bytes.len(), priority.into(), until)
    } as isize)
    .map(drop)
}

/// Gives the message's length and priority.
pub fn receive(
    queue: impl AsFd,
    buffer: &mut [u8],
    wait: Option<Duration>,
) -> Result<(usize, u32), Errno> {
    let (until, mut priority) = (wait.map(moment), 0);
    let (start, until) =
        (buffer.as_mut_ptr().cast(), until.as_ref().map_or(ptr::null(), ptr::from_ref));
    // SAFETY: the call writes within the buffer, and one priority.
    let len = unsafe {
        libc::mq_timedreceive(
            queue.as_fd().as_raw_fd(),
            start,
            buffer.len(),
            &raw mut priority,
            until,
        )
    };
    Ok((check(len)?, priority))
}
