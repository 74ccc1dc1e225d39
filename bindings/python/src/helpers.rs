//! The parts of the package that are written in Python, and that this half calls.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::threads;

macro_rules! helper {
    ($name:ident, $module:literal) => {
        pub fn $name(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
            static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
            threads::allow_exit();
            let module = MODULE.get_or_try_init(py, || py.import($module).map(Bound::unbind))?;
            Ok(module.bind(py))
        }
    };
}

helper!(arrays, "nearwire._arrays");
helper!(errors, "nearwire._errors");
helper!(flow, "nearwire._flow");
helper!(holders, "nearwire._holders");
helper!(signals, "nearwire._signals");
helper!(variables, "nearwire._variables");
