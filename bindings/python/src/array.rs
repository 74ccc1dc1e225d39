//! Joins the library's array header to NumPy, which only `nearwire._arrays` imports.

use nearwire::ErrorKind;
use nearwire::array::Layout;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::buffer::{SHORT, with_bytes};
use crate::error::{OrRaise, complain};
use crate::helpers;
use crate::loan::Loan;

/// A [`Layout`] that borrows nothing.
pub struct Form {
    dtype: String,
    item_size: usize,
    shape: Vec<usize>,
    offset: usize,
}

impl Form {
    fn of(layout: &Layout<'_>) -> Self {
        let (dtype, shape) = (layout.dtype().into(), layout.shape().into());
        Self { dtype, item_size: layout.item_size(), shape, offset: layout.offset() }
    }

    pub fn view<'py>(&self, buffer: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let arguments = (buffer, self.offset, &self.dtype, self.item_size, &self.shape);
        helpers::arrays(buffer.py())?.call_method1(pyo3::intern!(buffer.py(), "view"), arguments)
    }
}

/// The array in `bytes`, which are those of `buffer`.
pub fn view<'py>(buffer: &Bound<'py, PyAny>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let py = buffer.py();
    let viewed = Layout::read(bytes).or_raise(py).and_then(|read| Form::of(&read.0).view(buffer));
    viewed.inspect_err(|error| drop(error.value(py).setattr("message", buffer)))
}

/// Takes a loan for an array that `nearwire._arrays` has described, and writes its header.
fn lend_described(
    described: &Bound<'_, PyAny>,
    lend: impl FnOnce(usize) -> PyResult<nearwire::Loan>,
) -> PyResult<(nearwire::Loan, Form)> {
    let py = described.py();
    let (dtype, item_size, shape): (String, usize, Vec<usize>) = described
        .extract()
        .map_err(|_| complain(py, ErrorKind::TooLarge, "this array is too large"))?;
    let layout = Layout::new(&dtype, item_size, &shape).or_raise(py)?;
    let mut loan = lend(layout.message_len())?;
    layout.write(&mut loan).or_raise(py)?;
    Ok((loan, Form::of(&layout)))
}

/// Takes a loan for an array from `lend`.
pub fn lend(
    shape: &Bound<'_, PyAny>,
    dtype: &Bound<'_, PyAny>,
    lend: impl FnOnce(usize) -> PyResult<nearwire::Loan>,
) -> PyResult<Loan> {
    let py = shape.py();
    let described =
        helpers::arrays(py)?.call_method1(pyo3::intern!(py, "describe"), (shape, dtype))?;
    lend_described(&described, lend).map(|(loan, form)| Loan::new(loan, Some(form)))
}

/// Copies an array into a loan from `lend`.
pub fn copy(
    array: &Bound<'_, PyAny>,
    lend: impl FnOnce(usize) -> PyResult<nearwire::Loan>,
) -> PyResult<Loan> {
    let py = array.py();
    let (array, is_flat, described): (Bound<'_, PyAny>, bool, Bound<'_, PyAny>) =
        helpers::arrays(py)?.call_method1(pyo3::intern!(py, "examine"), (array,))?.extract()?;
    let (mut loan, form) = lend_described(&described, lend)?;
    if !is_flat {
        let loan = Loan::new(loan, Some(form));
        loan.array(py)?.set_item(py.Ellipsis(), array)?;
        return Ok(loan);
    }
    let items = &mut loan[form.offset..];
    with_bytes(&array, |bytes| {
        match bytes.len() {
            len if len != items.len() => {
                return Err(PyValueError::new_err("the array was resized"));
            }
            ..=SHORT => items.copy_from_slice(bytes),
            _ => py.detach(|| items.copy_from_slice(bytes)),
        }
        Ok(())
    })?;
    Ok(Loan::new(loan, Some(form)))
}

/// Gives a class `loan` and `loan_array`, on its method `lend`.
macro_rules! lends {
    ($class:ident) => {
        #[pymethods]
        impl $class {
            /// Lends `size` bytes to fill in place. On shm:// they are the shared memory itself.
            fn loan(&self, py: Python<'_>, size: usize) -> PyResult<Loan> {
                self.lend(py, size).map(|loan| Loan::new(loan, None))
            }

            /// Lends an array to fill in place, through `loan.array`.
            fn loan_array(
                &self,
                shape: &Bound<'_, PyAny>,
                dtype: &Bound<'_, PyAny>,
            ) -> PyResult<Loan> {
                $crate::array::lend(shape, dtype, |size| self.lend(shape.py(), size))
            }
        }
    };
}
pub(crate) use lends;
