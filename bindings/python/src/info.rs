//! What the library says of addresses, schemes and live names. `nearwire._info` has the classes.

use nearwire::{Address, Scheme};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::OrRaise;
use crate::signals::blocking;

/// A dict with the named fields of a struct.
macro_rules! fields {
    ($py:expr, $value:ident: $($field:ident),*) => {{
        let dict = PyDict::new($py);
        $(dict.set_item(stringify!($field), &$value.$field)?;)*
        dict
    }};
}

#[pyfunction]
pub fn _names(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let to_dict = |status: &nearwire::Status| {
        let dict = fields!(py, status: name, id, pid, peers, messages, backlog, drops);
        dict.set_item("kind", format!("{:?}", status.kind).to_lowercase())?;
        Ok(dict)
    };
    blocking(py, nearwire::names)?.iter().map(to_dict).collect()
}

#[pyfunction]
pub fn _schemes() -> Vec<&'static str> {
    Scheme::ALL.iter().map(|scheme| scheme.capabilities().name).collect()
}

#[pyfunction]
pub fn _capabilities<'py>(py: Python<'py>, address: &str) -> PyResult<Bound<'py, PyDict>> {
    let can = Address::parse(address).or_raise(py)?.scheme().capabilities();
    let dict = fields!(py, can: name, max_message, named, duplex, reliable, tags, priorities,
        many_senders, many_receivers, pollable, descriptors, persistent, permissions, network,
        tells_close, tells_death);
    dict.set_item("options", pyo3::types::PyTuple::new(py, can.options)?)?;
    Ok(dict)
}

#[pyfunction]
pub fn _parse_address<'py>(py: Python<'py>, text: &str) -> PyResult<Bound<'py, PyDict>> {
    let address = Address::parse(text).or_raise(py)?;
    let parts = PyDict::new(py);
    parts.set_item("text", address.as_ref())?;
    parts.set_item("scheme", address.scheme().capabilities().name)?;
    parts.set_item("name", address.name())?;
    parts.set_item("path", address.path().as_os_str())?;
    parts.set_item("expected_senders", address.expected_senders())?;
    parts.set_item("message_limit", address.message_limit())?;
    parts.set_item("schema", address.schema())?;
    parts.set_item("redacted", address.redacted())?;
    Ok(parts)
}

#[pyfunction]
pub fn _with_option(py: Python<'_>, address: &str, option: &str, value: &str) -> PyResult<String> {
    let changed = Address::parse(address).and_then(|address| address.with(option, value));
    Ok(changed.or_raise(py)?.as_ref().into())
}
