//! Messages of several buffers.

use nearwire::parts::{Kind, Layout, MOST_PARTS, Parts};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyMemoryView, PySlice, PyString};

use super::loan::{Lend, Loan};
use super::private_bytes::Received;
use crate::error::OrRaise;
use crate::interpreter::buffer::{Order, Pinned};
use crate::interpreter::threads;

/// A message up to this long goes through the ring, which is quicker than a loan and holds more.
const LONGEST_UNLENT: usize = 8 << 10;

/// A message that is ready to be sent.
#[derive(IntoPyObject)]
pub enum Packed<'py> {
    Short(Bound<'py, PyBytes>),
    Lent(Loan),
}

pub fn pack<'py>(parts: &Bound<'py, PyAny>, lend: impl Lend) -> PyResult<Packed<'py>> {
    if parts.is_instance_of::<PyBytes>()
        || parts.is_instance_of::<PyByteArray>()
        || parts.is_instance_of::<PyString>()
    {
        return Err(PyTypeError::new_err("parts are a list of buffers, such as [header, body]"));
    }
    threads::allow_exit();
    let pinned = parts.try_iter()?.take(MOST_PARTS + 1).map(|part| Pinned::new(&part?, Order::C));
    join(parts.py(), Kind::Bytes, &pinned.collect::<PyResult<Vec<_>>>()?, lend)
}

/// Copies each buffer to its place in one message.
pub fn join<'py>(
    py: Python<'py>,
    kind: Kind,
    parts: &[Pinned<'py>],
    lend: impl Lend,
) -> PyResult<Packed<'py>> {
    let layout = Layout::of_kind(kind, parts.iter().map(Pinned::len)).or_raise(py)?;
    let write = |message: &mut [u8]| {
        let mut places = layout.write(message).or_raise(py)?.zip(parts);
        places.try_for_each(|(place, part)| part.copy_to(place))
    };
    if layout.message_len() <= LONGEST_UNLENT {
        return PyBytes::new_with(py, layout.message_len(), write).map(Packed::Short);
    }
    let mut loan = lend(layout.message_len())?;
    write(&mut loan)?;
    Ok(Packed::Lent(Loan::of_bytes(loan)))
}

pub fn read<'py>(received: Received<'_, 'py>) -> PyResult<Bound<'py, PyList>> {
    let parts = Parts::read(received.message).or_raise(received.py())?;
    views(received, parts.ranges())
}

/// A read-only `memoryview` of each range of a message.
pub fn views<'py>(
    received: Received<'_, 'py>,
    ranges: &[std::ops::Range<usize>],
) -> PyResult<Bound<'py, PyList>> {
    let (py, whole) = (received.py(), PyMemoryView::from(&received.buffer_for_arrays()?)?);
    let views = PyList::empty(py);
    for range in ranges {
        views.append(whole.get_item(PySlice::new(py, range.start as _, range.end as _, 1))?)?;
    }
    Ok(views)
}
