//! Arguments and results on their way between a pool and its workers.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nearwire::embed::PrivateView;
use nearwire::parts::Parts;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::error::OrRaise;
use crate::interpreter::buffer::to_bytes;
use crate::interpreter::plain_pickle::PlainPickler;
use crate::messages::message::Message;
use crate::messages::private_bytes::{PrivateBytes, Received, Writes};

/// The pickle of a small value of the built-in types, and `None` for any other.
#[pyfunction]
pub fn _pickle_plain<'py>(value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyBytes>>> {
    PlainPickler::new().dumps(value).map(|pickle| to_bytes(value.py(), pickle)).transpose()
}

/// How many items from `start` on are numbers, text, bytes, `None` or tuples of those. It stops at
/// `most` items, or before they take about `most_bytes`.
#[pyfunction]
pub fn _count_immutable(
    items: &Bound<'_, PyList>,
    start: usize,
    most: usize,
    mut most_bytes: usize,
) -> usize {
    let fits = |item: &Bound<'_, PyAny>| take_bytes(item, 4, &mut most_bytes).is_some();
    items.iter().skip(start).take(most).take_while(fits).count()
}

/// Subtracts an immutable value's size from `bytes`. `None` if it is no such value, or larger.
fn take_bytes(value: &Bound<'_, PyAny>, depth: u32, bytes: &mut usize) -> Option<()> {
    let is_number = value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyBool>();
    let len = if is_number || value.is_none() {
        0
    } else if value.is_exact_instance_of::<PyString>() || value.is_exact_instance_of::<PyBytes>() {
        value.len().ok()?
    } else {
        let (tuple, depth) = (value.cast_exact::<PyTuple>().ok()?, depth.checked_sub(1)?);
        tuple.iter().try_for_each(|item| take_bytes(&item, depth, bytes))?;
        0
    };
    *bytes = bytes.checked_sub(len + 8)?;
    Some(())
}

/// The most bytes of results that stay in their workers' memory. Further ones are copied out, so a
/// program that keeps its results does not keep that memory from being reused.
const MOST_VIEWED_RESULTS: usize = 64 << 20;

static VIEWED_RESULTS: AtomicUsize = AtomicUsize::new(0);

/// Keeps a message, and counts it in [`VIEWED_RESULTS`].
#[pyclass(frozen, name = "_ViewedResult", module = "nearwire._native")]
struct ViewedResult(Py<Message>);

impl ViewedResult {
    fn within_limit(message: &Bound<'_, Message>) -> Option<Self> {
        let len = message.get().message().len();
        let add = |viewed: usize| Some(viewed + len).filter(|&sum| sum <= MOST_VIEWED_RESULTS);
        VIEWED_RESULTS.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Self(message.clone().unbind()))
    }
}

impl Drop for ViewedResult {
    fn drop(&mut self) {
        VIEWED_RESULTS.fetch_sub(self.0.get().message().len(), Relaxed);
    }
}

/// A message's last parts, as writable buffers whose writes nobody else sees. `were_read_only` has
/// a byte for each.
#[pyfunction]
pub fn _writable_parts(
    message: &Bound<'_, Message>,
    were_read_only: &[u8],
    is_result: bool,
) -> PyResult<Vec<PrivateBytes>> {
    let (py, bytes) = (message.py(), message.get().message());
    let keeper = match is_result {
        true => {
            ViewedResult::within_limit(message).map(|it| it.into_bound_py_any(py)).transpose()?
        }
        false => Some(message.clone().into_any()),
    };
    let parts = Parts::read(bytes).or_raise(py)?;
    let ranges = &parts.ranges()[parts.len().saturating_sub(were_read_only.len())..];
    let to_buffer = |(range, &was_read_only): (&Range<usize>, &u8)| {
        let buffer = match keeper.as_ref().filter(|_| range.len() >= PrivateView::SHORTEST_MAPPED) {
            Some(object) => {
                PrivateBytes::viewing(Received { object, message: bytes }, range.clone())
            }
            None => PrivateBytes::copied(py, &bytes[range.clone()]),
        };
        Ok(buffer?.with(if was_read_only == 0 { Writes::Offered } else { Writes::OnRequest }))
    };
    ranges.iter().zip(were_read_only).map(to_buffer).collect()
}
