//! Recognises the usual way for a job to go: a loop stores the next one in its variable.
//!
//! Finding out why an object is being freed takes microseconds, which is longer than all the rest
//! of a receive. So the instruction of that store is remembered, and a drop there needs no search.

use std::ops::RangeInclusive;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;

use crate::helpers;
use crate::outcome::current_frame;

/// The code, and the offsets from just after the receive up to the store. The lock is never held
/// across a call into Python.
static STORE: Mutex<Option<(Py<PyAny>, RangeInclusive<i64>)>> = Mutex::new(None);
/// Whether a job has gone elsewhere since the store was learnt.
static IS_STALE: AtomicBool = AtomicBool::new(false);

/// The code that this thread is running, and the offset of its present instruction.
fn instruction(py: Python<'_>) -> Option<(Bound<'_, PyAny>, i64)> {
    let frame = current_frame(py)?;
    let offset = frame.getattr(intern!(py, "f_lasti")).ok()?.extract().ok()?;
    Some((frame.getattr(intern!(py, "f_code")).ok()?, offset))
}

/// Learns where the caller of a receive stores its result, if that may have changed.
#[inline]
pub fn learn(py: Python<'_>) -> PyResult<()> {
    if !IS_STALE.load(Relaxed) {
        return Ok(());
    }
    IS_STALE.store(false, Relaxed);
    let Some((code, offset)) = instruction(py) else { return Ok(()) };
    let targets = helpers::variables(py)?.call_method1(intern!(py, "targets"), (&code, offset))?;
    if let Some(store) = targets.getattr(intern!(py, "last_store"))?.extract()? {
        let earlier = STORE.lock().replace((code.unbind(), offset + 1..=store));
        drop(earlier);
    }
    Ok(())
}

/// Whether the job that is being dropped is giving way to the next one.
pub fn is_under_way(py: Python<'_>) -> bool {
    let is_store = !PyErr::occurred(py)
        && instruction(py).is_some_and(|(code, offset)| {
            STORE
                .lock()
                .as_ref()
                .is_some_and(|store| code.is(&store.0) && store.1.contains(&offset))
        });
    if !is_store {
        IS_STALE.store(true, Relaxed);
    }
    is_store
}
