//! Waiting for the first of several ends and descriptors.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use smallvec::SmallVec;

use super::deadline::Deadline;
use super::early_wake::{Alarm, EarlyWake};
use super::poller::{is_readable, poll};
use super::spin::WaitPolicy;
use super::wakeup::Wakeup;
use crate::address::options::Wait;
use crate::error::{Error, ErrorKind, Result, unless_timed_out};

/// During a spin, only one poll in this many includes the sources that need a system call.
const ASK_KERNEL_EVERY: u32 = 256;
/// A larger set does not spin, since polling it once takes as long as a wake-up.
const MOST_SOURCES_TO_SPIN: usize = 256;
/// A wait on up to this many sources allocates nothing.
const ON_STACK: usize = 16;

/// What a [`WaitSet`] can wait for: a [`Receiver`](crate::Receiver) on any scheme, a
/// [`Subscriber`](crate::Subscriber), [`Server`](crate::Server), [`Client`](crate::Client) or
/// [`Listener`](crate::Listener), and anything with a descriptor that turns readable.
pub trait Waitable: WaitSource {}

/// The methods behind [`Waitable`]. Programs cannot name this trait, and so cannot implement either.
pub trait WaitSource {
    /// Whether the source is ready. Unless it `asks_kernel`, it sees only what shared memory shows.
    fn is_ready(&mut self, asks_kernel: bool) -> bool;

    /// Whether a peer needs the CPU that this thread is on. `None` if a spin could not see this source
    /// turn ready.
    fn shares_cpu(&self) -> Option<bool>;

    /// What to sleep on after it was found not ready. `None` if it is worth checking again at once.
    fn arm(&mut self) -> Option<Wakeup<'_>>;
}

impl<T: AsFd> Waitable for T {}

impl<T: AsFd> WaitSource for T {
    fn is_ready(&mut self, asks_kernel: bool) -> bool {
        asks_kernel && is_readable(&*self).unwrap_or(true)
    }

    fn shares_cpu(&self) -> Option<bool> {
        None
    }

    fn arm(&mut self) -> Option<Wakeup<'_>> {
        Some(Wakeup::on([T::as_fd(self)]))
    }
}

/// Waits for the first of several sources to be ready, and serves busy ones in turn.
///
/// An end is ready when its next receive or accept returns at once, with a message or an error.
/// The sources are lent to each call, so they can differ from one call to the next.
///
/// ```
/// let (mut tx, mut jobs) = nearwire::channel("shm")?;
/// let (_tx, mut orders) = nearwire::channel("unix")?;
/// tx.send(b"resize")?;
///
/// let mut set = nearwire::WaitSet::new();
/// match set.wait(&mut [&mut orders, &mut jobs])? {
///     0 => unreachable!("no order was sent"),
///     _ => assert_eq!(&*jobs.recv()?, b"resize"),
/// }
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Debug)]
pub struct WaitSet {
    /// Where the next search starts.
    next: usize,
    wait_policy: WaitPolicy,
    early_wake: EarlyWake,
    /// For each source, whether the next search needs a system call to tell if it is ready.
    needs_kernel: SmallVec<[bool; ON_STACK]>,
}

impl Default for WaitSet {
    fn default() -> Self {
        Self::new()
    }
}

type Sources<'a, 'b> = &'a mut [&'b mut dyn Waitable];

impl WaitSet {
    /// A set that has not waited yet.
    pub fn new() -> Self {
        Self {
            next: 0,
            wait_policy: WaitPolicy::new(Wait::Auto),
            early_wake: EarlyWake::new(Wait::Auto),
            needs_kernel: SmallVec::new(),
        }
    }

    /// Waits for a source to be ready, and gives its index.
    pub fn wait(&mut self, sources: &mut [&mut dyn Waitable]) -> Result<usize> {
        if sources.is_empty() {
            return Err(Error::new(ErrorKind::InvalidData, "there is nothing to wait for"));
        }
        self.wait_by(sources, &mut Deadline::Never)
    }

    /// The index of a source that is ready, if one is.
    pub fn try_wait(&mut self, sources: &mut [&mut dyn Waitable]) -> Result<Option<usize>> {
        unless_timed_out(self.wait_by(sources, &mut Deadline::Now))
    }

    /// Like [`wait`](Self::wait), but fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn wait_timeout(
        &mut self,
        sources: &mut [&mut dyn Waitable],
        timeout: Duration,
    ) -> Result<usize> {
        self.wait_by(sources, &mut Deadline::In(timeout))
    }

    fn wait_by(&mut self, sources: Sources<'_, '_>, deadline: &mut Deadline) -> Result<usize> {
        self.needs_kernel.clear();
        self.needs_kernel.extend(sources.iter().map(|source| source.shares_cpu().is_none()));
        if let Some(index) = self.search(sources, true).or_else(|| self.spin(sources, deadline)) {
            return Ok(index);
        }
        loop {
            let left = deadline.left();
            let alarm = if left == Some(Duration::ZERO) {
                // Before giving up, ask the kernel about every source.
                self.needs_kernel.fill(true);
                None
            } else {
                self.sleep(sources, left)?
            };
            let mut found = self.search(sources, true);
            match alarm.filter(Alarm::has_rung) {
                Some(alarm) if found.is_some() => self.early_wake.came_too_early(alarm),
                Some(alarm) => found = self.spin_until_due(sources, alarm, deadline),
                None => {}
            }
            if let Some(index) = found {
                return Ok(index);
            }
            if left == Some(Duration::ZERO) {
                return Err(Error::of(ErrorKind::TimedOut));
            }
        }
    }

    /// Finds a ready source. It starts after the last one found, so that a busy one starves no other.
    fn search(&mut self, sources: Sources<'_, '_>, may_ask_kernel: bool) -> Option<usize> {
        let start = self.next.min(sources.len());
        let mut order = (start..sources.len()).chain(0..start);
        let found = order
            .find(|&index| sources[index].is_ready(may_ask_kernel && self.needs_kernel[index]))?;
        self.next = found + 1;
        Some(found)
    }

    fn spin(&mut self, sources: Sources<'_, '_>, deadline: &mut Deadline) -> Option<usize> {
        let has_shared_memory = self.needs_kernel.contains(&false);
        if !has_shared_memory || sources.len() > MOST_SOURCES_TO_SPIN {
            return None;
        }
        // The spin borrows all of `self`, so it works on a copy of the policy.
        let mut policy = self.wait_policy;
        let mut polls = 0u32;
        let found = policy.spin(
            sources,
            0,
            deadline,
            |sources| sources.iter().any(|source| source.shares_cpu() == Some(true)),
            |sources| {
                polls += 1;
                self.search(sources, polls.is_multiple_of(ASK_KERNEL_EVERY))
            },
        );
        self.wait_policy = policy;
        found
    }

    fn spin_until_due(
        &mut self,
        sources: Sources<'_, '_>,
        alarm: Alarm,
        deadline: &mut Deadline,
    ) -> Option<usize> {
        let mut early_wake = self.early_wake;
        let found = early_wake.spin(alarm, deadline, || self.search(sources, false));
        self.early_wake = early_wake;
        found
    }

    /// Arms every source, sleeps until one's wakeup is due, and notes which those may be. If it has
    /// shortened the sleep for a message that is due, it gives that alarm.
    fn sleep(
        &mut self,
        sources: Sources<'_, '_>,
        timeout: Option<Duration>,
    ) -> Result<Option<Alarm>> {
        let may_spin = sources.len() <= MOST_SOURCES_TO_SPIN;
        let arm = |source| WaitSource::arm(source).unwrap_or(Wakeup::timed(Duration::ZERO));
        let wakeups: SmallVec<[_; ON_STACK]> =
            sources.iter_mut().map(|source| arm(&mut **source)).collect();
        let all = wakeups.iter().flat_map(Wakeup::fds);
        let mut fds: SmallVec<[_; 2 * ON_STACK]> =
            all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let shortest = wakeups.iter().filter_map(|wakeup| wakeup.limit).chain(timeout).min();
        let due = wakeups.iter().filter_map(|wakeup| wakeup.due).min().filter(|_| may_spin);
        let alarm = self.early_wake.plan(due, shortest);
        poll(&mut fds, alarm.map(|alarm| alarm.sleep).or(shortest))?;
        let mut polled = &fds[..];
        for (wakeup, needs_kernel) in wakeups.iter().zip(&mut self.needs_kernel) {
            let (own, rest) = polled.split_at(wakeup.fds().count());
            polled = rest;
            *needs_kernel = wakeup.limit.is_some() || own.iter().any(|fd| !fd.revents().is_empty());
        }
        Ok(alarm)
    }
}
