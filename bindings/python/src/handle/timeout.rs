//! Python's timeouts, which are seconds or `None`.

use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The timeout of a call that must not wait.
pub const AT_ONCE: Option<Duration> = Some(Duration::ZERO);

/// Converts a timeout. One that is negative has passed, and one that is infinite never does.
pub fn seconds(timeout: Option<f64>) -> PyResult<Option<Duration>> {
    match timeout {
        Some(timeout) if timeout.is_nan() => Err(PyValueError::new_err("the timeout is NaN")),
        _ => Ok(timeout.and_then(|timeout| Duration::try_from_secs_f64(timeout.max(0.0)).ok())),
    }
}

/// One timeout for a call that waits several times. Without a timeout it never reads the clock.
#[derive(Clone, Copy)]
pub struct Deadline(Option<(Instant, Duration)>);

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.map(|timeout| (Instant::now(), timeout)))
    }

    /// The time that is left, or `None` for no limit.
    pub fn left(self) -> Option<Duration> {
        self.0.map(|(start, timeout)| timeout.saturating_sub(start.elapsed()))
    }

    /// The time that is left, but no more than `most`.
    pub fn left_up_to(self, most: Duration) -> Duration {
        self.left().map_or(most, |left| left.min(most))
    }

    pub fn has_passed(self) -> bool {
        self.left() == AT_ONCE
    }
}
