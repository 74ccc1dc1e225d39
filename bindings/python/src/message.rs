//! What was received: read-only buffers that keep their memory alive.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::ptr::NonNull;

use nearwire::embed;
use parking_lot::Mutex;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PySlice};

use crate::array::{self, lends};
use crate::buffer::{export, with_bytes};
use crate::error::OrRaise;
use crate::handle::blocking;
use crate::loan::Loan;

/// Makes a class act as the bytes of its field `received`.
macro_rules! acts_as_bytes {
    ($class:ident) => {
        #[pymethods]
        impl $class {
            /// The read-only array that was sent with `send_array` or `loan_array`. It is no copy.
            #[getter]
            pub fn array<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
                array::view(this, &this.get().received)
            }

            fn __len__(&self) -> usize {
                self.received.len()
            }

            fn __bytes__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
                copy(py, &self.received)
            }

            fn __getitem__<'py>(
                this: &Bound<'py, Self>,
                index: &Bound<'py, PyAny>,
            ) -> PyResult<Bound<'py, PyAny>> {
                let item = PyMemoryView::from(this)?.get_item(index)?;
                if index.is_instance_of::<PySlice>() {
                    item.call_method0("tobytes")
                } else {
                    Ok(item)
                }
            }

            fn __contains__(&self, part: &Bound<'_, PyAny>) -> PyResult<bool> {
                copy(part.py(), &self.received)?.contains(part)
            }

            fn __eq__(&self, other: &Bound<'_, PyAny>) -> bool {
                with_bytes(other, |other| Ok(self.received[..] == *other)).unwrap_or(false)
            }

            fn __repr__(&self) -> String {
                let len = self.received.len();
                let start = self.received[..len.min(32)].escape_ascii();
                let more = if len > 32 { "..." } else { "" };
                format!("<nearwire.{} of {len} bytes: b'{start}'{more}>", stringify!($class))
            }

            unsafe fn __getbuffer__(
                this: Bound<'_, Self>,
                view: *mut ffi::Py_buffer,
                flags: c_int,
            ) -> PyResult<()> {
                // SAFETY: the field is neither changed nor dropped before the object is.
                unsafe {
                    export(&this, NonNull::from(&this.get().received[..]), false, view, flags)
                }
            }
        }
    };
}

/// Unlike `PyBytes::new`, it does not panic for lack of memory.
fn copy<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    // SAFETY: the call reads `bytes`, and gives a new `bytes` object or null.
    unsafe {
        let copy = ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as _);
        Ok(Bound::from_owned_ptr_or_err(py, copy)?.cast_into_unchecked())
    }
}

/// A received message: a read-only buffer. A large one from shm:// is the shared memory itself.
#[pyclass(frozen, module = "nearwire")]
pub struct Message {
    received: nearwire::Message,
    fds: Option<Box<Mutex<Vec<OwnedFd>>>>,
}

impl From<nearwire::Message> for Message {
    #[inline]
    fn from(mut received: nearwire::Message) -> Self {
        let fds = Some(received.take_fds()).filter(|fds| !fds.is_empty());
        Self { fds: fds.map(|fds| Box::new(fds.into())), received }
    }
}

acts_as_bytes!(Message);

#[pymethods]
impl Message {
    /// The tag that the message was sent with, or 0.
    #[getter]
    fn tag(&self) -> u8 {
        self.received.tag()
    }

    /// How many of the same publisher's messages the subscriber lost just before this one.
    #[getter]
    fn missed(&self) -> u64 {
        self.received.missed()
    }

    /// Takes the descriptors that came with the message, for the caller to close.
    fn take_fds(&self) -> Vec<RawFd> {
        self.fds
            .iter()
            .flat_map(|fds| std::mem::take(&mut *fds.lock()))
            .map(IntoRawFd::into_raw_fd)
            .collect()
    }
}

/// A call that waits for its answer: a read-only buffer.
///
/// The call fails with `Unanswered` if the request is dropped, or leaves its `with`, without one.
#[pyclass(frozen, module = "nearwire")]
pub struct Request {
    received: ManuallyDrop<nearwire::Request>,
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut request = Some(unsafe { ManuallyDrop::take(&mut self.received) });
        if let Some(remote) = request.as_ref().filter(|request| embed::may_wait(request)) {
            embed::without_waiting(|| remote.dismiss());
            Python::try_attach(|py| py.detach(|| request = None));
        }
    }
}

impl From<nearwire::Request> for Request {
    fn from(received: nearwire::Request) -> Self {
        Self { received: ManuallyDrop::new(received) }
    }
}

acts_as_bytes!(Request);
lends!(Request);

impl Request {
    fn lend(&self, py: Python<'_>, size: usize) -> PyResult<nearwire::Loan> {
        py.detach(|| self.received.loan(size)).or_raise(py)
    }
}

#[pymethods]
impl Request {
    /// Answers the call with any buffer.
    fn reply(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<()> {
        with_bytes(data, |bytes| blocking(py, || self.received.reply(bytes)))
    }

    /// Answers the call with a loan.
    fn reply_loan(&self, py: Python<'_>, loan: &Loan) -> PyResult<()> {
        loan.spend(|loan| {
            blocking(py, || loan.take().map_or(Ok(()), |loan| self.received.reply_loan(loan)))
        })
    }

    /// Answers the call with a copy of an array.
    fn reply_array(&self, py: Python<'_>, array: &Bound<'_, PyAny>) -> PyResult<()> {
        self.reply_loan(py, &array::copy(array, |size| self.lend(py, size))?)
    }

    /// Fails the call with `Rejected` and the first 4 KiB of `reason`.
    fn reject(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        blocking(py, || self.received.reject(reason))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) {
        py.detach(|| embed::without_waiting(|| self.received.dismiss()));
    }
}
