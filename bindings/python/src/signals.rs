//! Lets Ctrl-C and other signals end a call that has released the GIL.

use nearwire::Result;
use nearwire::embed::interruptible;
use pyo3::prelude::*;

use crate::error::raise;
use crate::threads;

/// Runs Python's signal handlers from inside a wait, and keeps what one of them raises.
#[derive(Default)]
pub struct Signals(pub Option<PyErr>);

impl Signals {
    pub fn have_raised(&mut self) -> bool {
        if self.0.is_none() && threads::is_main() {
            self.0 = Python::try_attach(|py| py.check_signals().err()).flatten();
        }
        self.0.is_some()
    }
}

/// Makes a call that needs no handle. What it gives is dropped if a signal handler raises.
pub fn blocking<T: Send>(py: Python<'_>, call: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    threads::allow_exit();
    let mut signals = Signals::default();
    let result = py.detach(|| interruptible(|| signals.have_raised(), call));
    signals.0.map_or_else(|| result.map_err(|error| raise(py, error)), Err)
}
