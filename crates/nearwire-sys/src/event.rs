//! Descriptors that only wake a waiter: an eventfd and a timerfd. Neither ever blocks.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::error::{Doing, Result};
use crate::fd;

/// A flag that can be polled: it is readable while it is set. Forked children share it.
#[derive(Debug)]
pub struct EventFd(OwnedFd);

impl EventFd {
    /// A flag that is not set.
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        fd::create(|| eventfd(0, flags)).map(Self).doing("create an eventfd")
    }

    /// Makes it readable.
    pub fn set(&self) {
        // This fails only if the counter is full, and then it is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Clears it, and says whether it was set. Of several callers, only one finds it set.
    pub fn take(&self) -> bool {
        take_count(&self.0)
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A timer on the monotonic clock, which turns readable when it expires.
#[derive(Debug)]
pub struct TimerFd(OwnedFd);

impl TimerFd {
    /// A timer that is stopped.
    pub fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = fd::create(|| timerfd_create(TimerfdClockId::Monotonic, flags));
        timer.map(Self).doing("create a timer")
    }

    /// Makes it expire after `delay`, and from then on at every `interval` if there is one. Without
    /// a delay it is stopped. An expiry that was not taken is forgotten.
    pub fn set(&self, delay: Option<Duration>, interval: Option<Duration>) -> Result<()> {
        // To the kernel, zero means never.
        let nonzero = |time: Duration| time.max(Duration::from_nanos(1));
        let [it_value, it_interval] =
            [delay, interval].map(|time| timespec(time.map_or(Duration::ZERO, nonzero)));
        let times = Itimerspec { it_value, it_interval };
        timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &times).map(drop).doing("set a timer")
    }

    /// Makes it unreadable again, and says whether it had expired.
    pub fn take(&self) -> bool {
        take_count(&self.0)
    }
}

impl AsFd for TimerFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A read gives the counter and resets it, or fails with `EAGAIN` if it is zero.
fn take_count(counter: &OwnedFd) -> bool {
    rustix::io::read(counter, &mut [0; 8]).is_ok()
}

/// Caps a time at a day, which every kernel interface can express.
pub fn timespec(time: Duration) -> Timespec {
    Timespec { tv_sec: time.as_secs().min(86_400) as _, tv_nsec: time.subsec_nanos() as _ }
}
