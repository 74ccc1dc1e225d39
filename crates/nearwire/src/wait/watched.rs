//! Waiting for an end from outside it: in a wait set, or in another event loop.
//!
//! Every such wait has the same three steps. Try without waiting; arm the end, which gives a
//! [`Wakeup`]; sleep on that; and begin again.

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

    /// Whether an item may be fetched before the program has asked for one.
    fn may_fetch_unasked(&self) -> bool {
        true
    }
}

/// An end, with what it needs to be waited for from outside.
pub struct Watched<E: Fetch> {
    pub end: E,
    /// What a wait set fetched to be sure that the end is ready.
    pub ahead: Option<Box<Result<E::Item>>>,
    descriptor: Option<Box<PollDescriptor>>,
}

impl<E: Fetch> Watched<E> {
    pub fn new(end: E) -> Self {
        Self { end, ahead: None, descriptor: None }
    }

    /// Whether the end may be used directly.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.ahead.is_none() && self.descriptor.is_none()
    }

    /// The end, for a call that may leave something to fetch.
    #[inline]
    pub fn stir(&mut self) -> &mut E {
        self.descriptor.iter_mut().for_each(|descriptor| descriptor.light());
        &mut self.end
    }

    #[inline]
    pub fn take(&mut self, deadline: &mut Deadline) -> Result<E::Item> {
        if self.is_plain() {
            return self.end.fetch(deadline);
        }
        let taken = self.ahead.take().map_or_else(|| self.end.fetch(deadline), |ahead| *ahead);
        if let Some(descriptor) = &mut self.descriptor {
            if is_empty(&taken) { descriptor.follow(self.end.arm())? } else { descriptor.light() }
        }
        taken
    }

    /// Whether the next [`take`](Self::take) returns at once. Unless `thorough`, it may miss what
    /// only the kernel knows.
    pub fn look(&mut self, thorough: bool) -> bool {
        if self.ahead.is_none() && (self.stir().may_be_ready() || thorough) {
            let fetched = self.end.fetch(&mut Deadline::Now);
            self.ahead = (!is_empty(&fetched)).then(|| Box::new(fetched));
        }
        self.ahead.is_some()
    }

    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        if self.descriptor.is_none() {
            let mut descriptor = Box::new(PollDescriptor::new()?);
            // What it fetched from a kernel queue would be lost if the end were then dropped.
            let quiet = self.end.may_fetch_unasked() && !self.look(true);
            descriptor.follow(quiet.then(|| self.end.arm()).flatten())?;
            self.descriptor = Some(descriptor);
        }
        Ok(self.descriptor.as_ref().expect("it was just made").fd())
    }
}

fn is_empty<T>(fetched: &Result<T>) -> bool {
    fetched.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut)
}
