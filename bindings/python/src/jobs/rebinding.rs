//! Recognises the usual way for a job to be dropped: a loop stores the next one in its variable.
//!
//! Finding out why an object is being freed takes microseconds, which is longer than all the rest
//! of a receive. So the instruction of that store is cached, and a drop there needs no search.

use std::ops::RangeInclusive;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;

use crate::interpreter::{frames, modules};

/// The code object, and the offsets from just after the receive up to the store. The lock is never
/// held across a call into Python.
static STORE: Mutex<Option<(Py<PyAny>, RangeInclusive<i64>)>> = Mutex::new(None);
/// Whether a job has been dropped at another instruction since `STORE` was set.
static IS_STALE: AtomicBool = AtomicBool::new(false);

/// The code that this thread is running, and the offset of its present instruction.
fn instruction(py: Python<'_>) -> Option<(Bound<'_, PyAny>, i64)> {
    let frame = frames::current(py)?;
    Some((frames::code(&frame).ok()?, frames::offset(&frame).ok()?))
}

/// Finds where the caller of a receive stores its result, if that may have changed.
#[inline]
pub fn refresh(py: Python<'_>) -> PyResult<()> {
    if !IS_STALE.load(Relaxed) {
        return Ok(());
    }
    IS_STALE.store(false, Relaxed);
    let Some((code, offset)) = instruction(py) else { return Ok(()) };
    let targets = modules::frames(py)?.call_method1(intern!(py, "targets"), (&code, offset))?;
    if let Some(store) = targets.getattr(intern!(py, "last_store"))?.extract()? {
        let replaced = STORE.lock().replace((code.unbind(), offset + 1..=store));
        // It holds a Python object, so it is dropped only now that the lock is released.
        drop(replaced);
    }
    Ok(())
}

/// Whether the job that is being dropped is being replaced by the next one.
pub fn is_under_way(py: Python<'_>) -> bool {
    let is_at_store = |(code, offset): (Bound<'_, PyAny>, i64)| match &*STORE.lock() {
        Some((cached_code, offsets)) => code.is(cached_code) && offsets.contains(&offset),
        None => false,
    };
    let is_rebinding = !PyErr::occurred(py) && instruction(py).is_some_and(is_at_store);
    if !is_rebinding {
        IS_STALE.store(true, Relaxed);
    }
    is_rebinding
}
