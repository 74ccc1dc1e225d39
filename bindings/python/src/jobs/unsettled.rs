//! Settles jobs and requests that the program has finished with, but still has a reference to.
//!
//! A loop's variable keeps the last one while the loop waits, and a traceback keeps the one whose
//! handler raised. `nearwire._settling` finds those; this file decides when it checks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use nearwire::embed::Source;
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

use super::{caught_loops, rebinding};
use crate::handle::end::End;
use crate::handle::shared::Handle;
use crate::handle::timeout::Deadline;
use crate::interpreter::{modules, threads};
use crate::outcome::Outcome;

/// How long a receive waits before its first check, so that a busy end never makes one.
pub const FIRST_CHECK: Duration = Duration::from_millis(1);
/// The time between checks doubles up to this.
pub const LONGEST_CHECK: Duration = Duration::from_millis(100);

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

    /// Marks the item as settled. True only for the first call.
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
    timeout: Option<Duration>,
) -> PyResult<E::Item> {
    rebinding::refresh(py)?;
    if !_has_unsettled() {
        return handle.wait_or_undo(py, timeout, E::take, E::put_back);
    }
    let deadline = Deadline::after(timeout);
    let mut pause = FIRST_CHECK;
    while _has_unsettled() {
        let slice = deadline.left_up_to(pause);
        let waited = handle.attempt(py, Some(slice), E::take, E::put_back);
        if let Ok(Some(taken)) = waited {
            return Ok(taken);
        }
        // This also runs after Ctrl-C, which must not fail the job from before this wait.
        caught_loops::next_iteration(py)?;
        let arguments = (handle.number, timeout.is_some());
        modules::settling(py)?.call_method1(pyo3::intern!(py, "settle_idle"), arguments)?;
        waited?;
        if deadline.has_passed() {
            break;
        }
        pause = LONGEST_CHECK.min(2 * pause);
    }
    handle.wait_or_undo(py, deadline.left(), E::take, E::put_back)
}

/// Settles what a `with` block on the end `source` was working on when `error` left it.
pub fn leave_block(source: u64, error: &Bound<'_, PyAny>) -> PyResult<()> {
    if !_has_unsettled() || threads::is_finalizing() {
        return Ok(());
    }
    if Outcome::of_job(error) == Outcome::Failed {
        modules::settling(error.py())?.call_method1("settle_failure", (source, error))?;
    } else if error.is_instance_of::<PySystemExit>() {
        caught_loops::end_iteration_by_exit(error)?;
    }
    Ok(())
}
