//! Waiting on an epoll set.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::io::Errno;

use crate::error::last_errno;

/// The most events that one wait takes. The kernel rotates its list, so the rest come with the next.
pub const BATCH: usize = 256;

/// Waits for the whole milliseconds of `timeout`, and gives the number of events. It calls `found` with
/// the key of each, the first event last.
///
/// rustix has this call too, but leaves a register unset that the kernel ignores and valgrind
/// checks. valgrind would then report an error in the user's program.
pub fn wait(
    epoll: impl AsFd,
    timeout: Option<Duration>,
    found: impl FnMut(usize),
) -> Result<usize, Errno> {
    let millis = timeout.map_or(-1, |timeout| timeout.as_millis().try_into().unwrap_or(i32::MAX));
    let mut events = [MaybeUninit::<libc::epoll_event>::uninit(); BATCH];
    let (epoll, start) = (epoll.as_fd().as_raw_fd(), events.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `BATCH` events, for which the array has room.
    let count = unsafe { libc::epoll_wait(epoll, start, BATCH as i32, millis) };
    let count = usize::try_from(count).map_err(|_| last_errno())?;
    // SAFETY: the kernel has written the first `count` events.
    let key = |event: &MaybeUninit<libc::epoll_event>| unsafe { event.assume_init() }.u64 as usize;
    events[..count].iter().rev().map(key).for_each(found);
    Ok(count)
}
