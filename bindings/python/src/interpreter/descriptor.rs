//! Reads a file descriptor from a Python argument.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use pyo3::prelude::*;

use super::threads;

/// The descriptor that an `int` stands for, or that an object's `fileno()` gives.
///
/// Python code can close it at any time, so it must only be polled or duplicated.
pub fn borrow<'a>(object: &'a Bound<'_, PyAny>) -> PyResult<BorrowedFd<'a>> {
    threads::allow_exit();
    // SAFETY: the object is alive, and the thread is attached.
    match unsafe { pyo3::ffi::PyObject_AsFileDescriptor(object.as_ptr()) } {
        ..0 => Err(PyErr::fetch(object.py())),
        // SAFETY: the number is not -1. If it is not open, polling and duplicating report that, and
        // neither reads or changes a file.
        number => Ok(unsafe { BorrowedFd::borrow_raw(number) }),
    }
}
