//! Waiting for the first of several ends and descriptors.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::deadline::Deadline;
use super::poller::{is_readable, poll};
use super::spin::WaitPolicy;
use super::wakeup::Wakeup;
use crate::address::options::Wait;
use crate::error::{Error, ErrorKind, Result, unless_timed_out};

/// Spins between looks at the sources that need a system call.
const ASK_EVERY: u32 = 256;
/// With more sources than this, looking at them all takes as long as a wake-up.
const MOST_SPUN: usize = 256;

/// What a [`WaitSet`] can wait for: a [`Receiver`](crate::Receiver) on any scheme, a
/// [`Subscriber`](crate::Subscriber), [`Server`](crate::Server), [`Client`](crate::Client) or
/// [`Listener`](crate::Listener), and anything with a descriptor that turns readable.
pub trait Waitable: Sealed {}

pub trait Sealed {
    /// Whether the source is ready. Unless `thorough`, it may miss what only the kernel knows.
    fn look(&mut self, thorough: bool) -> bool;

    /// `None` unless spinning pays. Otherwise, whether a peer needs this very CPU.
    fn shares_cpu(&self) -> Option<bool>;

    fn arm(&mut self) -> Option<Wakeup<'_>>;
}

impl<T: AsFd> Waitable for T {}

impl<T: AsFd> Sealed for T {
    fn look(&mut self, thorough: bool) -> bool {
        thorough && is_readable(&*self).unwrap_or(true)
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
    /// For each source, whether it must be asked with a system call.
    asked: Vec<bool>,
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
        Self { next: 0, wait_policy: WaitPolicy::new(Wait::Auto), asked: Vec::new() }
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
        self.asked.clear();
        self.asked.extend(sources.iter().map(|source| source.shares_cpu().is_none()));
        if let Some(index) = self.search(sources, true).or_else(|| self.spin(sources, deadline)) {
            return Ok(index);
        }
        loop {
            let left = deadline.left();
            match left {
                Some(Duration::ZERO) => self.asked.fill(true),
                _ => self.sleep(sources, left)?,
            }
            if let Some(index) = self.search(sources, true) {
                return Ok(index);
            }
            if left == Some(Duration::ZERO) {
                return Err(Error::of(ErrorKind::TimedOut));
            }
        }
    }

    fn search(&mut self, sources: Sources<'_, '_>, asks: bool) -> Option<usize> {
        let start = self.next.min(sources.len());
        let mut order = (start..sources.len()).chain(0..start);
        let found = order.find(|&index| sources[index].look(asks && self.asked[index]))?;
        self.next = found + 1;
        Some(found)
    }

    fn spin(&mut self, sources: Sources<'_, '_>, deadline: &mut Deadline) -> Option<usize> {
        if !self.asked.contains(&false) || sources.len() > MOST_SPUN {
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
                self.search(sources, polls.is_multiple_of(ASK_EVERY))
            },
        );
        self.wait_policy = policy;
        found
    }

    /// Sleeps until a source stirs, and notes which to ask.
    fn sleep(&mut self, sources: Sources<'_, '_>, timeout: Option<Duration>) -> Result<()> {
        let arm = |source| Sealed::arm(source).unwrap_or(Wakeup::timed(Duration::ZERO));
        let wakeups: Vec<_> = sources.iter_mut().map(|source| arm(&mut **source)).collect();
        let all = wakeups.iter().flat_map(Wakeup::fds);
        let mut fds: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        poll(&mut fds, wakeups.iter().filter_map(|wakeup| wakeup.limit).chain(timeout).min())?;
        let mut events = fds.iter().map(|fd| !fd.revents().is_empty());
        for (wakeup, asked) in wakeups.iter().zip(&mut self.asked) {
            *asked = wakeup.fds().zip(&mut events).filter(|&(_, event)| event).count() > 0
                || wakeup.limit.is_some();
        }
        Ok(())
    }
}
