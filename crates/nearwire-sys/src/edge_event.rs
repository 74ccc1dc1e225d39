//! The cheapest way to wake another process that sleeps in `epoll_wait`.
//!
//! The sleeper watches an eventfd edge-triggered, so each write wakes it and it never has to read.
//! That costs what a futex does, and unlike on a futex, it can wait for descriptors at the same time.
//!
//! The counter stays at 1, and each write adds 0. A write of any other number could be made to block
//! for ever, by a sleeper that fills the counter and clears `O_NONBLOCK`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use crate::{epoll, fd};

/// The waking side. The sleeper gets a copy of its descriptor, to [`watch`].
#[derive(Debug)]
pub struct EdgeEvent(OwnedFd);

impl EdgeEvent {
    /// No manual promises that a write of 0 wakes anybody, so this tries it, and fails if not.
    pub fn new() -> Result<Self, Errno> {
        let event =
            Self(fd::create(|| eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?);
        let sleeper = fd::create(|| rustix::event::epoll::create(CreateFlags::CLOEXEC))?;
        watch(&sleeper, &event, 0)?;
        let is_woken =
            || epoll::wait(&sleeper, Some(Duration::ZERO), |_| ()).map(|count| count > 0);
        // The first edge is that of the counter's first value.
        let works = is_woken()? && !is_woken()? && event.wake() && is_woken()?;
        if works { Ok(event) } else { Err(Errno::NOSYS) }
    }

    /// Takes a peer's event, in order to both sleep on it and wake others. `None` if `fd` is a file, a
    /// pipe or the like, on which a write could block.
    pub fn received(fd: OwnedFd) -> Option<Self> {
        const ANON_INODE_FS_MAGIC: rustix::fs::FsWord = 0x0904_1934;
        let found = rustix::fs::fstatfs(&fd).ok()?;
        (found.f_type == ANON_INODE_FS_MAGIC).then_some(Self(fd))
    }

    /// Like [`watch`], for an event that several epoll sets watch. A wake-up then goes from set to set
    /// only until it has reached one in which a thread sleeps.
    pub fn watch_in_turn(&self, epoll: impl AsFd, key: usize) -> Result<(), Errno> {
        let flags = EventFlags::IN | EventFlags::ET | EventFlags::EXCLUSIVE;
        rustix::event::epoll::add(epoll, self, EventData::new_u64(key as u64), flags)
    }

    /// Makes each epoll set that watches it report it once. False if the write failed.
    #[inline]
    pub fn wake(&self) -> bool {
        rustix::io::write(&self.0, &0u64.to_ne_bytes()).is_ok()
    }
}

impl AsFd for EdgeEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Makes an epoll set report `key` after each wake-up. The sleeper may then close its copy of `event`,
/// which stays in the set until the waking side closes its own.
pub fn watch(epoll: impl AsFd, event: impl AsFd, key: usize) -> Result<(), Errno> {
    let flags = EventFlags::IN | EventFlags::ET;
    rustix::event::epoll::add(epoll, event, EventData::new_u64(key as u64), flags)
}
