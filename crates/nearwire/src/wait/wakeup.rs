//! What an end tells a waiter outside it to sleep on.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::PollFlags;

use super::poller::poll_one;
use super::write_retry::RECHECK;

/// What to sleep on, and for how long at most, before trying again.
#[derive(Clone, Copy, Default)]
pub struct Wakeup<'a> {
    fds: [Option<BorrowedFd<'a>>; 2],
    /// Whether to wait for the descriptors to turn writable, instead of readable.
    pub writes: bool,
    /// The longest sleep.
    pub limit: Option<Duration>,
    /// When a peer that sends at a steady rate will send next, on the monotonic clock. Only a hint.
    pub due: Option<u64>,
}

impl<'a> Wakeup<'a> {
    /// How soon to check again on something that gives no notice.
    pub const RETRY: Duration = Duration::from_millis(5);

    /// Until one of up to two descriptors is readable.
    pub fn on(fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> Self {
        let mut fds = fds.into_iter();
        Self { fds: [fds.next(), fds.next()], ..Self::default() }
    }

    pub fn timed(limit: Duration) -> Self {
        Self::default().within(Some(limit))
    }

    /// Until a kernel object that refused a write may take one.
    pub fn for_room(fd: Option<BorrowedFd<'a>>) -> Self {
        // A descriptor that is writable and yet refuses the write will give no notice of room.
        let is_full = |fd: &_| {
            poll_one(fd, PollFlags::OUT, Some(Duration::ZERO)).is_ok_and(|events| events.is_empty())
        };
        match fd.filter(is_full) {
            Some(fd) => Self { writes: true, ..Self::on([fd]) }.within(Some(RECHECK)),
            None => Self::timed(Duration::from_millis(1)),
        }
    }

    /// The same, but for no longer than `limit`.
    pub fn within(self, limit: Option<Duration>) -> Self {
        Self { limit: self.limit.into_iter().chain(limit).min(), ..self }
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'a>> + use<'a> {
        self.fds.into_iter().flatten()
    }
}
