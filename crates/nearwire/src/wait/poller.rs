//! Waiting for descriptors. A signal ends a wait early with no events, and callers loop.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::epoll::BATCH;
use nearwire_sys::event::timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::interrupt;
use crate::error::{Doing, Result};

/// Waits up to `timeout` for any of `fds`.
pub fn poll(fds: &mut [PollFd<'_>], timeout: Option<Duration>) -> Result<()> {
    interrupt::sliced(timeout, |timeout| {
        match rustix::event::poll(fds, timeout.map(timespec).as_ref()) {
            Err(Errno::INTR) => signalled(),
            ready => Ok(ready.doing("poll")? > 0),
        }
    })
}

/// The outcome of a sleep that a signal has ended: it counts as woken.
fn signalled() -> Result<bool> {
    interrupt::signalled();
    Ok(true)
}

/// Waits up to `timeout` for `flags` on one descriptor, and gives what happened to it.
pub fn poll_one(fd: impl AsFd, flags: PollFlags, timeout: Option<Duration>) -> Result<PollFlags> {
    let mut fds = [PollFd::new(&fd, flags)];
    poll(&mut fds, timeout)?;
    Ok(fds[0].revents())
}

/// Whether a read would find something now: data, a connection, the end or an error.
pub fn is_readable(fd: impl AsFd) -> Result<bool> {
    Ok(!poll_one(fd, PollFlags::IN, Some(Duration::ZERO))?.is_empty())
}

/// A level-triggered epoll set of readable descriptors.
#[derive(Debug)]
pub struct Poller {
    epoll: OwnedFd,
    /// The keys that the last wait reported and that are not yet taken, last first.
    keys: Vec<usize>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let epoll = nearwire_sys::fd::create(|| epoll::create(CreateFlags::CLOEXEC))
            .doing("create an epoll set")?;
        // The keys are written once here, so that no wait allocates or takes a page fault for them.
        let mut keys = vec![usize::MAX; BATCH];
        keys.clear();
        Ok(Self { epoll, keys })
    }

    pub fn add(&self, fd: impl AsFd, key: usize) -> Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(key as u64), EventFlags::IN)
            .doing("watch a descriptor")
    }

    /// Watches a descriptor for reading or writing, until a wait has reported it once.
    pub fn add_once(&self, fd: impl AsFd, writes: bool) -> Result<()> {
        let flags = EventFlags::ONESHOT | if writes { EventFlags::OUT } else { EventFlags::IN };
        match epoll::modify(&self.epoll, &fd, EventData::new_u64(0), flags) {
            Err(Errno::NOENT) => epoll::add(&self.epoll, &fd, EventData::new_u64(0), flags),
            modified => modified,
        }
        .doing("watch a descriptor")
    }

    /// Closing a descriptor is not enough: a forked child's copy would keep it in the set.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Waits up to `timeout`. [`next_key`](Self::next_key) then gives what is readable.
    /// False if the batch was full, so that more descriptors may be readable.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<bool> {
        self.keys.clear();
        interrupt::sliced(timeout, |timeout| self.sleep(timeout))?;
        Ok(self.keys.len() < BATCH)
    }

    /// False if the time ran out.
    fn sleep(&mut self, timeout: Option<Duration>) -> Result<bool> {
        // epoll counts in milliseconds, so the last fraction of one goes to ppoll.
        if timeout.is_some_and(|left| left.as_millis() == 0 && !left.is_zero()) {
            poll_one(&self.epoll, PollFlags::IN, timeout)?;
        }
        match nearwire_sys::epoll::wait(&self.epoll, timeout, |key| self.keys.push(key)) {
            Err(Errno::INTR) => signalled(),
            waited => Ok(waited.doing("wait on an epoll set")? > 0),
        }
    }

    pub fn next_key(&mut self) -> Option<usize> {
        self.keys.pop()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
