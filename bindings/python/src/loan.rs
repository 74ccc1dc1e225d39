//! Memory that Python fills in place. It cannot be sent while a view of it lives.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::array::Form;
use crate::buffer::export;
use crate::{helpers, threads};

struct Lent {
    loan: nearwire::Loan,
    bytes: NonNull<[u8]>,
}

// SAFETY: `bytes` points into what `loan` owns, and a loan is `Send` and `Sync`.
unsafe impl Send for Lent {}
// SAFETY: as above.
unsafe impl Sync for Lent {}

impl Lent {
    fn new(mut loan: nearwire::Loan) -> Arc<Self> {
        Arc::new(Self { bytes: NonNull::from(&mut *loan), loan })
    }
}

/// The owner of each view of a loan. It is an object of its own because NumPy keeps the owner of
/// a buffer, but releases the buffer at once.
#[pyclass(frozen, module = "nearwire")]
struct LoanView(Arc<Lent>);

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
    lent: Mutex<Option<Arc<Lent>>>,
    form: Option<Form>,
}

fn spent() -> PyErr {
    PyValueError::new_err("this loan has been sent")
}

impl Loan {
    pub fn new(loan: nearwire::Loan, form: Option<Form>) -> Self {
        Self { lent: Mutex::new(Some(Lent::new(loan))), form }
    }

    /// Gives `send` the loan itself. Whatever that leaves in the option stays lent.
    pub fn spend<T>(
        &self,
        send: impl FnOnce(&mut Option<nearwire::Loan>) -> PyResult<T>,
    ) -> PyResult<T> {
        let mut lent = self.lent.lock();
        let mut loan = match Arc::try_unwrap(lent.take().ok_or_else(spent)?) {
            Ok(own) => Some(own.loan),
            Err(shared) => {
                *lent = Some(shared);
                let cause = "a view of this loan is alive; delete it, or release the memoryview";
                return Err(PyBufferError::new_err(cause));
            }
        };
        drop(lent);
        let sent = send(&mut loan);
        *self.lent.lock() = loan.map(Lent::new);
        sent
    }

    fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, LoanView>> {
        let lent = self.lent.lock().clone();
        Bound::new(py, LoanView(lent.ok_or_else(spent)?))
    }
}

/// Makes a call that leaves a loan as it was if it fails, for [`Loan::spend`].
pub fn offer<T>(
    loan: &mut Option<nearwire::Loan>,
    send: impl FnOnce(&mut nearwire::Loan) -> nearwire::Result<T>,
) -> nearwire::Result<T> {
    send(loan.as_mut().expect("spend gives a loan")).inspect(|_| *loan = None)
}

#[pymethods]
impl Loan {
    /// A new writable array on this memory: the one that `loan_array` was asked for, or else bytes.
    #[getter]
    pub fn array<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let view = self.view(py)?;
        match &self.form {
            Some(form) => form.view(&view),
            None => helpers::arrays(py)?.call_method1("view_bytes", (view,)),
        }
    }

    /// Shortens the message to `size` bytes, if it is longer.
    fn truncate(&self, size: usize) -> PyResult<()> {
        if self.form.is_some() {
            return Err(PyValueError::new_err("an array cannot be shortened"));
        }
        self.spend(|loan| {
            loan.iter_mut().for_each(|loan| loan.truncate(size));
            Ok(())
        })
    }

    fn __len__(&self) -> usize {
        self.lent.lock().as_ref().map_or(0, |lent| lent.bytes.len())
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
        // This is how `numpy.ndarray(buffer=…)` asks. It would keep the address, and no view.
        if flags & !ffi::PyBUF_WRITABLE == ffi::PyBUF_ANY_CONTIGUOUS {
            return Err(PyBufferError::new_err("pass memoryview(loan) here, or use loan_array"));
        }
        // SAFETY: the request is passed on as it came.
        unsafe { LoanView::__getbuffer__(this.get().view(this.py())?, view, flags) }
    }

    /// It has nothing to do, but `numpy.frombuffer` keeps its view only if this exists.
    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {}

    fn __repr__(&self) -> String {
        format!("<nearwire.Loan of {} bytes>", self.__len__())
    }
}
