//! One descriptor that stands for a [`Wakeup`], for event loops that want nothing else.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nearwire_sys::event::{EventFd, TimerFd};

use super::poller::{Poller, is_readable};
use super::wakeup::Wakeup;
use crate::error::Result;

/// Turns readable when its wakeup is over.
pub struct Alarm {
    poller: Poller,
    timer: TimerFd,
    timed: bool,
}

impl Alarm {
    pub fn new() -> Result<Self> {
        let (poller, timer) = (Poller::new()?, TimerFd::new()?);
        poller.add(&timer, 0)?;
        Ok(Self { poller, timer, timed: false })
    }

    pub fn set(&mut self, wakeup: Wakeup<'_>) -> Result<()> {
        // An earlier wakeup's descriptors may be closed, and so past removing. This silences them.
        self.poller.wait(Some(Duration::ZERO))?;
        wakeup.fds().try_for_each(|fd| self.poller.add_once(fd, wakeup.writes))?;
        if std::mem::replace(&mut self.timed, wakeup.limit.is_some()) || self.timed {
            self.timer.set(wakeup.limit, None)?;
        }
        Ok(())
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

/// An alarm that also stays readable while its end is not armed. So a loop that takes one message
/// for each event misses none.
pub struct PollDescriptor {
    alarm: Alarm,
    lamp: EventFd,
    lit: bool,
}

impl PollDescriptor {
    pub fn new() -> Result<Self> {
        let (alarm, lamp) = (Alarm::new()?, EventFd::new()?);
        alarm.poller.add(&lamp, 0)?;
        Ok(Self { alarm, lamp, lit: false })
    }

    pub fn light(&mut self) {
        if !std::mem::replace(&mut self.lit, true) {
            self.lamp.set();
        }
    }

    /// Call after a fetch found nothing, with what arming the end gave.
    pub fn follow(&mut self, wakeup: Option<Wakeup<'_>>) -> Result<()> {
        if std::mem::take(&mut self.lit) {
            self.lamp.take();
        }
        let set = wakeup.map(|wakeup| self.alarm.set(wakeup)).transpose();
        // An edge-triggered loop would wait in vain for what is readable already.
        if !matches!(set, Ok(Some(()))) || is_readable(&self.alarm).unwrap_or(true) {
            self.light();
        }
        set.map(drop)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }
}
