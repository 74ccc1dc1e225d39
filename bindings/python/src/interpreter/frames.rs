//! Reads the frames of the Python code that called into the binding.
#![allow(unsafe_code)]

use pyo3::intern;
use pyo3::prelude::*;

/// A bytecode instruction: its code object, and its offset in that code.
pub type Instruction = (Py<PyAny>, i64);

/// The frame of the Python code that this thread is running.
pub fn current(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    // SAFETY: the thread is attached, and the call gives a borrowed frame or null.
    unsafe { Bound::from_borrowed_ptr_or_opt(py, pyo3::ffi::PyEval_GetFrame().cast()) }
}

pub fn code<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    frame.getattr(intern!(frame.py(), "f_code"))
}

/// The offset of the instruction that `frame` is running.
pub fn offset(frame: &Bound<'_, PyAny>) -> PyResult<i64> {
    frame.getattr(intern!(frame.py(), "f_lasti"))?.extract()
}

pub fn caller<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let caller = frame.getattr(intern!(frame.py(), "f_back"))?;
    Ok((!caller.is_none()).then_some(caller))
}
