//! Lets Ctrl-C and other signals end a call that has released the GIL.

use nearwire::Result;
use nearwire::embed::interruptible;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::interpreter::threads;

/// Runs Python's signal handlers from inside a wait.
#[derive(Default)]
pub struct Signals {
    /// What a handler has raised. The waiting call must raise it in place of its own result.
    pub raised: Option<PyErr>,
}

impl Signals {
    /// Runs the handlers of pending signals. True if one has raised, now or earlier.
    pub fn run_handlers(&mut self) -> bool {
        if self.raised.is_none() && threads::is_main() {
            self.raised = Python::try_attach(|py| py.check_signals().err()).flatten();
        }
        self.raised.is_some()
    }
}

/// Makes a call that uses no shared end, without the GIL. If a signal handler raises, the call's
/// result is dropped.
pub fn blocking<T: Send>(py: Python<'_>, call: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    threads::allow_exit();
    let mut signals = Signals::default();
    let result = py.detach(|| interruptible(|| signals.run_handlers(), call));
    match signals.raised {
        Some(raised) => Err(raised),
        None => result.or_raise(py),
    }
}
