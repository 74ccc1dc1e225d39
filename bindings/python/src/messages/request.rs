//! The serving side of one call.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use nearwire::embed;
use pyo3::prelude::*;

use super::array_loans::loan_methods;
use super::bytes_like::acts_as_bytes;
use super::content::Content;
use super::decoding::decodes;
use super::loan::Loan;
use super::parts::Packed;
use crate::error::OrRaise;
use crate::handle::shared::Handle;
use crate::interpreter::buffer::with_bytes;
use crate::jobs::unsettled::Unsettled;
use crate::outcome::Outcome;
use crate::signals::blocking;

/// A call that waits for its answer: a read-only buffer.
///
/// The call fails with `Unanswered` if the request is dropped, or leaves its `with`, without one.
/// An exception that leaves the `with` rejects it, with the exception's type and text.
#[pyclass(frozen, module = "nearwire")]
pub struct Request {
    received: ManuallyDrop<nearwire::Request>,
    unsettled: Unsettled,
}

impl Drop for Request {
    fn drop(&mut self) {
        self.unsettled.settle();
        // SAFETY: the field is not used again.
        let mut request = Some(unsafe { ManuallyDrop::take(&mut self.received) });
        // A request from a broker or NATS can block when it is dropped. So its call is failed without
        // waiting, and the rest is done without the GIL.
        if let Some(remote) = request.as_ref().filter(|request| embed::may_wait(request)) {
            embed::without_waiting(|| remote.dismiss());
            Python::try_attach(|py| py.detach(|| request = None));
        }
    }
}

acts_as_bytes!(Request);
decodes!(Request);
loan_methods!(Request);

impl Request {
    pub fn taken(received: nearwire::Request, server: &Handle<nearwire::Server>) -> Self {
        Self { received: ManuallyDrop::new(received), unsettled: Unsettled::new(server.number) }
    }

    fn message(&self) -> &nearwire::Message {
        self.received.message()
    }

    fn reply_with(&self, content: Content<'_, '_>) -> PyResult<()> {
        let py = content.py();
        match content.pack(|size| self.lend(py, size))? {
            Packed::Short(bytes) => self.reply(py, &bytes),
            Packed::Lent(loan) => self.reply_loan(py, &loan),
        }
    }

    fn lend(&self, py: Python<'_>, size: usize) -> PyResult<nearwire::Loan> {
        py.detach(|| self.received.loan(size)).or_raise(py)
    }

    /// An answer that cannot be sent fails the call, so the request is settled either way.
    fn answer(
        &self,
        py: Python<'_>,
        answer: impl FnOnce(&nearwire::Request) -> nearwire::Result<()> + Send,
    ) -> PyResult<()> {
        self.unsettled.settle();
        blocking(py, || answer(&self.received))
    }

    /// Fails the call unless it has been answered.
    fn fail(&self, py: Python<'_>, reason: Option<&str>) {
        if !self.unsettled.settle() {
            return;
        }
        let fail = || match reason {
            // If the rejection cannot be sent, the library fails the call with that error instead.
            Some(reason) => drop(self.received.reject(reason)),
            None => self.received.dismiss(),
        };
        py.detach(|| embed::without_waiting(fail));
    }
}

/// An exception's type and text, as in the last line of its traceback.
fn describe(error: &Bound<'_, PyAny>) -> PyResult<String> {
    let kind = error.get_type().name()?;
    let text = error.str().map(|text| text.to_string_lossy().into_owned()).unwrap_or_default();
    Ok(if text.is_empty() { kind.to_string() } else { format!("{kind}: {text}") })
}

#[pymethods]
impl Request {
    /// Answers the call with any buffer.
    fn reply(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<()> {
        with_bytes(data, |bytes| self.answer(py, |request| request.reply(bytes)))
    }

    /// Answers the call with a loan.
    fn reply_loan(&self, py: Python<'_>, loan: &Loan) -> PyResult<()> {
        loan.with_exclusive(|loan| {
            self.answer(py, |request| loan.take().map_or(Ok(()), |loan| request.reply_loan(loan)))
        })
    }

    /// Answers the call with several buffers.
    fn reply_parts(&self, parts: &Bound<'_, PyAny>) -> PyResult<()> {
        self.reply_with(Content::Parts(parts))
    }

    /// Answers the call with a copy of an array or a tensor.
    fn reply_array(&self, array: &Bound<'_, PyAny>) -> PyResult<()> {
        self.reply_with(Content::Array(array))
    }

    /// Answers the call with arrays by name and their metadata.
    #[pyo3(signature = (arrays, meta=None))]
    fn reply_arrays(
        &self,
        arrays: &Bound<'_, PyAny>,
        meta: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        self.reply_with(Content::Arrays(arrays, meta))
    }

    /// Answers the call with anything that pickles.
    fn reply_object(&self, value: &Bound<'_, PyAny>) -> PyResult<()> {
        self.reply_with(Content::Object(value))
    }

    /// Answers the call with a table.
    fn reply_table(&self, table: &Bound<'_, PyAny>) -> PyResult<()> {
        self.reply_with(Content::Table(table))
    }

    /// Fails the call with `Rejected` and the first 4 KiB of `reason`.
    fn reject(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.answer(py, |request| request.reject(reason))
    }

    /// Fails the call with `Unanswered`, as dropping the request would, unless it has an answer.
    fn dismiss(&self, py: Python<'_>) {
        self.fail(py, None);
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
    ) {
        let has_failed = Outcome::of(error) == Outcome::Failed;
        let reason = if has_failed { describe(error).ok() } else { None };
        self.fail(error.py(), reason.as_deref());
    }
}
