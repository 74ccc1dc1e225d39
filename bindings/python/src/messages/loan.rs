//! Memory that Python fills in place. It cannot be sent while a view of it lives.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use pyo3::{ffi, intern};

use super::array::{OwnedLayout, lend_with_header};
use crate::interpreter::buffer::{MAX_COPY_WITH_GIL, export, with_bytes};
use crate::interpreter::{modules, threads};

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
struct LoanView(Arc<SharedLoan>);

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
    /// Set if the loan holds an array.
    layout: Option<OwnedLayout>,
}

fn already_sent() -> PyErr {
    PyValueError::new_err("this loan has been sent")
}

impl Loan {
    fn new(loan: nearwire::Loan, layout: Option<OwnedLayout>) -> Self {
        Self { shared: Mutex::new(Some(SharedLoan::new(loan))), layout }
    }

    pub fn of_bytes(loan: nearwire::Loan) -> Self {
        Self::new(loan, None)
    }

    /// A loan from `lend` with the header of an array, whose items are yet to be written.
    pub fn of_array(
        shape: &Bound<'_, PyAny>,
        dtype: &Bound<'_, PyAny>,
        lend: impl FnOnce(usize) -> PyResult<nearwire::Loan>,
    ) -> PyResult<Self> {
        let py = shape.py();
        let description =
            modules::arrays(py)?.call_method1(intern!(py, "describe"), (shape, dtype))?;
        let (loan, layout) = lend_with_header(&description, lend)?;
        Ok(Self::new(loan, Some(layout)))
    }

    /// A loan from `lend` with a copy of `array`.
    pub fn copy_of_array(
        array: &Bound<'_, PyAny>,
        lend: impl FnOnce(usize) -> PyResult<nearwire::Loan>,
    ) -> PyResult<Self> {
        let py = array.py();
        let examined = modules::arrays(py)?.call_method1(intern!(py, "examine"), (array,))?;
        let (array, is_contiguous, description): (Bound<'_, PyAny>, bool, Bound<'_, PyAny>) =
            examined.extract()?;
        let (mut loan, layout) = lend_with_header(&description, lend)?;
        if !is_contiguous {
            // NumPy does this copy, as in `loan.array[...] = array`.
            let loan = Self::new(loan, Some(layout));
            loan.array(py)?.set_item(py.Ellipsis(), array)?;
            return Ok(loan);
        }
        let items = &mut loan[layout.offset..];
        with_bytes(&array, |bytes| {
            if bytes.len() != items.len() {
                return Err(PyValueError::new_err("the array was resized"));
            }
            match bytes.len() {
                ..=MAX_COPY_WITH_GIL => items.copy_from_slice(bytes),
                _ => py.detach(|| items.copy_from_slice(bytes)),
            }
            Ok(())
        })?;
        Ok(Self::new(loan, Some(layout)))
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

    fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, LoanView>> {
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

/// Gives a class the methods `loan` and `loan_array`, which call its `lend`.
macro_rules! loan_methods {
    ($class:ident) => {
        #[pymethods]
        impl $class {
            /// Lends `size` bytes to fill in place. On shm:// they are the shared memory itself.
            fn loan(&self, py: Python<'_>, size: usize) -> PyResult<Loan> {
                self.lend(py, size).map(Loan::of_bytes)
            }

            /// Lends an array to fill in place, through `loan.array`.
            fn loan_array(
                &self,
                shape: &Bound<'_, PyAny>,
                dtype: &Bound<'_, PyAny>,
            ) -> PyResult<Loan> {
                Loan::of_array(shape, dtype, |size| self.lend(shape.py(), size))
            }
        }
    };
}
pub(crate) use loan_methods;

#[pymethods]
impl Loan {
    /// A new writable array on this memory: the one that `loan_array` was asked for, or else bytes.
    #[getter]
    pub fn array<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let view = self.view(py)?;
        match &self.layout {
            Some(layout) => layout.view(&view),
            None => modules::arrays(py)?.call_method1("view_bytes", (view,)),
        }
    }

    /// Shortens the message to `size` bytes, if it is longer.
    fn truncate(&self, size: usize) -> PyResult<()> {
        if self.layout.is_some() {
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
