//! The package's Python modules that the native half calls. Each is imported on first use.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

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
module!(settling);
module!(signals);
