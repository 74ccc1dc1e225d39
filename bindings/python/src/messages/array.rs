//! Joins the library's array header to NumPy, which only `nearwire._arrays` imports.

use nearwire::ErrorKind;
use nearwire::array::Layout;
use pyo3::prelude::*;

use crate::error::{self, OrRaise};
use crate::interpreter::modules;

/// A [`Layout`] that borrows nothing.
pub struct OwnedLayout {
    dtype: String,
    item_size: usize,
    shape: Vec<usize>,
    /// Where the items begin in the message.
    pub offset: usize,
}

impl OwnedLayout {
    fn of(layout: &Layout<'_>) -> Self {
        Self {
            dtype: layout.dtype().into(),
            item_size: layout.item_size(),
            shape: layout.shape().into(),
            offset: layout.offset(),
        }
    }

    /// A NumPy array with this layout on the memory of `buffer`.
    pub fn view<'py>(&self, buffer: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let arguments = (buffer, self.offset, &self.dtype, self.item_size, &self.shape);
        modules::arrays(buffer.py())?.call_method1(pyo3::intern!(buffer.py(), "view"), arguments)
    }
}

/// The array in a message or a request, whose contents are `bytes`. If they are no array, the
/// exception gets the message as an attribute, so that it is not lost.
pub fn view<'py>(message: &Bound<'py, PyAny>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let py = message.py();
    let read = Layout::read(bytes).or_raise(py);
    let array = read.and_then(|(layout, _)| OwnedLayout::of(&layout).view(message));
    array.inspect_err(|error| drop(error.value(py).setattr("message", message)))
}

/// Gets a loan from `lend` and writes an array's header to it. `description` is what
/// `nearwire._arrays.describe` gives.
pub fn lend_with_header(
    description: &Bound<'_, PyAny>,
    lend: impl FnOnce(usize) -> PyResult<nearwire::Loan>,
) -> PyResult<(nearwire::Loan, OwnedLayout)> {
    let py = description.py();
    let (dtype, item_size, shape): (String, usize, Vec<usize>) = description
        .extract()
        .map_err(|_| error::new(py, ErrorKind::TooLarge, "this array is too large"))?;
    let layout = Layout::new(&dtype, item_size, &shape).or_raise(py)?;
    let mut loan = lend(layout.message_len())?;
    layout.write(&mut loan).or_raise(py)?;
    Ok((loan, OwnedLayout::of(&layout)))
}
