//! The calling side of request and reply.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nearwire::{Address, Call};
use pyo3::prelude::*;

use super::alarm::Alarm;
use super::class::end_class;
use crate::handle::end::End;
use crate::handle::timeout::{AT_ONCE, seconds};
use crate::interpreter::buffer::with_bytes;
use crate::messages::array::Description;
use crate::messages::array_loans;
use crate::messages::loan::{Loan, send_or_keep};
use crate::messages::message::Message;

impl End for nearwire::Client {
    const CAN_REOPEN: bool = true;

    fn address(&self) -> &Address {
        self.address()
    }

    fn close(self) -> nearwire::Result<()> {
        self.close()
    }
}

end_class! {
    /// Calls a `Server`: directly, through a broker, or on NATS. Threads that share one take turns.
    Client, nearwire::Client::open
}

impl Client {
    pub fn lend(
        &self,
        py: Python<'_>,
        size: usize,
        timeout: Option<Duration>,
    ) -> PyResult<nearwire::Loan> {
        self.0.wait(py, timeout, |client, left| client.loan_within(size, left))
    }

    pub fn call_with_loan(
        &self,
        py: Python<'_>,
        loan: &Loan,
        timeout: Option<Duration>,
    ) -> PyResult<Message> {
        let reply = loan.with_exclusive(|loan| {
            self.0.wait(py, timeout, |client, left| {
                send_or_keep(loan, |loan| client.call_loan_within(loan, left))
            })
        });
        reply.map(Message::from)
    }
}

/// Cancels a call that started just as a signal handler raised, since nobody will get its number.
fn cancel_started(client: &mut nearwire::Client, started: nearwire::Result<Call>) {
    if let Ok(call) = started {
        client.cancel(call);
    }
}

#[pymethods]
impl Client {
    /// Sends any buffer, and waits for the reply. After a timeout the server may still act.
    #[pyo3(signature = (data, timeout=None))]
    pub fn call(&self, data: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Message> {
        let (py, timeout) = (data.py(), seconds(timeout)?);
        let reply = with_bytes(data, |bytes| {
            self.0.wait(py, timeout, |client, left| client.call_within(bytes, left))
        });
        reply.map(Message::from)
    }

    /// Like `call`, with a loan.
    #[pyo3(signature = (loan, timeout=None))]
    fn call_loan(&self, py: Python<'_>, loan: &Loan, timeout: Option<f64>) -> PyResult<Message> {
        self.call_with_loan(py, loan, seconds(timeout)?)
    }

    /// Lends `size` bytes to fill in place. Without a server, it waits for one.
    #[pyo3(signature = (size, timeout=None))]
    fn loan(&self, py: Python<'_>, size: usize, timeout: Option<f64>) -> PyResult<Loan> {
        self.lend(py, size, seconds(timeout)?).map(Loan::of_bytes)
    }

    /// Lends an array to fill in place, through `loan.array`.
    #[pyo3(signature = (shape, dtype, timeout=None))]
    fn loan_array(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Loan> {
        let lend = |size| self.lend(shape.py(), size, seconds(timeout)?);
        array_loans::lend_one(shape.py(), Description::of(shape, dtype)?, lend)
    }

    /// Lends arrays to fill in place, through `loan.arrays`. `shapes` has a shape and a dtype for
    /// each name.
    #[pyo3(signature = (shapes, meta=None, timeout=None))]
    fn loan_arrays(
        &self,
        shapes: &Bound<'_, PyAny>,
        meta: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<Loan> {
        let lend = |size| self.lend(shapes.py(), size, seconds(timeout)?);
        array_loans::lend_described(shapes, meta, lend)
    }

    /// Sends a request without waiting for its reply, and gives the number of the call.
    #[pyo3(signature = (data, timeout=None))]
    fn start(&self, data: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<u64> {
        with_bytes(data, |bytes| {
            let start = |client: &mut nearwire::Client, left| client.start_within(bytes, left);
            self.0
                .wait_for_room(data.py(), seconds(timeout)?, start, cancel_started)
                .map(|call| call.0)
        })
    }

    /// Like `start`, but raises `Full` instead of waiting.
    fn try_start(&self, data: &Bound<'_, PyAny>) -> PyResult<u64> {
        self.start(data, Some(0.0))
    }

    /// Like `start`, with a loan.
    #[pyo3(signature = (loan, timeout=None))]
    fn start_loan(&self, py: Python<'_>, loan: &Loan, timeout: Option<f64>) -> PyResult<u64> {
        loan.with_exclusive(|loan| {
            let start = |client: &mut nearwire::Client, left| {
                send_or_keep(loan, |loan| client.start_loan_within(loan, left))
            };
            self.0.wait_for_room(py, seconds(timeout)?, start, cancel_started).map(|call| call.0)
        })
    }

    /// Waits for the reply to a call, which ends it. After a timeout it stays open.
    #[pyo3(signature = (call, timeout=None))]
    fn wait(&self, py: Python<'_>, call: u64, timeout: Option<f64>) -> PyResult<Message> {
        let reply = self.0.wait_or_undo(
            py,
            seconds(timeout)?,
            |client, left| client.wait_within(Call(call), left),
            |client, answer| client.put_back(Call(call), answer),
        );
        reply.map(Message::from)
    }

    /// The reply to a call if it has come, which ends the call. Otherwise `None`.
    fn try_wait(&self, py: Python<'_>, call: u64) -> PyResult<Option<Message>> {
        let reply = self.0.attempt(
            py,
            AT_ONCE,
            |client, left| client.wait_within(Call(call), left),
            |client, answer| client.put_back(Call(call), answer),
        )?;
        Ok(reply.map(Message::from))
    }

    /// Waits for a call for which `wait` returns at once. `None` if no call is open.
    #[pyo3(signature = (timeout=None))]
    fn wait_any(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<u64>> {
        let call = self.0.wait(py, seconds(timeout)?, nearwire::Client::wait_any_within)?;
        Ok(call.map(|call| call.0))
    }

    /// A call for which `wait` returns at once, or `None`.
    fn try_wait_any(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        let call = self.0.attempt(py, AT_ONCE, |client, _| client.try_wait_any(), |_, _| ())?;
        Ok(call.flatten().map(|call| call.0))
    }

    /// Ends a call and discards its reply. The server is not told.
    fn cancel(&self, py: Python<'_>, call: u64) -> PyResult<()> {
        self.0.wait(py, None, |client, _| {
            client.cancel(Call(call));
            Ok(())
        })
    }

    /// A descriptor for `select` or an event loop. It is readable until `try_wait_any` gives
    /// `None`, and again when that may have changed.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.0.descriptor(py, |client| client.descriptor().map(|fd| fd.as_raw_fd()))
    }

    /// Sets `alarm` after a call could not start, and says whether there is a server. `waited` is
    /// how long there has been none.
    fn _set_alarm(&self, py: Python<'_>, alarm: &Alarm, waited: f64) -> PyResult<bool> {
        let waited = seconds(Some(waited))?.unwrap_or(Duration::MAX);
        self.0.wait(py, None, |client, _| client.set_alarm(&mut alarm.alarm.lock(), waited))
    }
}
