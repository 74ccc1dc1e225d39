//! Makes the exceptions of `nearwire._errors`, each of which is named after an [`ErrorKind`].

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nearwire::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::interpreter::modules;

static RAISED: AtomicU64 = AtomicU64::new(0);

/// How many errors this package has raised. While that stays the same, an `except nearwire.Error`
/// cannot have caught anything.
pub fn count() -> u64 {
    RAISED.load(Relaxed)
}

/// Counts an error that the Python half is about to raise.
#[pyfunction]
pub fn _count_error() {
    RAISED.fetch_add(1, Relaxed);
}

fn instantiate(py: Python<'_>, kind: ErrorKind, text: String) -> PyResult<Bound<'_, PyAny>> {
    _count_error();
    let errors = modules::errors(py)?;
    let class = errors.getattr(format!("{kind:?}")).or_else(|_| errors.getattr("Error"))?;
    class.call1((text,))
}

/// The exception for one of the library's errors.
pub fn from_library(py: Python<'_>, error: Error) -> PyErr {
    let made = instantiate(py, error.kind(), error.to_string()).and_then(|exception| {
        exception.setattr("errno", nearwire::embed::errno(&error))?;
        if let Some(reason) = error.reason() {
            exception.setattr("reason", reason)?;
        }
        if let Some(missed) = error.missed() {
            exception.setattr("missed", missed)?;
        }
        Ok(exception)
    });
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// The exception for a failure that the binding itself has found.
pub fn new(py: Python<'_>, kind: ErrorKind, text: impl Display) -> PyErr {
    instantiate(py, kind, text.to_string()).map_or_else(|failure| failure, PyErr::from_value)
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for nearwire::Result<T> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| from_library(py, error))
    }
}

fn is_instance(py: Python<'_>, error: &PyErr, class: &str) -> bool {
    let class = modules::errors(py).and_then(|errors| errors.getattr(class));
    class.is_ok_and(|class| error.is_instance(py, &class))
}

/// Whether `error` is the `Closed` that ends an iteration.
pub fn is_closed(py: Python<'_>, error: &PyErr) -> bool {
    is_instance(py, error, "Closed")
}

/// If `error` is a `TimedOut`, records in it how much the call had sent by then.
pub fn with_sent(py: Python<'_>, error: PyErr, sent: usize) -> PyErr {
    if !is_instance(py, &error, "TimedOut") {
        return error;
    }
    error.value(py).setattr("sent", sent).err().unwrap_or(error)
}
