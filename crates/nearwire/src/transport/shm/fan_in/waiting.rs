//! How a fan-in waits while all its senders are quiet: it spins, sleeps, and wakes early for a message
//! that is due.

use std::os::fd::AsFd;
use std::time::Duration;

use nearwire_sys::clock::Tick;
use rustix::event::PollFlags;

use super::ring_receiver::RingReader;
use super::senders::FanIn;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::MESSAGES;
use crate::wait::deadline::Deadline;
use crate::wait::early_wake::Alarm;
use crate::wait::poller::poll_one;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

impl<T: RingReader> FanIn<T> {
    /// Waits for a ring that has something to do, or soon will, and gives its key. `None` if no sender
    /// is left, or if the reader [orders writers](RingReader::ORDERS_WRITERS) and they have changed.
    #[inline]
    pub fn ready(&mut self, deadline: &mut Deadline) -> Result<Option<usize>> {
        if self.is_poll_due() {
            self.poll_now()?;
        }
        if let Some(key) = self.rings.scan() {
            return Ok(Some(key));
        }
        self.wait(deadline)
    }

    #[inline(never)]
    fn wait(&mut self, deadline: &mut Deadline) -> Result<Option<usize>> {
        if let Some(key) = self.spin_until_due(deadline) {
            return Ok(Some(key));
        }
        self.rings.unpark_if_few();
        loop {
            if self.rings.is_empty() {
                if self.confirm_no_senders()? {
                    return Ok(None);
                }
            } else if let Some(key) = self.spin(deadline)? {
                return Ok(Some(key));
            }
            if self.must_report_change() {
                return Ok(None);
            }
            let left = deadline.left();
            let sleeps = self.wait_policy.sleeps();
            // With `?wait=spin`, a `try_recv` makes a system call only once a tick.
            let is_spinning_try = !sleeps && matches!(deadline, Deadline::Now);
            if sleeps && left != Some(Duration::ZERO) {
                if let Some(key) = self.sleep(left)? {
                    return Ok(Some(key));
                }
            } else if !is_spinning_try || self.polled != Tick::now() {
                self.poll(Some(Duration::ZERO), false)?;
                self.rings.verify_empty();
            }
            if let Some(key) = self.rings.scan() {
                return Ok(Some(key));
            }
            if let Some(error) = self.admit_error.take() {
                return Err(error);
            }
            if self.must_report_change() {
                return Ok(None);
            }
            if left == Some(Duration::ZERO) {
                return Err(Error::of(ErrorKind::TimedOut));
            }
        }
    }

    #[inline(always)]
    fn spin(&mut self, deadline: &mut Deadline) -> Result<Option<usize>> {
        // The spin borrows all of `self`, so it works on a copy of the policy.
        let mut policy = self.wait_policy;
        let found = policy.spin(
            self,
            self.last_len,
            deadline,
            |fan_in| fan_in.rings.shares_cpu(),
            #[inline(always)]
            |fan_in| match fan_in.rings.scan() {
                None if fan_in.are_parked_due() => {
                    fan_in.poll(Some(Duration::ZERO), false).err().map(Err)
                }
                key => key.map(Ok),
            },
        );
        self.wait_policy = policy;
        found.transpose()
    }

    /// Sleeps for up to `timeout`. If it wakes early for a message that is due, it may give a ring.
    fn sleep(&mut self, timeout: Option<Duration>) -> Result<Option<usize>> {
        self.rings.park(|_| true);
        let timeout = if self.rings.active.is_empty() { timeout } else { Some(Duration::ZERO) };
        let timeout = self.rings.cap(timeout);
        if let Some(alarm) = self.early_wake.plan(self.rings.next_due(), timeout) {
            return self.sleep_until_due(alarm);
        }
        let slept = self.poll(timeout, false);
        self.rings.unpark_if_few();
        slept.map(|()| None)
    }

    /// If the alarm ends the sleep, this gives a ring that is still empty, and the next wait spins.
    /// A processor's caches have gone cold after some milliseconds of sleep, and the caller's vain
    /// attempt to take from that ring loads the code that the message will run through.
    fn sleep_until_due(&mut self, alarm: Alarm) -> Result<Option<usize>> {
        // epoll's own timeout counts only whole milliseconds.
        let slept = poll_one(&self.poller, PollFlags::IN, Some(alarm.sleep));
        let polled = slept.and_then(|_| self.poll(Some(Duration::ZERO), false));
        self.unpark();
        polled?;
        if !alarm.has_rung() || self.must_report_change() {
            return Ok(None);
        }
        self.alarm = Some((alarm, self.counters.get(MESSAGES)));
        Ok(self.rings.scan().or(self.rings.active.first().copied()))
    }

    #[inline(always)]
    fn spin_until_due(&mut self, deadline: &mut Deadline) -> Option<usize> {
        let (alarm, messages) = self.alarm.take()?;
        if messages != self.counters.get(MESSAGES) {
            self.early_wake.came_too_early(alarm);
            return None;
        }
        self.early_wake.spin(alarm, deadline, || self.rings.scan())
    }

    /// Unparks the rings that are to be polled. If a message is due, it also loads the memory that
    /// taking it will use into the caches.
    #[inline]
    fn unpark(&mut self) {
        let expects_message = self.rings.has_steady();
        self.rings.unpark_if_few();
        if expects_message && !self.rings.is_any_ready() {
            self.slots.warm_up();
            self.counters.add(MESSAGES, 0);
            self.rings.warm_up(&self.options, &mut self.slots);
        }
    }
}

impl<T: RingReader> Pollable for FanIn<T> {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.rings.park(|_| true);
        let is_quiet = self.rings.active.is_empty() && !self.has_no_senders();
        let mut wakeup = Wakeup::on([self.poller.as_fd()]).within(self.rings.cap(None));
        wakeup.due = self.rings.next_due();
        is_quiet.then_some(wakeup)
    }

    fn may_be_ready(&mut self) -> bool {
        self.unpark();
        self.rings.is_any_ready()
            || self.polled != Tick::now()
            || self.are_parked_due()
            || self.has_no_senders()
    }

    fn shares_cpu(&self) -> Option<bool> {
        Some(self.rings.shares_cpu())
    }
}
