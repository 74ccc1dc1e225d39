//! What a sender does when the kernel will not take a write.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::deadline::Deadline;
use super::poller::poll_one;
use super::retry::Backoff;
use crate::address::options::Wait;
use crate::error::{Error, Result};

/// The longest wait for room before the write is tried again. A peer that shuts its reading side
/// down, or removes its queue, raises no event, so only a write can find that out.
pub const RECHECK: Duration = Duration::from_millis(100);

/// The waits of one send.
pub struct WriteRetry<'a> {
    spins: bool,
    deadline: &'a mut Deadline,
    backoff: Backoff,
}

impl<'a> WriteRetry<'a> {
    #[inline]
    pub fn new(wait: Wait, deadline: &'a mut Deadline) -> Self {
        Self { spins: wait == Wait::Spin, deadline, backoff: Backoff::new() }
    }

    /// Whether the write should be a blocking one, which saves a `poll`.
    #[inline]
    pub fn blocks(&self) -> bool {
        self.deadline.is_endless() && !self.spins
    }

    /// Waits until a write that failed with `errno` is worth repeating, or gives the error.
    pub fn wait(&mut self, errno: Errno, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        match (errno, fd) {
            (Errno::INTR, _) => {}
            (Errno::AGAIN | Errno::NOBUFS | Errno::TOOMANYREFS, _) if self.deadline.passed() => {
                return Err(self.deadline.no_room());
            }
            (Errno::AGAIN, _) if self.spins => std::thread::yield_now(),
            (Errno::AGAIN, Some(fd)) => {
                poll_one(fd, PollFlags::OUT, Some(self.deadline.within(RECHECK)))?;
            }
            // `poll` does not report when kernel buffers or descriptors in flight are freed.
            (Errno::AGAIN | Errno::NOBUFS | Errno::TOOMANYREFS, _) => {
                std::thread::sleep(self.backoff.next(self.deadline).unwrap_or_default());
            }
            _ => return Err(Error::os("send", errno)),
        }
        Ok(())
    }
}
