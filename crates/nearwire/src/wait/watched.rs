//! Waiting for an end from outside it: in a wait set, or in another event loop.
//!
//! Every such wait repeats three steps: try a fetch without waiting; *arm* the end, which asks its
//! peers for a wake-up and gives a [`Wakeup`]; and sleep on that.

use std::os::fd::BorrowedFd;

use super::deadline::Deadline;
use super::descriptor::PollDescriptor;
use super::wakeup::Wakeup;
use crate::error::{ErrorKind, Result};

/// What a wait set or an event loop needs from an end that things come out of.
pub trait Pollable {
    /// What to sleep on after a fetch found nothing. `None` if another is worth trying at once.
    fn arm(&mut self) -> Option<Wakeup<'_>>;

    /// Whether shared memory shows that a fetch is worth trying. It makes no system call.
    fn may_be_ready(&mut self) -> bool {
        false
    }

    /// Whether a peer needs the CPU that this thread is on. `None` if spinning is of no use, because
    /// [`may_be_ready`](Self::may_be_ready) can never see anything.
    fn shares_cpu(&self) -> Option<bool> {
        None
    }
}

/// An end that things come out of.
pub trait Fetch: Pollable {
    type Item;

    /// Fails with `TimedOut` if nothing comes in time.
    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Self::Item>;

    /// Whether an item may be fetched before the program has asked for one. Not if that takes it from
    /// a queue that outlives the end, since it would be lost if the end were then dropped.
    fn may_fetch_unasked(&self) -> bool {
        true
    }
}

/// An end, with what it needs to be waited for from outside.
pub struct Watched<E: Fetch> {
    pub end: E,
    /// What was fetched ahead, to be sure that the end is ready. The next take gives it.
    pub ahead: Option<Result<E::Item>>,
    descriptor: Option<Box<PollDescriptor>>,
}

impl<E: Fetch> Watched<E> {
    pub fn new(end: E) -> Self {
        Self { end, ahead: None, descriptor: None }
    }

    /// Whether a fetch may go straight to the end: nothing was fetched ahead, and there is no
    /// descriptor to keep up to date.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.ahead.is_none() && self.descriptor.is_none()
    }

    /// Gives the end, for a call that may use up its wake-up or leave something to fetch. The
    /// descriptor then stays readable until a take finds nothing.
    #[inline]
    pub fn disarm(&mut self) -> &mut E {
        if let Some(descriptor) = &mut self.descriptor {
            descriptor.keep_readable();
        }
        &mut self.end
    }

    #[inline]
    pub fn take(&mut self, deadline: &mut Deadline) -> Result<E::Item> {
        if self.is_plain() {
            return self.end.fetch(deadline);
        }
        let taken = self.ahead.take().unwrap_or_else(|| self.end.fetch(deadline));
        match &mut self.descriptor {
            Some(descriptor) if is_empty(&taken) => descriptor.arm(self.end.arm())?,
            Some(descriptor) => descriptor.keep_readable(),
            None => {}
        }
        taken
    }

    /// Makes the next take give what the last one gave.
    pub fn put_back(&mut self, taken: Result<E::Item>) {
        self.ahead = Some(taken);
    }

    /// Whether the next [`take`](Self::take) returns at once. Unless it `asks_kernel`, it sees only
    /// what shared memory shows.
    pub fn is_ready(&mut self, asks_kernel: bool) -> bool {
        if self.ahead.is_none() && (self.disarm().may_be_ready() || asks_kernel) {
            let fetched = self.end.fetch(&mut Deadline::Now);
            self.ahead = (!is_empty(&fetched)).then_some(fetched);
        }
        self.ahead.is_some()
    }

    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        if self.descriptor.is_none() {
            let mut descriptor = Box::new(PollDescriptor::new()?);
            // An end that cannot be tried starts out readable, so that the program tries it.
            let is_idle = self.end.may_fetch_unasked() && !self.is_ready(true);
            descriptor.arm(if is_idle { self.end.arm() } else { None })?;
            self.descriptor = Some(descriptor);
        }
        Ok(self.descriptor.as_ref().expect("it was just made").fd())
    }
}

fn is_empty<T>(fetched: &Result<T>) -> bool {
    fetched.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut)
}
