//! The messages of one `send_batch`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PySequence};

use crate::interpreter::buffer::{to_bytes, with_bytes};
use crate::interpreter::threads;

/// Messages that can be read without the GIL, and how many of them have been sent. `nearwire.aio`
/// keeps one across its attempts.
#[pyclass(frozen, name = "_Batch", module = "nearwire._native")]
pub struct Batch {
    messages: Vec<PyBackedBytes>,
    sent: AtomicUsize,
}

#[pymethods]
impl Batch {
    /// Takes a sequence of buffers. Any but `bytes` are copied, since they could change.
    ///
    /// An iterator is refused: one over jobs would finish each before it had been sent on.
    #[new]
    pub fn new(messages: &Bound<'_, PyAny>) -> PyResult<Self> {
        threads::allow_exit();
        let freeze = |buffer: Bound<'_, PyAny>| {
            let bytes = match buffer.cast_exact::<PyBytes>() {
                Ok(bytes) => bytes.clone(),
                Err(_) => with_bytes(&buffer, |bytes| to_bytes(buffer.py(), bytes))?,
            };
            Ok(PyBackedBytes::from(bytes))
        };
        let buffers = messages.cast::<PySequence>()?.try_iter()?;
        let messages = buffers.map(|buffer| freeze(buffer?)).collect::<PyResult<_>>()?;
        Ok(Self { messages, sent: AtomicUsize::new(0) })
    }

    #[getter]
    pub fn sent(&self) -> usize {
        self.sent.load(Relaxed)
    }
}

impl Batch {
    /// Gives `send` the messages, and the count of those that have been sent for it to add to.
    pub fn resume<T>(&self, send: impl FnOnce(&[PyBackedBytes], &mut usize) -> T) -> T {
        let mut sent = self.sent();
        let result = send(&self.messages, &mut sent);
        self.sent.store(sent, Relaxed);
        result
    }
}
