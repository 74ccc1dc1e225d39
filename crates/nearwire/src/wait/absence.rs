//! When a missing peer has been missing for too long, which `?connect_timeout` decides.

use std::time::{Duration, Instant};

use super::deadline::Deadline;
use crate::address::options::Options;
use crate::error::{Error, Result};

/// The clock of one absence of a peer.
#[derive(Clone, Copy, Debug)]
pub struct Absence {
    began: Instant,
    /// How much longer than `began` it may last.
    allowed: Duration,
}

impl Absence {
    /// The peer is missing from now on.
    pub fn begin(options: &Options) -> Self {
        Self::after(Duration::ZERO, options)
    }

    /// The peer has been missing for `waited` already.
    pub fn after(waited: Duration, options: &Options) -> Self {
        Self { began: Instant::now(), allowed: options.connect_timeout.saturating_sub(waited) }
    }

    pub fn is_too_long(&self) -> bool {
        self.began.elapsed() >= self.allowed
    }

    /// How long a call with this deadline waits for the peer.
    pub fn time_left(&self, deadline: &mut Deadline) -> Duration {
        deadline.within(self.allowed.saturating_sub(self.began.elapsed()))
    }

    /// Fails a call that has waited for `peer` in vain. If only the call's own deadline has passed,
    /// that is `TimedOut` or `Full`, and the call is worth repeating. Otherwise it is `not_found`.
    pub fn fail<T>(&self, deadline: Deadline, peer: &str, not_found: Error) -> Result<T> {
        // A call without a deadline can be here early, if it was interrupted.
        if self.is_too_long() || matches!(deadline, Deadline::Never) {
            return Err(not_found);
        }
        Err(Error::new(deadline.no_room().kind(), format!("no {peer} came in time")))
    }
}
