//! What the class of every end has.

/// Declares the class `$end` around the library's type of that name. `$open` makes one of an
/// address, and `$counts` gives what [`End::counts`](crate::handle::End::counts) does.
macro_rules! end {
    ($(#[$doc:meta])* $end:ident, $open:path $(, $counts:expr)?) => {
        $(#[$doc])*
        #[pyclass(frozen, weakref, module = "nearwire")]
        pub struct $end(pub $crate::handle::Handle<nearwire::$end>);

        impl $crate::handle::End for nearwire::$end {
            fn address(&self) -> &nearwire::Address {
                nearwire::$end::address(self)
            }

            $(fn counts(&self) -> [u64; 2] {
                let counts: fn(&Self) -> [u64; 2] = $counts;
                counts(self)
            })?
        }

        impl From<nearwire::$end> for $end {
            fn from(end: nearwire::$end) -> Self {
                Self($crate::handle::Handle::new(end))
            }
        }

        #[pymethods]
        impl $end {
            #[new]
            pub fn open(py: Python<'_>, address: &str) -> PyResult<Self> {
                $crate::handle::blocking(py, || $open(address).map(Self::from))
            }

            #[classmethod]
            fn _try_open(
                class: &Bound<'_, pyo3::types::PyType>,
                address: &str,
                waited: f64,
            ) -> PyResult<Option<Self>> {
                Ok($crate::open::attempt(class.py(), address, waited, $open)?.map(Self::from))
            }

            /// The address that this end was opened with. For port 0, it has the real port.
            #[getter]
            fn address(&self) -> &str {
                self.0.address.as_ref()
            }

            /// Whether `close` has been called.
            #[getter]
            fn closed(&self) -> bool {
                self.0.is_closed()
            }

            /// Closes this end. A call that is blocked in it raises `Closed`.
            fn close(&self, py: Python<'_>) -> PyResult<()> {
                self.0.close(py, true)
            }

            fn _close_now(&self, py: Python<'_>) -> PyResult<()> {
                self.0.close(py, false)
            }

            fn _take_over(&self, py: Python<'_>) -> PyResult<Self> {
                self.0.detach(py).map(Self::from)
            }

            fn __enter__(this: Py<Self>) -> Py<Self> {
                this
            }

            #[pyo3(signature = (_kind, error, _traceback, /))]
            fn __exit__(
                &self,
                _kind: &Bound<'_, PyAny>,
                error: &Bound<'_, PyAny>,
                _traceback: &Bound<'_, PyAny>,
            ) -> PyResult<()> {
                let is_ctrl_c = error.is_instance_of::<pyo3::exceptions::PyKeyboardInterrupt>();
                self.0.close(error.py(), !is_ctrl_c)
            }

            fn __reduce__(&self) -> PyResult<()> {
                let cause = "an end cannot be pickled; open its address in the other process";
                Err(pyo3::exceptions::PyTypeError::new_err(cause))
            }

            fn __repr__(&self) -> String {
                let state = if self.0.is_closed() { " closed" } else { "" };
                format!("<nearwire.{} {:?}{state}>", stringify!($end), self.0.address.redacted())
            }
        }
    };
}
pub(crate) use end;
