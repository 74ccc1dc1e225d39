//! Lets an asyncio event loop wait for room to send.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use nearwire::embed;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::OrRaise;

/// A descriptor that turns readable when a call that found no room is worth repeating.
#[pyclass(frozen, name = "_Alarm", module = "nearwire._native")]
pub struct Alarm {
    pub alarm: Mutex<embed::Alarm>,
    fd: RawFd,
}

#[pymethods]
impl Alarm {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let alarm = embed::Alarm::new().or_raise(py)?;
        Ok(Self { fd: alarm.as_fd().as_raw_fd(), alarm: alarm.into() })
    }

    fn fileno(&self) -> RawFd {
        self.fd
    }
}
