//! When a call gives up.

use std::time::{Duration, Instant};

use super::interrupt;
use crate::error::{Error, ErrorKind};

/// A point on the monotonic clock. The clock is first read when a call has to wait.
#[derive(Clone, Copy, Debug)]
pub enum Deadline {
    /// The call may not wait.
    Now,
    /// A timeout whose clock has not started. Asking how long is left turns it into `At`.
    In(Duration),
    At(Instant),
    Never,
}

impl From<Option<Duration>> for Deadline {
    #[inline(always)]
    fn from(timeout: Option<Duration>) -> Self {
        match timeout {
            None => Self::Never,
            Some(Duration::ZERO) => Self::Now,
            Some(timeout) => Self::In(timeout),
        }
    }
}

impl Deadline {
    /// The time left, or `None` for no limit. A call that was [stopped](interrupt) has none left.
    pub fn left(&mut self) -> Option<Duration> {
        match *self {
            Self::Now => Some(Duration::ZERO),
            _ if interrupt::has_stopped() => Some(Duration::ZERO),
            Self::In(timeout) => {
                *self = Instant::now().checked_add(timeout).map_or(Self::Never, Self::At);
                matches!(self, Self::At(_)).then_some(timeout)
            }
            Self::At(end) => Some(end.saturating_duration_since(Instant::now())),
            Self::Never => None,
        }
    }

    /// Starts the clock now. Otherwise each copy of this deadline would start one of its own.
    #[inline]
    pub fn started(mut self) -> Self {
        if let Self::In(_) = self {
            self.left();
        }
        self
    }

    /// Whether a call may block in the kernel without a timeout: it has no deadline, and cannot be
    /// interrupted.
    #[inline]
    pub fn is_endless(&self) -> bool {
        matches!(self, Self::Never) && !interrupt::is_possible()
    }

    pub fn passed(&mut self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// The time left, but no more than `most`.
    pub fn within(&mut self, most: Duration) -> Duration {
        self.left().map_or(most, |left| left.min(most))
    }

    /// The error of a send that found no room in time.
    pub fn no_room(self) -> Error {
        Error::of(if matches!(self, Self::Now) { ErrorKind::Full } else { ErrorKind::TimedOut })
    }
}
