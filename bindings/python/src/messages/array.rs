//! Joins the library's array headers to NumPy, which only `nearwire._arrays` imports.

use nearwire::ErrorKind;
use nearwire::array::Layout;
use nearwire::arrays::Arrays;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::private_bytes::Received;
use super::tensor::{Tensor, is_unknown_to_numpy};
use crate::error::{self, OrRaise};
use crate::interpreter::modules;

/// A [`Layout`] that borrows nothing.
pub struct Description {
    pub dtype: String,
    pub item_size: usize,
    pub shape: Vec<usize>,
}

impl Description {
    /// Takes what `nearwire._arrays.describe` gives.
    pub fn extract(described: &Bound<'_, PyAny>) -> PyResult<Self> {
        let too_large =
            |_| error::new(described.py(), ErrorKind::TooLarge, "this array is too large");
        let (dtype, item_size, shape) = described.extract().map_err(too_large)?;
        Ok(Self { dtype, item_size, shape })
    }

    /// Takes a shape and a dtype as NumPy does.
    pub fn of(shape: &Bound<'_, PyAny>, dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = shape.py();
        Self::extract(&modules::arrays(py)?.call_method1(intern!(py, "describe"), (shape, dtype))?)
    }

    pub fn layout(&self, py: Python<'_>) -> PyResult<Layout<'_>> {
        Layout::new(&self.dtype, self.item_size, &self.shape).or_raise(py)
    }
}

/// A NumPy array whose items start at `offset` in `buffer`.
pub fn view<'py>(
    buffer: &Bound<'py, PyAny>,
    layout: &Layout<'_>,
    offset: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let arguments = (buffer, offset, layout.dtype(), layout.item_size(), layout.shape());
    modules::arrays(buffer.py())?.call_method1(intern!(buffer.py(), "view"), arguments)
}

pub fn read<'py>(received: Received<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    let (layout, _) = Layout::read(received.message).or_raise(received.py())?;
    if is_unknown_to_numpy(layout.dtype()) {
        let cause = format!("NumPy has no {}", layout.dtype());
        let text = format!("{cause}\n  pass the message to torch.from_dlpack or the like");
        return Err(error::new(received.py(), ErrorKind::InvalidData, text));
    }
    view(&received.buffer_for_arrays()?, &layout, layout.offset())
}

pub fn read_tensor(received: Received<'_, '_>) -> PyResult<Tensor> {
    let (layout, items) = Layout::read(received.message).or_raise(received.py())?;
    Tensor::new(received, &layout, items)
}

pub fn read_named<'py>(received: Received<'_, 'py>) -> PyResult<Bound<'py, PyDict>> {
    let py = received.py();
    let arrays = Arrays::read(received.message).or_raise(py)?;
    let (buffer, by_name) = (received.buffer_for_arrays()?, PyDict::new(py));
    for (name, layout, items) in arrays.iter() {
        if is_unknown_to_numpy(layout.dtype()) {
            let tensor = Tensor::new(received, layout, items).map_err(|_| {
                error::new(py, ErrorKind::InvalidData, format!("the array {name:?} is damaged"))
            });
            by_name.set_item(name, tensor?)?;
        } else {
            let offset = items.as_ptr().addr() - received.message.as_ptr().addr();
            by_name.set_item(name, view(&buffer, layout, offset)?)?;
        }
    }
    Ok(by_name)
}

pub fn read_meta<'py>(received: Received<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    let py = received.py();
    match Arrays::read(received.message).or_raise(py)?.meta() {
        Some(json) => modules::meta(py)?.call_method1(intern!(py, "decode"), (json,)),
        None => Ok(py.None().into_bound(py)),
    }
}
