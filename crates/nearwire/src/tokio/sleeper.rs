//! Puts a task to sleep on an end's wakeups.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::task::{Context, Poll, ready};

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;
use nearwire_sys::fork::Origin;

use super::stopped;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::wait::descriptor::Alarm;
use crate::wait::poller::is_readable;
use crate::wait::set::WaitSource;
use crate::wait::wakeup::Wakeup;

pub struct Sleeper(ManuallyDrop<AsyncFd<Registered>>, Origin);

impl Drop for Sleeper {
    fn drop(&mut self) {
        // A forked child shares the runtime's epoll set, and would take the parent's entry out.
        if self.1.is_here() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}

struct Registered(Alarm);

impl AsRawFd for Registered {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

impl Sleeper {
    pub fn new() -> Result<Self> {
        let alarm = Registered(Alarm::new()?);
        // SAFETY: an alarm owns its descriptor, and has that same one for as long as it lives.
        let alarm = unsafe { AsyncFd::register_with_interest(alarm, Interest::READABLE) };
        let alarm = alarm.map_err(std::io::Error::from).doing("register with the runtime")?;
        Ok(Self(ManuallyDrop::new(alarm), Origin::here()))
    }

    /// Wakes the task when `wakeup` is over, or with none, once other tasks have had their turn.
    fn sleep(&mut self, cx: &mut Context<'_>, wakeup: Option<Wakeup<'_>>) -> Result<()> {
        if let Some(wakeup) = wakeup {
            self.0.get_mut().0.set(wakeup)?;
            while let Poll::Ready(event) = self.0.poll_read_ready(cx) {
                event.map_err(|_| stopped())?.clear_ready();
            }
            // The runtime reports only edges, and has just been told to forget the last one.
            if !is_readable(&self.0.get_ref().0)? {
                return Ok(());
            }
        }
        cx.waker().wake_by_ref();
        Ok(())
    }

    /// Makes an `attempt` that does not wait, and if that would have had to, `arm`s the end.
    pub fn poll<End, T>(
        &mut self,
        cx: &mut Context<'_>,
        end: &mut End,
        attempt: impl FnOnce(&mut End) -> Result<T>,
        arm: impl FnOnce(&mut End, &mut dyn FnMut(Option<Wakeup<'_>>) -> Result<()>) -> Result<()>,
    ) -> Poll<Result<T>> {
        // An end that is always ready must not keep other tasks from running.
        let budget = ready!(::tokio::task::coop::poll_proceed(cx));
        match attempt(end) {
            Err(error) if error.is_wait() => {
                arm(end, &mut |wakeup| self.sleep(cx, wakeup))?;
                Poll::Pending
            }
            done => {
                budget.made_progress();
                Poll::Ready(done)
            }
        }
    }

    pub fn poll_take<End: WaitSource, T>(
        &mut self,
        cx: &mut Context<'_>,
        end: &mut End,
        take: impl FnOnce(&mut End) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        let attempt = |end: &mut End| take(end)?.ok_or(Error::of(ErrorKind::TimedOut));
        self.poll(cx, end, attempt, |end, sleep| sleep(end.arm()))
    }
}
