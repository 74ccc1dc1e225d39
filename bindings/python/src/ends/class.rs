//! What the class of every end has.

use std::time::Duration;

use nearwire::{Address, embed};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::handle::timeout::seconds;

/// Makes one attempt to open an end, for `nearwire.aio`, which has tried for `waited` seconds.
/// `None` if the other side is not there yet.
pub fn try_open<T: Send>(
    py: Python<'_>,
    address: &str,
    waited: f64,
    open: impl FnOnce(Address) -> nearwire::Result<T> + Send,
) -> PyResult<Option<T>> {
    let waited = seconds(Some(waited))?.unwrap_or(Duration::MAX);
    py.detach(|| embed::try_open(address, waited, open)).or_raise(py)
}

/// Declares the class `$end` around the library's type of that name, which must be an
/// [`End`](crate::handle::end::End). `$open` is the function that opens one by its address.
macro_rules! end_class {
    ($(#[$doc:meta])* $end:ident, $open:path) => {
        $(#[$doc])*
        #[pyclass(frozen, weakref, module = "nearwire")]
        pub struct $end(pub $crate::handle::closing::OwnedHandle<nearwire::$end>);

        impl $end {
            pub fn new(end: nearwire::$end, peer: $crate::handle::local_peer::LocalPeer) -> Self {
                Self($crate::handle::closing::OwnedHandle::new(end, peer))
            }

            fn named(end: nearwire::$end) -> Self {
                let peer = $crate::handle::end::End::local_peer(&end);
                Self::new(end, peer).with_name(true)
            }

            fn with_name(self, is_named: bool) -> Self {
                self.0.is_named.store(is_named, std::sync::atomic::Ordering::Relaxed);
                self
            }

            fn is_named(&self) -> bool {
                self.0.is_named.load(std::sync::atomic::Ordering::Relaxed)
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
                let end = $crate::ends::class::try_open(class.py(), address, waited, $open)?;
                Ok(end.map(Self::named))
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
                let settled = self.0.copied.close(py);
                let ending = $crate::handle::shared::Ending::of($crate::outcome::Outcome::Done);
                self.0.close(py, ending).and(settled)
            }

            /// Moves the end to a new object for `nearwire.aio`, and leaves this one closed.
            fn _take_over(&self, py: Python<'_>) -> PyResult<Self> {
                Ok(Self::new(self.0.take_end(py)?, self.0.local_peer.clone()).with_name(self.is_named()))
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
                    true => $crate::jobs::unsettled::leave_block(self.0.number, error),
                    false => Ok(()),
                };
                let settled = settled.and(self.0.copied.leave_block(error));
                self.0.close_block(error).and(settled)
            }

            /// Whether another process can open an end that stands for this one.
            #[getter]
            fn _can_reopen(&self) -> bool {
                let is_right_kind = <nearwire::$end as $crate::handle::end::End>::CAN_REOPEN;
                is_right_kind && self.is_named() && !self.0.is_closed()
            }

            #[getter]
            fn _is_inherited(&self) -> bool {
                self.0.is_inherited()
            }

            /// A named `Sender`, `Publisher` or `Client` is pickled as its address, and opens again.
            fn __reduce__<'py>(
                &self,
                py: Python<'py>,
            ) -> PyResult<(Bound<'py, pyo3::types::PyType>, (&str,))> {
                if self._can_reopen() {
                    return Ok((py.get_type::<Self>(), (self.address(),)));
                }
                let cause = "only an open Sender, Publisher or Client that was made from an address \
                             can be pickled; for any other end, open its address in the other process";
                Err(pyo3::exceptions::PyTypeError::new_err(cause))
            }

            fn __repr__(&self) -> String {
                let state = if self.0.is_closed() { " closed" } else { "" };
                format!("<nearwire.{} {:?}{state}>", stringify!($end), self.0.address.redacted())
            }
        }
    };
}
pub(crate) use end_class;
