//! Settles jobs and requests that the program has finished with, but still has a reference to.
//!
//! A loop's variable keeps the last one while the loop waits, and a traceback keeps the one whose
//! handler raised. `nearwire._settling` finds those; this file says how often it checks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

use super::caught_loops;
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
