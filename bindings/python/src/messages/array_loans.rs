//! Loans that hold arrays: empty ones for the program to fill, and copies of its own.

use nearwire::arrays;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyMapping, PyString};

use super::array::Description;
use super::loan::{Contents, Lend, Loan, PlacedArray};
use super::tensor;
use crate::error::OrRaise;
use crate::interpreter::buffer::{copy_bytes, with_bytes, without_gil_if_long};
use crate::interpreter::dlpack::Imported;
use crate::interpreter::{modules, threads};

/// Where the items of an array that is to be sent are.
enum Source<'py> {
    /// A NumPy array whose buffer can be copied as it is.
    Contiguous(Bound<'py, PyAny>),
    Strided(Bound<'py, PyAny>),
    Tensor(Imported<'py>),
}

fn examine<'py>(array: &Bound<'py, PyAny>) -> PyResult<(Description, Source<'py>)> {
    let py = array.py();
    if is_tensor(array)? {
        let (tensor, dtype) = tensor::import(array)?;
        let (item_size, shape) = (usize::from(tensor.dtype.bits / 8), tensor.shape.clone());
        return Ok((Description { dtype, item_size, shape }, Source::Tensor(tensor)));
    }
    let examined = modules::arrays(py)?.call_method1(intern!(py, "examine"), (array,))?;
    let (array, is_contiguous, described): (_, bool, Bound<'_, PyAny>) = examined.extract()?;
    let source = if is_contiguous { Source::Contiguous(array) } else { Source::Strided(array) };
    Ok((Description::extract(&described)?, source))
}

/// NumPy's and Arrow's arrays have `__dlpack__` too, but that knows fewer of their types.
fn is_tensor(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    threads::allow_exit();
    let (py, class) = (array.py(), array.get_type());
    Ok(!class.hasattr(intern!(py, "__array_finalize__"))?
        && !class.hasattr(intern!(py, "__arrow_c_array__"))?
        && array.hasattr(intern!(py, "__dlpack__"))?)
}

impl Source<'_> {
    fn copy_to(&self, py: Python<'_>, loan: &Loan, place: &PlacedArray) -> PyResult<()> {
        match self {
            // NumPy does this copy, as in `loan.array[...] = array`.
            Self::Strided(array) => loan.view_of(py, place)?.set_item(py.Ellipsis(), array),
            Self::Contiguous(array) => loan.with_items(place, |items| {
                with_bytes(array, |bytes| {
                    if bytes.len() != items.len() {
                        return Err(PyValueError::new_err("the array was resized"));
                    }
                    copy_bytes(py, items, bytes);
                    Ok(())
                })
            }),
            Self::Tensor(tensor) => loan.with_items(place, |items| {
                let from = tensor.items();
                without_gil_if_long(py, items.len(), || from.copy_to(items));
                Ok(())
            }),
        }
    }
}

/// A loan with the header of one array, whose items are yet to be written.
pub fn lend_one(py: Python<'_>, description: Description, lend: impl Lend) -> PyResult<Loan> {
    let layout = description.layout(py)?;
    let mut loan = lend(layout.message_len())?;
    layout.write(&mut loan).or_raise(py)?;
    let items = layout.offset()..layout.message_len();
    Ok(Loan::new(loan, Contents::Array(PlacedArray { description, items })))
}

/// Like [`lend_one`], for named arrays and their metadata.
fn lend_named(
    py: Python<'_>,
    arrays: Vec<(String, Description)>,
    meta: Option<&Bound<'_, PyAny>>,
    lend: impl Lend,
) -> PyResult<Loan> {
    let encode = |meta| modules::meta(py)?.call_method1(intern!(py, "encode"), (meta,));
    let meta = meta.map(encode).transpose()?;
    let meta = meta.as_ref().map(|json| json.extract::<&str>()).transpose()?;
    let layouts = arrays.iter().map(|(name, array)| Ok((name.as_str(), array.layout(py)?)));
    let layouts: Vec<_> = layouts.collect::<PyResult<_>>()?;
    let layout = arrays::Layout::new(layouts, meta).or_raise(py)?;
    let mut loan = lend(layout.message_len())?;
    let places = layout.write(&mut loan).or_raise(py)?;
    let ranges = layout.offsets().zip(places).map(|(start, items)| start..start + items.len());
    let ranges: Vec<_> = ranges.collect();
    let place = |((name, description), items)| (name, PlacedArray { description, items });
    Ok(Loan::new(loan, Contents::Named(arrays.into_iter().zip(ranges).map(place).collect())))
}

/// The names and the values of a dict or another mapping.
fn named_values<'py>(mapping: &Bound<'py, PyAny>) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
    threads::allow_exit();
    let named = |item: Bound<'py, PyAny>| {
        let (name, value): (Bound<'_, PyAny>, _) = item.extract()?;
        let Ok(name) = name.cast::<PyString>() else {
            let cause = format!("an array's name must be a str, and {} is not", name.repr()?);
            return Err(PyTypeError::new_err(cause));
        };
        Ok((name.to_str()?.into(), value))
    };
    mapping.cast::<PyMapping>()?.items()?.iter().map(named).collect()
}

/// A loan for the arrays that `shapes` describes, each by its name as a shape and a dtype.
pub fn lend_described(
    shapes: &Bound<'_, PyAny>,
    meta: Option<&Bound<'_, PyAny>>,
    lend: impl Lend,
) -> PyResult<Loan> {
    let describe = |(name, pair): (String, Bound<'_, PyAny>)| {
        let Ok([shape, dtype]) = pair.extract::<[Bound<'_, PyAny>; 2]>() else {
            return Err(PyTypeError::new_err(format!("give {name:?} as a pair: (shape, dtype)")));
        };
        Ok((name, Description::of(&shape, &dtype)?))
    };
    let arrays = named_values(shapes)?.into_iter().map(describe).collect::<PyResult<_>>()?;
    lend_named(shapes.py(), arrays, meta, lend)
}

pub fn copy_one(array: &Bound<'_, PyAny>, lend: impl Lend) -> PyResult<Loan> {
    let (description, source) = examine(array)?;
    let loan = lend_one(array.py(), description, lend)?;
    if let Contents::Array(place) = &loan.contents {
        source.copy_to(array.py(), &loan, place)?;
    }
    Ok(loan)
}

pub fn copy_named(
    arrays: &Bound<'_, PyAny>,
    meta: Option<&Bound<'_, PyAny>>,
    lend: impl Lend,
) -> PyResult<Loan> {
    let py = arrays.py();
    let (mut described, mut sources) = (Vec::new(), Vec::new());
    for (name, array) in named_values(arrays)? {
        let name_in_error =
            |error: &PyErr| drop(error.add_note(py, format!("in the array {name:?}")));
        let (description, source) = examine(&array).inspect_err(name_in_error)?;
        described.push((name, description));
        sources.push(source);
    }
    let loan = lend_named(py, described, meta, lend)?;
    if let Contents::Named(places) = &loan.contents {
        for (source, (_, place)) in sources.iter().zip(places) {
            source.copy_to(py, &loan, place)?;
        }
    }
    Ok(loan)
}

/// Gives a class the methods `loan`, `loan_array` and `loan_arrays`, which call its `lend`.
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
                let description = $crate::messages::array::Description::of(shape, dtype)?;
                let py = shape.py();
                $crate::messages::array_loans::lend_one(py, description, |size| self.lend(py, size))
            }

            /// Lends arrays to fill in place, through `loan.arrays`. `shapes` has a shape and a dtype
            /// for each name.
            #[pyo3(signature = (shapes, meta=None))]
            fn loan_arrays(
                &self,
                shapes: &Bound<'_, PyAny>,
                meta: Option<&Bound<'_, PyAny>>,
            ) -> PyResult<Loan> {
                let lend = |size| self.lend(shapes.py(), size);
                $crate::messages::array_loans::lend_described(shapes, meta, lend)
            }
        }
    };
}
pub(crate) use loan_methods;
