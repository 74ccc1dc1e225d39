//! What the class of every end has.

/// Declares the class `$end` around the library's type of that name, which must be an
/// [`End`](crate::handle::End). `$open` makes one of an address.
macro_rules! end {
    ($(#[$doc:meta])* $end:ident, $open:path) => {
        $(#[$doc])*
        #[pyclass(frozen, weakref, module = "nearwire")]
        pub struct $end(pub $crate::handle::OwnedHandle<nearwire::$end>);

        impl $end {
            pub fn new(end: nearwire::$end, link: $crate::link::Link) -> Self {
                Self($crate::handle::OwnedHandle::new(end, link))
            }

            fn named(end: nearwire::$end) -> Self {
                let link = $crate::handle::End::link(&end);
                Self::new(end, link)
            }
        }

        #[pymethods]
        impl $end {
            #[new]
            pub fn open(py: Python<'_>, address: &str) -> PyResult<Self> {
                $crate::signals::blocking(py, || $open(address)).map(Self::named)
            }

            #[classmethod]
            fn _try_open(
                class: &Bound<'_, pyo3::types::PyType>,
                address: &str,
                waited: f64,
            ) -> PyResult<Option<Self>> {
                Ok($crate::open::attempt(class.py(), address, waited, $open)?.map(Self::named))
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

            /// Closes this end, and raises if that loses a message. A call that is blocked in it
            /// raises `Closed`.
            fn close(&self, py: Python<'_>) -> PyResult<()> {
                self.0.close(py, $crate::handle::Ending::of($crate::outcome::Outcome::Done))
            }

            fn _take_over(&self, py: Python<'_>) -> PyResult<Self> {
                Ok(Self::new(self.0.detach(py)?, self.0.link.clone()))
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
                let settled = match self.0.needs_settling {
                    true => $crate::unsettled::leave_block(self.0.number, error),
                    false => Ok(()),
                };
                self.0.close_block(error).and(settled)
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
