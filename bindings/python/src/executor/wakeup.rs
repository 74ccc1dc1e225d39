//! Wakes a pool's thread.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use nearwire_sys::event::EventFd;
use pyo3::prelude::*;

/// An eventfd that is set without releasing the GIL. Otherwise a loop that submits tasks would hand
/// the GIL to the pool's thread for each one.
#[pyclass(frozen, name = "_Wakeup", module = "nearwire._native")]
pub struct Wakeup(EventFd);

#[pymethods]
impl Wakeup {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(EventFd::new().map_err(std::io::Error::from)?))
    }

    /// Readable from `set` to `clear`.
    #[getter]
    fn fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }

    fn set(&self) {
        self.0.set();
    }

    fn clear(&self) {
        self.0.take();
    }
}
