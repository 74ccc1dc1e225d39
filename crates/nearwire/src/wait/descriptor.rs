//! One descriptor that stands for a [`Wakeup`], for event loops that want nothing else.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nearwire_sys::event::{EventFd, TimerFd};

use super::poller::{Poller, is_readable};
use super::wakeup::Wakeup;
use crate::error::Result;

/// An epoll set that turns readable when a `Wakeup` is due: one of its descriptors is ready, or its
/// time limit has passed.
#[derive(Debug)]
pub struct Alarm {
    poller: Poller,
    timer: TimerFd,
    is_timer_set: bool,
}

impl Alarm {
    /// Makes an alarm that is not set. It uses two descriptors.
    pub fn new() -> Result<Self> {
        let poller = Poller::new()?;
        let timer = TimerFd::new()?;
        poller.add(&timer, 0)?;
        Ok(Self { poller, timer, is_timer_set: false })
    }

    pub(crate) fn set(&mut self, wakeup: Wakeup<'_>) -> Result<()> {
        // The descriptors of an earlier wakeup may be closed by now, and then cannot be removed from
        // the set. But each reports only once, so taking the pending events silences them.
        self.poller.wait(Some(Duration::ZERO))?;
        wakeup.fds().try_for_each(|fd| self.poller.add_once(fd, wakeup.writes))?;
        if self.is_timer_set || wakeup.limit.is_some() {
            self.timer.set(wakeup.limit, None)?;
            self.is_timer_set = wakeup.limit.is_some();
        }
        Ok(())
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

/// What an end's `descriptor` call gives: an alarm that is also readable whenever the end is not armed.
/// So an event loop that takes only one message for each event misses none.
pub struct PollDescriptor {
    alarm: Alarm,
    /// A member of the alarm's epoll set, which is set to keep the alarm readable.
    flag: EventFd,
    /// Mirrors `flag`, to save system calls.
    is_flag_set: bool,
}

impl PollDescriptor {
    pub fn new() -> Result<Self> {
        let alarm = Alarm::new()?;
        let flag = EventFd::new()?;
        alarm.poller.add(&flag, 0)?;
        Ok(Self { alarm, flag, is_flag_set: false })
    }

    /// Makes it readable until the next [`arm`](Self::arm).
    pub fn keep_readable(&mut self) {
        if !self.is_flag_set {
            self.flag.set();
            self.is_flag_set = true;
        }
    }

    /// Makes it readable only when `wakeup` is due, or with none, at once. Call this after a fetch
    /// found nothing, with what arming the end gave.
    pub fn arm(&mut self, wakeup: Option<Wakeup<'_>>) -> Result<()> {
        if self.is_flag_set {
            self.flag.take();
            self.is_flag_set = false;
        }
        let set = wakeup.map(|wakeup| self.alarm.set(wakeup));
        // If the alarm is readable already, an edge-triggered loop may have seen its last edge.
        // Setting the flag makes a new one.
        let will_notify = matches!(set, Some(Ok(()))) && !is_readable(&self.alarm).unwrap_or(true);
        if !will_notify {
            self.keep_readable();
        }
        set.unwrap_or(Ok(()))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }
}
