//! Memory that Python fills in place. It cannot be sent while a view of it lives.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView};

use super::array::{self, Description};
use crate::interpreter::buffer::export;
use crate::interpreter::{modules, threads};

/// Gets a loan of a given length from an end or a request.
pub trait Lend: FnOnce(usize) -> PyResult<nearwire::Loan> {}
impl<F: FnOnce(usize) -> PyResult<nearwire::Loan>> Lend for F {}

/// What a loan was made for.
pub enum Contents {
    Bytes,
    Array(PlacedArray),
    Named(Vec<(String, PlacedArray)>),
}

pub struct PlacedArray {
    pub description: Description,
    /// Where its items lie in the loan.
    pub items: Range<usize>,
}

/// The library's loan, shared by a [`Loan`] and each of its views.
struct SharedLoan {
    loan: nearwire::Loan,
    bytes: NonNull<[u8]>,
}

// SAFETY: `bytes` points into what `loan` owns, and a loan is `Send`.
unsafe impl Send for SharedLoan {}
// SAFETY: `bytes` points into what `loan` owns, and a loan is `Sync`.
unsafe impl Sync for SharedLoan {}

impl SharedLoan {
    fn new(mut loan: nearwire::Loan) -> Arc<Self> {
        Arc::new(Self { bytes: NonNull::from(&mut *loan), loan })
    }
}

/// The owner of each view of a loan. It is an object of its own because NumPy keeps the owner of
/// a buffer, but releases the buffer at once.
#[pyclass(frozen, module = "nearwire")]
pub struct LoanView(Arc<SharedLoan>);

#[pymethods]
impl LoanView {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: the loan is neither touched nor dropped while this object has a share in it.
        unsafe { export(&this, this.get().0.bytes, true, view, flags) }
    }
}

/// A message being written in place: a writable buffer. Dropped instead of sent, it sends nothing.
#[pyclass(frozen, module = "nearwire")]
pub struct Loan {
    /// Empty once it is sent. The lock is never held across a call into Python.
    shared: Mutex<Option<Arc<SharedLoan>>>,
    pub contents: Contents,
}

fn already_sent() -> PyErr {
    PyValueError::new_err("this loan has been sent")
}

impl Loan {
    pub fn new(loan: nearwire::Loan, contents: Contents) -> Self {
        Self { shared: Mutex::new(Some(SharedLoan::new(loan))), contents }
    }

    pub fn of_bytes(loan: nearwire::Loan) -> Self {
        Self::new(loan, Contents::Bytes)
    }

    /// Calls `fill` with the items of one of its arrays.
    pub fn with_items(
        &self,
        array: &PlacedArray,
        fill: impl FnOnce(&mut [u8]) -> PyResult<()>,
    ) -> PyResult<()> {
        self.with_exclusive(|loan| {
            fill(&mut loan.as_mut().ok_or_else(already_sent)?[array.items.clone()])
        })
    }

    /// One of its arrays, for NumPy.
    pub fn view_of<'py>(
        &self,
        py: Python<'py>,
        array: &PlacedArray,
    ) -> PyResult<Bound<'py, PyAny>> {
        array::view(self.view(py)?.as_any(), &array.description.layout(py)?, array.items.start)
    }

    /// Calls `call` with the library's loan, unless a view of it is alive. The loan counts as sent
    /// if `call` takes it out of the option.
    pub fn with_exclusive<T>(
        &self,
        call: impl FnOnce(&mut Option<nearwire::Loan>) -> PyResult<T>,
    ) -> PyResult<T> {
        let mut slot = self.shared.lock();
        let shared = slot.take().ok_or_else(already_sent)?;
        let mut loan = match Arc::try_unwrap(shared) {
            Ok(unshared) => Some(unshared.loan),
            Err(shared) => {
                *slot = Some(shared);
                let cause = "a view of this loan is alive; delete it, or release the memoryview";
                return Err(PyBufferError::new_err(cause));
            }
        };
        drop(slot);
        let result = call(&mut loan);
        *self.shared.lock() = loan.map(SharedLoan::new);
        result
    }

    pub fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, LoanView>> {
        let shared = self.shared.lock().clone();
        Bound::new(py, LoanView(shared.ok_or_else(already_sent)?))
    }
}

/// Inside [`Loan::with_exclusive`], sends the loan. One that did not go is kept for another attempt.
pub fn send_or_keep<T>(
    loan: &mut Option<nearwire::Loan>,
    send: impl FnOnce(&mut nearwire::Loan) -> nearwire::Result<T>,
) -> nearwire::Result<T> {
    let sent = send(loan.as_mut().expect("with_exclusive gives a loan"));
    loan.take_if(|loan| loan.is_sent());
    sent
}

#[pymethods]
impl Loan {
    /// A new writable array on this memory: the one that `loan_array` was asked for, or else bytes.
    #[getter]
    pub fn array<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match &self.contents {
            Contents::Bytes => modules::arrays(py)?.call_method1("view_bytes", (self.view(py)?,)),
            Contents::Array(array) => self.view_of(py, array),
            Contents::Named(_) => {
                Err(PyValueError::new_err("this loan has named arrays: use .arrays"))
            }
        }
    }

    /// New writable arrays on this memory, by name: those that `loan_arrays` was asked for.
    #[getter]
    fn arrays<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let Contents::Named(arrays) = &self.contents else {
            return Err(PyValueError::new_err("only a loan from loan_arrays has named arrays"));
        };
        let by_name = PyDict::new(py);
        for (name, array) in arrays {
            by_name.set_item(name, self.view_of(py, array)?)?;
        }
        Ok(by_name)
    }

    /// Shortens the message to `size` bytes, if it is longer.
    fn truncate(&self, size: usize) -> PyResult<()> {
        if !matches!(self.contents, Contents::Bytes) {
            return Err(PyValueError::new_err("an array cannot be shortened"));
        }
        self.with_exclusive(|loan| {
            if let Some(loan) = loan {
                loan.truncate(size);
            }
            Ok(())
        })
    }

    fn __len__(&self) -> usize {
        self.shared.lock().as_ref().map_or(0, |shared| shared.bytes.len())
    }

    fn __setitem__(&self, index: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        threads::allow_exit();
        PyMemoryView::from(self.view(index.py())?.as_any())?.set_item(index, value)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // Only `numpy.ndarray(buffer=…)` asks with these flags. It keeps the address but not the
        // view, so its array could still be written to after the loan was sent.
        if flags & !ffi::PyBUF_WRITABLE == ffi::PyBUF_ANY_CONTIGUOUS {
            return Err(PyBufferError::new_err("pass memoryview(loan) here, or use loan_array"));
        }
        // SAFETY: `view` and `flags` are those that Python gave this method.
        unsafe { LoanView::__getbuffer__(this.get().view(this.py())?, view, flags) }
    }

    /// It has nothing to do, but `numpy.frombuffer` keeps its view only if this exists.
    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {}

    fn __repr__(&self) -> String {
        format!("<nearwire.Loan of {} bytes>", self.__len__())
    }
}
