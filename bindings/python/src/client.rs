//! The calling side of request and reply.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nearwire::Address;
use nearwire::embed::Calls;
use pyo3::prelude::*;

use crate::array::{self, lends};
use crate::buffer::with_bytes;
use crate::end::end;
use crate::handle::{AT_ONCE, End, seconds};
use crate::loan::{Loan, offer};
use crate::message::Message;
use crate::sinks::Alarm;

impl End for nearwire::Client {
    fn address(&self) -> &Address {
        self.address()
    }
}

end! {
    /// Calls a `Server`: directly, through a broker, or on NATS. Threads that share one take turns.
    Client, nearwire::Client::open
}
lends!(Client);

impl Client {
    fn lend(&self, py: Python<'_>, size: usize) -> PyResult<nearwire::Loan> {
        self.0.wait(py, None, |client, _| client.loan(size))
    }
}

/// Nobody will get the number of a call that started as a signal handler raised.
fn give_up(client: &mut nearwire::Client, started: nearwire::Result<u64>) {
    started.into_iter().for_each(|call| client.give_up(call));
}

#[pymethods]
impl Client {
    /// Sends any buffer, and waits for the reply. After a timeout the server may still act.
    #[pyo3(signature = (data, timeout=None))]
    fn call(&self, data: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Message> {
        let reply = with_bytes(data, |bytes| {
            self.0
                .wait(data.py(), seconds(timeout)?, |client, left| client.call_within(bytes, left))
        });
        reply.map(Message::from)
    }

    /// Like `call`, with a loan.
    #[pyo3(signature = (loan, timeout=None))]
    fn call_loan(&self, py: Python<'_>, loan: &Loan, timeout: Option<f64>) -> PyResult<Message> {
        let reply = loan.spend(|loan| {
            self.0.wait(py, seconds(timeout)?, |client, left| {
                offer(loan, |loan| client.call_loan_within(loan, left))?
            })
        });
        reply.map(Message::from)
    }

    /// Like `call`, with a copy of an array.
    #[pyo3(signature = (array, timeout=None))]
    fn call_array(&self, array: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Message> {
        let (py, limit, start) = (array.py(), seconds(timeout)?, std::time::Instant::now());
        let lend = |size| self.0.wait(py, limit, |client, left| client.loan_within(size, left));
        let loan = array::copy(array, lend)?;
        self.call_loan(py, &loan, timeout.map(|timeout| timeout - start.elapsed().as_secs_f64()))
    }

    /// Sends a request without waiting for its reply, and gives the number of the call.
    #[pyo3(signature = (data, timeout=None))]
    fn start(&self, data: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<u64> {
        with_bytes(data, |bytes| {
            let start = |client: &mut nearwire::Client, left| client.start_within(bytes, left);
            self.0.wait_or_undo(data.py(), seconds(timeout)?, start, give_up)
        })
    }

    /// Like `start`, with a loan.
    #[pyo3(signature = (loan, timeout=None))]
    fn start_loan(&self, py: Python<'_>, loan: &Loan, timeout: Option<f64>) -> PyResult<u64> {
        loan.spend(|loan| {
            let start = |client: &mut nearwire::Client, left| {
                offer(loan, |loan| client.start_loan_within(loan, left))
            };
            self.0.wait_or_undo(py, seconds(timeout)?, start, give_up)
        })
    }

    /// Waits for the reply to a call, which ends it. After a timeout it stays open.
    #[pyo3(signature = (call, timeout=None))]
    fn wait(&self, py: Python<'_>, call: u64, timeout: Option<f64>) -> PyResult<Message> {
        let reply = self.0.wait_or_undo(
            py,
            seconds(timeout)?,
            |client, left| client.wait_within(call, left),
            |client, answer| client.put_back(call, answer),
        );
        reply.map(Message::from)
    }

    /// Waits for a call for which `wait` returns at once. `None` if no call is open.
    #[pyo3(signature = (timeout=None))]
    fn wait_any(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<u64>> {
        self.0.wait(py, seconds(timeout)?, Calls::wait_any_within)
    }

    /// A call for which `wait` returns at once, or `None`.
    fn try_wait_any(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        Ok(self.0.attempt(py, AT_ONCE, |client, _| client.answered(), |_, _| ())?.flatten())
    }

    /// Ends a call and discards its reply. The server is not told.
    fn cancel(&self, py: Python<'_>, call: u64) -> PyResult<()> {
        self.0.wait(py, None, |client, _| {
            client.give_up(call);
            Ok(())
        })
    }

    /// A descriptor for `select` or an event loop. It is readable until `try_wait_any` gives
    /// `None`, and again when that may have changed.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        self.0.descriptor(py, |client| client.descriptor().map(|fd| fd.as_raw_fd()))
    }

    fn _await_server(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        self.0
            .wait(py, seconds(Some(timeout))?, |client, left| client.loan_within(0, left).map(drop))
    }

    fn _copy_array(&self, py: Python<'_>, array: &Bound<'_, PyAny>) -> PyResult<Loan> {
        array::copy(array, |size| self.lend(py, size))
    }

    fn _set_alarm(&self, py: Python<'_>, alarm: &Alarm, waited: f64) -> PyResult<bool> {
        let waited = seconds(Some(waited))?.unwrap_or(Duration::MAX);
        self.0.wait(py, None, |client, _| client.set_alarm(&mut alarm.alarm.lock(), waited))
    }
}
