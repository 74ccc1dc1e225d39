//! The package's Python modules that the native half calls. Each is imported on first use.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};

use super::threads;

macro_rules! module {
    ($name:ident) => {
        pub fn $name(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
            static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
            threads::allow_exit();
            let import = || py.import(concat!("nearwire._", stringify!($name))).map(Bound::unbind);
            Ok(MODULE.get_or_try_init(py, import)?.bind(py))
        }
    };
}

module!(arrays);
module!(control_flow);
module!(errors);
module!(frames);
module!(meta);
module!(settling);
module!(signals);
module!(tables);

/// Whether the program has imported a module.
pub fn is_imported(name: &Bound<'_, PyString>) -> PyResult<bool> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    MODULES.import(name.py(), "sys", "modules")?.contains(name)
}
