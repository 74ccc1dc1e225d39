//! Raises the exceptions of `nearwire._errors`, each of which is named after an error's kind.

use std::fmt::Display;

use nearwire::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::{catching, helpers};

fn make<'py>(py: Python<'py>, kind: ErrorKind, text: String) -> PyResult<Bound<'py, PyAny>> {
    catching::_count_error();
    let errors = helpers::errors(py)?;
    errors.getattr(format!("{kind:?}")).or_else(|_| errors.getattr("Error"))?.call1((text,))
}

pub fn raise(py: Python<'_>, error: Error) -> PyErr {
    let made = make(py, error.kind(), error.to_string()).and_then(|exception| {
        exception.setattr("errno", nearwire::embed::errno(&error))?;
        error.reason().map(|reason| exception.setattr("reason", reason)).transpose()?;
        error.missed().map(|missed| exception.setattr("missed", missed)).transpose()?;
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

/// Whether `error` is the `Closed` that ends an iteration.
pub fn is_close(py: Python<'_>, error: &PyErr) -> bool {
    let closed = helpers::errors(py).and_then(|errors| errors.getattr("Closed"));
    closed.is_ok_and(|closed| error.is_instance(py, &closed))
}
