//! Python objects as messages: a pickle, and then each of its out-of-band buffers as a part.

use nearwire::ErrorKind;
use nearwire::parts::{Kind, MOST_PARTS, Parts};
use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList};

use super::loan::Lend;
use super::parts::{Packed, join, views};
use super::private_bytes::Received;
use crate::error::{self, OrRaise};
use crate::interpreter::buffer::{Order, Pinned, to_bytes};
use crate::interpreter::plain_pickle::{PROTOCOL, PlainPickler};
use crate::interpreter::threads;

/// A pickle up to this long is quicker to copy than to view.
const LONGEST_COPIED: usize = 4 << 10;

static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

pub fn pack<'py>(object: &Bound<'py, PyAny>, lend: impl Lend) -> PyResult<Packed<'py>> {
    let py = object.py();
    threads::allow_exit();
    if let Some(pickle) = PlainPickler::new().dumps(object) {
        return join(py, Kind::Object, &[Pinned::Bytes(to_bytes(py, pickle)?)], lend);
    }
    let dumps = DUMPS.import(py, "pickle", "dumps")?;
    let (buffers, options) = (PyList::empty(py), PyDict::new(py));
    options.set_item(intern!(py, "buffer_callback"), buffers.getattr(intern!(py, "append"))?)?;
    let pickle = dumps.call((object, PROTOCOL), Some(&options))?;
    if buffers.is_empty() {
        return join(py, Kind::Object, &[Pinned::new(&pickle, Order::C)?], lend);
    }
    if buffers.len() >= MOST_PARTS {
        let in_band = dumps.call1((object, PROTOCOL))?;
        return join(py, Kind::Object, &[Pinned::new(&in_band, Order::C)?], lend);
    }
    let parts = [pickle].into_iter().chain(buffers).map(|part| Pinned::new(&part, Order::Stored));
    join(py, Kind::Object, &parts.collect::<PyResult<Vec<_>>>()?, lend)
}

pub fn read<'py>(received: Received<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    let py = received.py();
    if !received.message.is_trusted() {
        let cause = "unpickling runs code, and this message may have come from the network or \
                     from another user\n  if you trust every possible sender, add ?trust to this \
                     end's address";
        return Err(error::new(py, ErrorKind::PermissionDenied, cause));
    }
    let parts = Parts::read_as(received.message, Kind::Object).or_raise(py)?;
    threads::allow_exit();
    let loads = LOADS.import(py, "pickle", "loads")?;
    let pickle = parts.get(0).unwrap_or_default();
    let loaded = if parts.len() <= 1 && pickle.len() <= LONGEST_COPIED {
        loads.call1((to_bytes(py, pickle)?,))
    } else {
        let (views, options) = (views(received, parts.ranges())?, PyDict::new(py));
        options.set_item(intern!(py, "buffers"), views.get_slice(1, views.len()))?;
        loads.call((views.get_item(0)?,), Some(&options))
    };
    loaded.map_err(|failure| explain(py, failure))
}

/// A failure to unpickle becomes `InvalidData`. An `EOFError`, for one, would pass for `Closed`.
#[cold]
fn explain(py: Python<'_>, failure: PyErr) -> PyErr {
    if !failure.is_instance_of::<PyException>(py) || failure.is_instance_of::<PyMemoryError>(py) {
        return failure;
    }
    let remedy = "both programs must be able to import the classes that it uses";
    let text = format!("the object cannot be unpickled: {failure}\n  {remedy}");
    let error = error::new(py, ErrorKind::InvalidData, text);
    error.set_cause(py, Some(failure));
    error
}
