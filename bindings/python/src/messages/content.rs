//! The kinds of data that a program can send besides bytes. Each is made into one message before
//! anything is sent, so what cannot be sent exactly raises first.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::loan::Lend;
use super::parts::Packed;
use super::{array_loans, object, parts, table};

#[derive(Clone, Copy)]
pub enum Content<'a, 'py> {
    Parts(&'a Bound<'py, PyAny>),
    Array(&'a Bound<'py, PyAny>),
    /// With the metadata.
    Arrays(&'a Bound<'py, PyAny>, Option<&'a Bound<'py, PyAny>>),
    Object(&'a Bound<'py, PyAny>),
    Table(&'a Bound<'py, PyAny>),
}

impl<'a, 'py> Content<'a, 'py> {
    /// The content that `nearwire.aio` calls `kind`.
    pub fn named(
        kind: &str,
        value: &'a Bound<'py, PyAny>,
        meta: Option<&'a Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        Ok(match kind {
            "parts" => Self::Parts(value),
            "array" => Self::Array(value),
            "arrays" => Self::Arrays(value, meta),
            "object" => Self::Object(value),
            "table" => Self::Table(value),
            _ => return Err(PyValueError::new_err(format!("{kind:?} is no kind of content"))),
        })
    }

    pub fn py(self) -> Python<'py> {
        let (Self::Parts(value)
        | Self::Array(value)
        | Self::Arrays(value, _)
        | Self::Object(value)
        | Self::Table(value)) = self;
        value.py()
    }

    pub fn pack(self, lend: impl Lend) -> PyResult<Packed<'py>> {
        match self {
            Self::Parts(buffers) => parts::pack(buffers, lend),
            Self::Array(array) => array_loans::copy_one(array, lend).map(Packed::Lent),
            Self::Arrays(arrays, meta) => {
                array_loans::copy_named(arrays, meta, lend).map(Packed::Lent)
            }
            Self::Object(value) => object::pack(value, lend),
            Self::Table(frame) => table::copy(frame, lend).map(Packed::Lent),
        }
    }
}
