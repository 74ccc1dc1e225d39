//! Raises the exceptions of `nearwire._errors`, each of which is named after an error's kind.

use std::fmt::Display;

use nearwire::{Error, ErrorKind};
use pyo3::prelude::*;

fn make<'py>(py: Python<'py>, kind: ErrorKind, text: String) -> PyResult<Bound<'py, PyAny>> {
    let errors = py.import("nearwire._errors")?;
    errors.getattr(format!("{kind:?}")).or_else(|_| errors.getattr("Error"))?.call1((text,))
}

pub fn raise(py: Python<'_>, error: Error) -> PyErr {
    let made = make(py, error.kind(), error.to_string()).and_then(|exception| {
        exception.setattr("errno", nearwire::embed::errno(&error))?;
        error.reason().map(|reason| exception.setattr("reason", reason)).transpose()?;
        Ok(exception)
    });
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// For what the library has no error of its own.
pub fn complain(py: Python<'_>, kind: ErrorKind, text: impl Display) -> PyErr {
    make(py, kind, text.to_string()).map_or_else(|failure| failure, PyErr::from_value)
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for nearwire::Result<T> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| raise(py, error))
    }
}

/// Whether a call only ran out of time.
pub fn is_wait(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Full | ErrorKind::TimedOut)
}
