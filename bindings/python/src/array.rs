//! Joins the library's array header to NumPy, which only `nearwire._arrays` imports.

use nearwire::ErrorKind;
use nearwire::array::Layout;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::{OrRaise, complain};
use crate::loan::Loan;

pub fn helpers(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static HELPERS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(HELPERS.get_or_try_init(py, || py.import("nearwire._arrays").map(Bound::unbind))?.bind(py))
}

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
        helpers(buffer.py())?.call_method1(pyo3::intern!(buffer.py(), "view"), arguments)
    }
}

/// The array in `bytes`, which are those of `buffer`.
pub fn view<'py>(buffer: &Bound<'py, PyAny>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let py = buffer.py();
    let viewed = Layout::read(bytes).or_raise(py).and_then(|read| Form::of(&read.0).view(buffer));
    viewed.inspect_err(|error| drop(error.value(py).setattr("message", buffer)))
}

/// Takes a loan for an array from `lend`, and writes its header.
pub fn lend(
    shape: &Bound<'_, PyAny>,
    dtype: &Bound<'_, PyAny>,
    lend: impl FnOnce(usize) -> PyResult<nearwire::Loan>,
) -> PyResult<Loan> {
    let py = shape.py();
    let described = helpers(py)?.call_method1(pyo3::intern!(py, "describe"), (shape, dtype))?;
    let (dtype, item_size, shape): (String, usize, Vec<usize>) = described
        .extract()
        .map_err(|_| complain(py, ErrorKind::TooLarge, "this array is too large"))?;
    let layout = Layout::new(&dtype, item_size, &shape).or_raise(py)?;
    let mut loan = lend(layout.message_len())?;
    layout.write(&mut loan).or_raise(py)?;
    Ok(Loan::new(loan, Some(Form::of(&layout))))
}

/// Copies an array into a loan from `lend`.
pub fn copy(
    array: &Bound<'_, PyAny>,
    lend: impl FnOnce(usize) -> PyResult<nearwire::Loan>,
) -> PyResult<Loan> {
    let py = array.py();
    let array = helpers(py)?.call_method1(pyo3::intern!(py, "plain"), (array,))?;
    let loan = self::lend(&array.getattr("shape")?, &array.getattr("dtype")?, lend)?;
    loan.array(py)?.set_item(py.Ellipsis(), array)?;
    Ok(loan)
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
