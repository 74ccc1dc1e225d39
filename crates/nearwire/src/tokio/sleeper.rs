//! Puts a task to sleep until an end's wakeup is due.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::task::{Context, Poll, ready};

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;
use nearwire_sys::fork::Origin;

use super::runtime::shutting_down;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::wait::descriptor::Alarm;
use crate::wait::poller::is_readable;
use crate::wait::set::WaitSource;
use crate::wait::wakeup::Wakeup;

/// An alarm that is registered with the runtime.
pub struct Sleeper {
    /// The alarm's descriptor, which is `None` only during the drop. It comes first, so that it
    /// leaves the runtime before the alarm closes it.
    registered: Option<AsyncFd<RawFd>>,
    alarm: Alarm,
    origin: Origin,
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        // A forked child shares the runtime's epoll set, and would take the parent's entry out.
        if !self.origin.is_here() {
            std::mem::forget(self.registered.take());
        }
    }
}

impl Sleeper {
    pub fn new() -> Result<Self> {
        let alarm = Alarm::new()?;
        let fd = alarm.as_fd().as_raw_fd();
        // SAFETY: the alarm owns this descriptor for as long as it lives, and outlives `registered`.
        let registered = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
        let registered = registered.map_err(io::Error::from).doing("register with the runtime")?;
        Ok(Self { registered: Some(registered), alarm, origin: Origin::here() })
    }

    /// Wakes the task when `wakeup` is due, or with none, once other tasks have had their turn.
    fn sleep(&mut self, cx: &mut Context<'_>, wakeup: Option<Wakeup<'_>>) -> Result<()> {
        if let (Some(registered), Some(wakeup)) = (&self.registered, wakeup) {
            self.alarm.set(wakeup)?;
            while let Poll::Ready(event) = registered.poll_read_ready(cx) {
                event.map_err(|_| shutting_down())?.clear_ready();
            }
            // The runtime reports only edges, and has just been told to forget the last one. So an
            // alarm that is readable already would never wake the task.
            if !is_readable(&self.alarm)? {
                return Ok(());
            }
        }
        cx.waker().wake_by_ref();
        Ok(())
    }

    /// Makes an `attempt` that does not wait. If it would have had to, the task sleeps on what `arm` gives.
    pub fn poll<End, T>(
        &mut self,
        cx: &mut Context<'_>,
        end: &mut End,
        attempt: impl FnOnce(&mut End) -> Result<T>,
        arm: impl FnOnce(&mut End) -> Option<Wakeup<'_>>,
    ) -> Poll<Result<T>> {
        // An end that is always ready must not keep other tasks from running.
        let budget = ready!(::tokio::task::coop::poll_proceed(cx));
        match attempt(end) {
            Err(error) if error.is_wait() => {
                self.sleep(cx, arm(end))?;
                Poll::Pending
            }
            done => {
                budget.made_progress();
                Poll::Ready(done)
            }
        }
    }

    /// Like [`poll`](Self::poll), for a `try_` call that gives `None` if there is nothing.
    pub fn poll_take<End: WaitSource, T>(
        &mut self,
        cx: &mut Context<'_>,
        end: &mut End,
        take: impl FnOnce(&mut End) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        let attempt = |end: &mut End| take(end)?.ok_or(Error::of(ErrorKind::TimedOut));
        self.poll(cx, end, attempt, End::arm)
    }
}
