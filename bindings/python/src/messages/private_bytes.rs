//! Received bytes for libraries that write even to a read-only buffer, as PyTorch does. In shared
//! memory such a write would end the process.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::NonNull;

use nearwire::embed::PrivateView;
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::error::OrRaise;
use crate::interpreter::buffer::{export, without_gil_if_long};
use crate::interpreter::modules;

/// A message or a request: the Python object, and the library's message inside it.
#[derive(Clone, Copy)]
pub struct Received<'a, 'py> {
    pub object: &'a Bound<'py, PyAny>,
    pub message: &'a nearwire::Message,
}

impl<'py> Received<'_, 'py> {
    pub fn py(&self) -> Python<'py> {
        self.object.py()
    }

    /// A read-only buffer of the whole message, on which arrays can be built.
    ///
    /// PyTorch makes writable tensors of read-only arrays. So once a program has imported it, its
    /// arrays lie in a private view, whose first read costs some page faults.
    pub fn buffer_for_arrays(&self) -> PyResult<Bound<'py, PyAny>> {
        if self.message.is_shared() && modules::is_imported(intern!(self.py(), "torch"))? {
            return Ok(PrivateBytes::of(*self, 0..self.message.len())?.into_any());
        }
        Ok(self.object.clone())
    }

    /// Gives the exception of a failed decoding the message as an attribute, so that it is not lost.
    pub fn decode<T>(&self, decode: impl FnOnce(Self) -> PyResult<T>) -> PyResult<T> {
        let py = self.py();
        decode(*self).inspect_err(|error| drop(error.value(py).setattr("message", self.object)))
    }
}

/// What a buffer says about writing to it.
#[derive(Clone, Copy)]
pub enum Writes {
    Refused,
    /// It passes for read-only, but is writable for whoever asks for that, as NumPy does first. Pickle
    /// would wrap a writable buffer in a read-only view, if the original was read-only.
    OnRequest,
    Offered,
}

/// A buffer whose memory can be written, whatever it says, without anybody else seeing that.
#[pyclass(frozen, name = "_PrivateBytes", module = "nearwire._native")]
pub struct PrivateBytes {
    view: PrivateView,
    /// The message, which must outlive the view. A plain copy needs none.
    _message: Option<Py<PyAny>>,
    writes: Writes,
}

impl PrivateBytes {
    pub fn of<'py>(received: Received<'_, 'py>, range: Range<usize>) -> PyResult<Bound<'py, Self>> {
        Bound::new(received.py(), Self::viewing(received, range)?)
    }

    pub fn viewing(received: Received<'_, '_>, range: Range<usize>) -> PyResult<Self> {
        let (py, message) = (received.py(), received.message);
        let view = without_gil_if_long(py, range.len(), || message.private_view(range));
        let _message = Some(received.object.clone().unbind());
        Ok(Self { view: view.or_raise(py)?, _message, writes: Writes::Refused })
    }

    pub fn copied(py: Python<'_>, bytes: &[u8]) -> PyResult<Self> {
        let view = without_gil_if_long(py, bytes.len(), || PrivateView::copied(bytes));
        Ok(Self { view: view.or_raise(py)?, _message: None, writes: Writes::Refused })
    }

    pub fn with(self, writes: Writes) -> Self {
        Self { writes, ..self }
    }

    /// A copy that keeps no message alive.
    pub fn copy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Self>> {
        // SAFETY: the view keeps the bytes. As with any tensor, it is the caller's part not to write
        // to them during the copy.
        Bound::new(py, Self::copied(py, unsafe { self.view.bytes().as_ref() })?)
    }

    pub fn bytes(&self) -> NonNull<[u8]> {
        self.view.bytes()
    }
}

#[pymethods]
impl PrivateBytes {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let is_writable = match this.get().writes {
            Writes::Refused => false,
            Writes::OnRequest => flags & ffi::PyBUF_WRITABLE != 0,
            Writes::Offered => true,
        };
        // SAFETY: the private view allows writes, and is neither moved nor dropped before the object is.
        unsafe { export(&this, this.get().bytes(), is_writable, view, flags) }
    }
}
