//! Tables as messages, through pyarrow, which only `nearwire._tables` imports.

use nearwire::parts::{Kind, Parts};
use pyo3::prelude::*;

use super::loan::{Lend, Loan};
use super::private_bytes::Received;
use crate::error::OrRaise;
use crate::interpreter::modules;

pub fn copy(frame: &Bound<'_, PyAny>, lend: impl Lend) -> PyResult<Loan> {
    let (py, tables) = (frame.py(), modules::tables(frame.py())?);
    let (table, size): (Bound<'_, PyAny>, usize) =
        tables.call_method1("prepare", (frame,))?.extract()?;
    let loan = Loan::of_bytes(lend(size)?);
    tables.call_method1("write", (table, loan.view(py)?))?;
    Ok(loan)
}

pub fn read<'py>(received: Received<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    let py = received.py();
    Parts::read_as(received.message, Kind::Table).or_raise(py)?;
    let arguments = (received.buffer_for_arrays()?, received.message.is_trusted());
    modules::tables(py)?.call_method1("read", arguments)
}
