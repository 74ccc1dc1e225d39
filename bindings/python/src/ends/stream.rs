//! The library's byte streams, which `nearwire.io` makes into file objects.

use std::io::{self, BufRead, Write};
use std::time::Duration;

use nearwire::embed::without_waiting;
use nearwire::{Address, Result};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use super::receiving::Receiver;
use super::sending::Sender;
use crate::error::{self, OrRaise};
use crate::handle::closing::OwnedHandle;
use crate::handle::end::End;
use crate::handle::shared::Ending;
use crate::handle::timeout::seconds;
use crate::interpreter::buffer::{to_bytes, with_bytes};
use crate::outcome::Outcome;

/// One of the library's streams.
struct Stream<S> {
    inner: S,
    address: Address,
    /// The limit on each wait for room or for bytes.
    timeout: Option<Duration>,
}

fn library_error(error: io::Error) -> nearwire::Error {
    error.downcast().expect("every error of a stream wraps one of the library's")
}

type WriteStream = Stream<nearwire::io::Writer>;
type ReadStream = Stream<nearwire::io::Reader>;

impl WriteStream {
    fn call<T>(
        &mut self,
        call: impl FnOnce(&mut nearwire::io::Writer) -> io::Result<T>,
    ) -> Result<T> {
        self.inner.set_timeout(self.timeout);
        call(&mut self.inner).map_err(library_error)
    }
}

impl End for WriteStream {
    const IS_SINK: bool = true;
    const MUST_BE_CLOSED: bool = true;

    fn address(&self) -> &Address {
        &self.address
    }

    fn close(mut self) -> Result<()> {
        self.call(nearwire::io::Writer::end)?;
        self.inner.finish().map_err(library_error)
    }

    /// The stopped call has not written all its bytes, so the stream must not end as complete.
    fn close_after_stop(self) -> Result<()> {
        without_waiting(|| self.inner.abort());
        Ok(())
    }

    fn abort(self) {
        self.inner.abort();
    }
}

impl ReadStream {
    /// Waits until the stream has bytes, without consuming them. False at its end.
    fn wait_for_bytes(&mut self) -> Result<bool> {
        self.inner.set_timeout(self.timeout);
        Ok(!self.inner.fill_buf().map_err(library_error)?.is_empty())
    }
}

impl End for ReadStream {
    fn address(&self) -> &Address {
        &self.address
    }

    fn close(self) -> Result<()> {
        self.inner.into_inner().close()
    }
}

/// Declares the class `$class` around the library's stream of that name, which takes over an `$end`.
macro_rules! stream_class {
    ($class:ident, $name:literal, $end:ident) => {
        #[pyclass(frozen, name = $name, module = "nearwire._native")]
        pub struct $class(OwnedHandle<Stream<nearwire::io::$class>>);

        #[pymethods]
        impl $class {
            #[new]
            fn new(py: Python<'_>, end: &$end, timeout: Option<f64>) -> PyResult<Self> {
                let timeout = seconds(timeout)?;
                let taken = end.0.take_end(py)?;
                let inner = py.detach(|| nearwire::io::$class::new(taken)).or_raise(py)?;
                let stream = Stream { inner, address: end.0.address.clone(), timeout };
                Ok(Self(OwnedHandle::new(stream, end.0.local_peer.clone())))
            }

            fn set_timeout(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
                let timeout = seconds(timeout)?;
                self.0.wait(py, None, |stream, _| {
                    stream.timeout = timeout;
                    Ok(())
                })
            }

            fn watch(&self, py: Python<'_>, pid: u32) -> PyResult<()> {
                self.0.wait(py, None, |stream, _| stream.inner.watch(pid))
            }

            #[getter]
            fn closed(&self) -> bool {
                self.0.is_closed()
            }

            /// Closes as at the end of a `with` block that `error` leaves, which may be `None`.
            fn close(&self, error: &Bound<'_, PyAny>) -> PyResult<()> {
                self.0.close_block(error)
            }
        }
    };
}

stream_class!(Writer, "_Writer", Sender);
stream_class!(Reader, "_Reader", Receiver);

#[pymethods]
impl Writer {
    /// Writes all of a buffer, and gives its length.
    fn write(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<usize> {
        let mut written = 0;
        let result = with_bytes(data, |bytes| {
            self.0.wait(py, None, |stream, _| {
                while written < bytes.len() {
                    written += stream.call(|writer| writer.write(&bytes[written..]))?;
                }
                Ok(written)
            })
        });
        result.map_err(|error| error::with_sent(py, error, written))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.0.wait(py, None, |stream, _| stream.call(Write::flush))
    }

    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py, Ending::of(Outcome::Failed))
    }
}

#[pymethods]
impl Reader {
    /// Waits for more bytes, and appends them to `buffer`. False at the end of the stream.
    ///
    /// They are consumed only once they are in `buffer`, so an exception loses none.
    fn read_more(&self, py: Python<'_>, buffer: &Bound<'_, PyByteArray>) -> PyResult<bool> {
        if !self.0.wait(py, None, |stream, _| stream.wait_for_bytes())? {
            return Ok(false);
        }
        let append = |stream: &mut ReadStream| -> PyResult<()> {
            // The bytes are there, unless another thread has read them. Then the caller tries again.
            stream.inner.set_timeout(Some(Duration::ZERO));
            let bytes = stream.inner.fill_buf().unwrap_or_default();
            buffer.call_method1("extend", (to_bytes(py, bytes)?,))?;
            let count = bytes.len();
            stream.inner.consume(count);
            Ok(())
        };
        self.0.try_with_gil(append).transpose()?;
        Ok(true)
    }

    fn into_inner(&self, py: Python<'_>) -> PyResult<Receiver> {
        let stream = self.0.take_end(py)?;
        let rx = py.detach(|| stream.inner.into_inner());
        Ok(Receiver::new(rx, self.0.local_peer.clone()))
    }
}
