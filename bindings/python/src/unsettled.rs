//! Settles jobs and requests that the program is through with, but has not let go of.
//!
//! A loop's variable keeps the last one while the loop waits, and a traceback keeps the one whose
//! handler raised. `nearwire._holders` finds those; this file decides when it looks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use nearwire::embed::Source;
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

use crate::handle::{AT_ONCE, End, Handle};
use crate::outcome::Outcome;
use crate::{catching, helpers, rebinding, threads};

/// How long a receive waits before it first looks, so that a busy end never does.
pub const FIRST_LOOK: Duration = Duration::from_millis(1);
/// The time between looks doubles up to this.
pub const LONGEST_LOOK: Duration = Duration::from_millis(100);

/// How many jobs and requests of this process await their `ack` or their answer.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// The number of the end that a job or a request came from, until it is settled. Then it is 0.
#[derive(Default)]
pub struct Unsettled(AtomicU64);

impl Unsettled {
    pub fn new(source: u64) -> Self {
        COUNT.fetch_add(1, Relaxed);
        Self(source.into())
    }

    #[inline(always)]
    pub fn source(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// True for the one call that settles it.
    #[inline(always)]
    pub fn settle(&self) -> bool {
        let is_first = self.source() != 0 && self.0.swap(0, Relaxed) != 0;
        if is_first {
            COUNT.fetch_sub(1, Relaxed);
        }
        is_first
    }
}

/// Whether any job or request of this process is unsettled.
#[pyfunction]
pub fn _has_unsettled() -> bool {
    COUNT.load(Relaxed) != 0
}

/// The objects of exactly this type that the garbage collector knows.
///
/// No other thread may run while the list of all objects exists: a tuple that is still being built
/// cannot grow with a second reference. That is why this is not written in Python.
#[pyfunction]
pub fn _objects_of<'py>(kind: &Bound<'py, PyType>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let all = kind.py().import("gc")?.call_method0("get_objects")?.cast_into::<PyList>()?;
    Ok(all.iter().filter(|object| object.get_type_ptr() == kind.as_type_ptr()).collect())
}

/// Takes from an end that gives jobs or requests, and settles earlier ones while it waits.
pub fn take<E: End + Source>(
    py: Python<'_>,
    handle: &Handle<E>,
    mut timeout: Option<Duration>,
) -> PyResult<E::Item> {
    rebinding::learn(py)?;
    let can_time_out = timeout.is_some();
    let mut pause = FIRST_LOOK;
    while _has_unsettled() {
        let start = timeout.map(|_| Instant::now());
        let slice = timeout.map_or(pause, |timeout| timeout.min(pause));
        let failure = match handle.attempt(py, Some(slice), E::take, E::put_back) {
            Ok(Some(taken)) => return Ok(taken),
            Ok(None) => None,
            Err(failure) => Some(failure),
        };
        // Also after Ctrl-C, which must not count against the job that came before this wait.
        catching::next_turn(py)?;
        let look = (handle.number, can_time_out);
        helpers::holders(py)?.call_method1(pyo3::intern!(py, "settle_idle"), look)?;
        failure.map_or(Ok(()), Err)?;
        timeout = timeout.zip(start).map(|(left, start)| left.saturating_sub(start.elapsed()));
        if timeout == AT_ONCE {
            break;
        }
        pause = LONGEST_LOOK.min(2 * pause);
    }
    handle.wait_or_undo(py, timeout, E::take, E::put_back)
}

/// Settles what a `with` block on the end `source` was working on when `error` left it.
pub fn leave_block(source: u64, error: &Bound<'_, PyAny>) -> PyResult<()> {
    if !_has_unsettled() || threads::is_finalizing() {
        return Ok(());
    }
    if Outcome::of_job(error) == Outcome::Failed {
        helpers::holders(error.py())?.call_method1("settle_failure", (source, error))?;
    } else if error.is_instance_of::<PySystemExit>() {
        catching::end_turn_by(error)?;
    }
    Ok(())
}
