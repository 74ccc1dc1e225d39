//! Waiting for an end from outside it: in a wait set, or in another event loop.
//!
//! Every such wait has the same three steps. Try without waiting; arm the end, which gives a
//! [`Nap`]; sleep on that; and begin again.

mod beacon;
mod set;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::PollFlags;

pub(crate) use self::beacon::Alarm;
pub(crate) use self::set::Sealed;
pub use self::set::{WaitSet, Waitable};

use self::beacon::Beacon;
use crate::deadline::Deadline;
use crate::stall::RECHECK;
use crate::sys::poller::poll_one;
use crate::{ErrorKind, Result};

/// What to sleep on, and for how long at most, before trying again.
#[derive(Clone, Copy, Default)]
pub struct Nap<'a> {
    fds: [Option<BorrowedFd<'a>>; 2],
    writes: bool,
    limit: Option<Duration>,
}

impl<'a> Nap<'a> {
    /// How soon to look again at something that gives no notice.
    pub const RETRY: Duration = Duration::from_millis(5);

    /// Until one of up to two descriptors is readable.
    pub fn on(fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> Self {
        let mut fds = fds.into_iter();
        Self { fds: [fds.next(), fds.next()], ..Self::default() }
    }

    pub fn timed(limit: Duration) -> Self {
        Self::default().within(Some(limit))
    }

    /// Until a kernel object that refused a write may take one.
    pub fn for_room(fd: Option<BorrowedFd<'a>>) -> Self {
        // One that is writable and yet refuses will give no notice.
        let full =
            |fd: &_| poll_one(fd, PollFlags::OUT, Some(Duration::ZERO)).is_ok_and(|e| e.is_empty());
        match fd.filter(full) {
            Some(fd) => Self { writes: true, ..Self::on([fd]) }.within(Some(RECHECK)),
            None => Self::timed(Duration::from_millis(1)),
        }
    }

    pub fn within(self, limit: Option<Duration>) -> Self {
        Self { limit: self.limit.into_iter().chain(limit).min(), ..self }
    }

    fn fds(&self) -> impl Iterator<Item = BorrowedFd<'a>> + use<'a> {
        self.fds.into_iter().flatten()
    }
}

/// An end that things come out of.
pub(crate) trait Fetch {
    type Item;

    /// Fails with `TimedOut` if nothing comes in time.
    fn fetch(&mut self, deadline: &mut Deadline) -> Result<Self::Item>;

    /// Call after a fetch found nothing. `None` if another is worth trying at once.
    fn arm(&mut self) -> Option<Nap<'_>>;

    /// Whether a fetch is worth trying. It makes no system call.
    fn glance(&mut self) -> bool {
        false
    }

    fn may_fetch_unasked(&self) -> bool {
        true
    }

    /// `None` unless a glance can see anything. Otherwise, whether a peer needs this very CPU.
    fn crowding(&self) -> Option<bool> {
        None
    }
}

/// An end, with what it needs to be waited for from outside.
pub(crate) struct Watched<E: Fetch> {
    pub end: E,
    /// What a wait set fetched to be sure that the end is ready.
    pub ahead: Option<Box<Result<E::Item>>>,
    beacon: Option<Box<Beacon>>,
}

impl<E: Fetch> Watched<E> {
    pub fn new(end: E) -> Self {
        Self { end, ahead: None, beacon: None }
    }

    /// Whether the end may be used directly.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.ahead.is_none() && self.beacon.is_none()
    }

    /// The end, for a call that may leave something to fetch.
    #[inline]
    pub fn stir(&mut self) -> &mut E {
        self.beacon.iter_mut().for_each(|beacon| beacon.light());
        &mut self.end
    }

    #[inline]
    pub fn take(&mut self, deadline: &mut Deadline) -> Result<E::Item> {
        if self.is_plain() {
            return self.end.fetch(deadline);
        }
        let taken = self.ahead.take().map_or_else(|| self.end.fetch(deadline), |ahead| *ahead);
        if let Some(beacon) = &mut self.beacon {
            if is_empty(&taken) { beacon.follow(self.end.arm())? } else { beacon.light() }
        }
        taken
    }

    /// Whether the next [`take`](Self::take) returns at once. Unless `thorough`, it may miss what
    /// only the kernel knows.
    pub fn look(&mut self, thorough: bool) -> bool {
        if self.ahead.is_none() && (self.stir().glance() || thorough) {
            let fetched = self.end.fetch(&mut Deadline::Now);
            self.ahead = (!is_empty(&fetched)).then(|| Box::new(fetched));
        }
        self.ahead.is_some()
    }

    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        if self.beacon.is_none() {
            let mut beacon = Box::new(Beacon::new()?);
            // What it fetched from a kernel queue would be lost if the end were then dropped.
            let quiet = self.end.may_fetch_unasked() && !self.look(true);
            beacon.follow(quiet.then(|| self.end.arm()).flatten())?;
            self.beacon = Some(beacon);
        }
        Ok(self.beacon.as_ref().expect("it was just made").fd())
    }
}

fn is_empty<T>(fetched: &Result<T>) -> bool {
    fetched.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut)
}

/// Makes a handle [`Waitable`]. It has a field `watched`, and `$owner` tells whether it is used in
/// its own process. Elsewhere it counts as ready, so that its next call gives `Forked`. The field
/// `$released` holds what a receive lets go of first.
macro_rules! waitable {
    ($handle:ty, $owner:ident $(, $released:ident)?) => {
        impl $crate::waiting::Waitable for $handle {}

        impl $handle {
            #[inline]
            pub(crate) fn is_here(&self) -> bool {
                self.$owner.is_here()
            }
        }

        impl $crate::waiting::Sealed for $handle {
            fn look(&mut self, thorough: bool) -> bool {
                $(self.$released = None;)?
                !self.$owner.is_here() || self.watched.look(thorough)
            }

            fn crowding(&self) -> Option<bool> {
                let spins =
                    self.$owner.is_here() && self.address.options.wait != $crate::Wait::Sleep;
                spins.then(|| $crate::waiting::Fetch::crowding(&self.watched.end)).flatten()
            }

            fn arm(&mut self) -> Option<$crate::waiting::Nap<'_>> {
                $crate::waiting::Fetch::arm(&mut self.watched.end)
            }
        }
    };
}
pub(crate) use waitable;
