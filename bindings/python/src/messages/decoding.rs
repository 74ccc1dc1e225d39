//! What messages and requests share besides their bytes: what they hold, and where they came from.

/// Gives a class these attributes. Its method `message` gives the library's message.
macro_rules! decodes {
    ($class:ident) => {
        const _: () = {
            use pyo3::types::{PyDict, PyList};
            use $crate::interpreter::dlpack::{CPU, Device};
            use $crate::messages::peer::Peer;
            use $crate::messages::private_bytes::Received;
            use $crate::messages::{array, object, parts, table};

            fn received<'a, 'py>(this: &'a Bound<'py, $class>) -> Received<'a, 'py> {
                Received { object: this.as_any(), message: this.get().message() }
            }

            #[pymethods]
            impl $class {
                /// The read-only buffers that were sent with `send_parts`. They are no copies.
                #[getter]
                fn parts<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyList>> {
                    received(this).decode(parts::read)
                }

                /// The read-only array that was sent with `send_array` or `loan_array`. It is no copy.
                #[getter]
                pub fn array<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
                    received(this).decode(array::read)
                }

                /// The read-only arrays that were sent with `send_arrays` or `loan_arrays`, by name.
                /// They are no copies. One of a type that NumPy lacks is a `Tensor`.
                #[getter]
                fn arrays<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyDict>> {
                    received(this).decode(array::read_named)
                }

                /// The metadata that was sent with those arrays, or `None`.
                #[getter]
                fn meta<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
                    received(this).decode(array::read_meta)
                }

                /// Unpickles what was sent with `send_object`, which runs code. It raises
                /// `PermissionDenied` unless the message `is_trusted`.
                #[getter]
                pub fn object<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
                    received(this).decode(object::read)
                }

                /// The `pyarrow.Table` that was sent with `send_table`. It is no copy.
                #[getter]
                fn table<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
                    received(this).decode(table::read)
                }

                /// The end that sent it. `None` on a scheme without connections, unless that end
                /// has `?stamp`.
                #[getter]
                fn sender(&self) -> Option<Peer> {
                    self.message().sender().map(Peer)
                }

                /// How many messages its `sender` had sent before it.
                #[getter]
                fn sequence(&self) -> Option<u64> {
                    self.message().sequence()
                }

                /// When it was sent, as by `time.time()`, if its sender has `?stamp`.
                #[getter]
                fn time(&self) -> Option<f64> {
                    let since_1970 = self.message().time()?.duration_since(std::time::UNIX_EPOCH);
                    Some(since_1970.ok()?.as_secs_f64())
                }

                /// The subject that it was sent to, on nats://.
                #[getter]
                fn subject(&self) -> Option<&str> {
                    self.message().subject()
                }

                /// False if it may have come from the network or from another user, unless the
                /// address has `?trust`.
                #[getter]
                fn is_trusted(&self) -> bool {
                    self.message().is_trusted()
                }

                #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
                fn __dlpack__<'py>(
                    this: &Bound<'py, Self>,
                    stream: Option<i64>,
                    max_version: Option<(u32, u32)>,
                    dl_device: Option<Device>,
                    copy: Option<bool>,
                ) -> PyResult<Bound<'py, PyAny>> {
                    let tensor = received(this).decode(array::read_tensor)?;
                    tensor.__dlpack__(this.py(), stream, max_version, dl_device, copy)
                }

                fn __dlpack_device__(&self) -> Device {
                    CPU
                }
            }
        };
    };
}
pub(crate) use decodes;
