//! The ends that things come out of.

use std::os::fd::{AsRawFd, RawFd};

use nearwire::embed::Source;
use pyo3::prelude::*;

use crate::array;
use crate::end::end;
use crate::error::OrRaise;
use crate::handle::{AT_ONCE, End, Handle, seconds};
use crate::message::{Message, Request};
use crate::open::{Pair, Token, pair};

#[inline(never)]
fn take_slowly<E: End + Source>(
    py: Python<'_>,
    handle: &Handle<E>,
    timeout: Option<f64>,
) -> PyResult<E::Item> {
    handle.wait_or_undo(py, seconds(timeout)?, E::take, E::put_back)
}

fn try_take<E: End + Source>(py: Python<'_>, handle: &Handle<E>) -> PyResult<Option<E::Item>> {
    match handle.quickly(E::take_ready).flatten() {
        None => handle.attempt(py, |end| end.take(AT_ONCE), E::put_back),
        taken => Ok(taken),
    }
}

fn is_close(py: Python<'_>, error: &PyErr) -> bool {
    let closed = py.import("nearwire._errors").and_then(|errors| errors.getattr("Closed"));
    closed.is_ok_and(|closed| error.is_instance(py, &closed))
}

macro_rules! source {
    ($end:ident, $take:ident, $try_take:ident, $item:ty, $wrap:expr) => {
        #[pymethods]
        impl $end {
            /// Waits for the next one. After `timeout` seconds it raises `TimedOut`.
            #[pyo3(signature = (timeout=None))]
            #[inline(always)]
            fn $take(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<$item> {
                // What shared memory already has needs no release of the GIL.
                match self.0.quickly(Source::take_ready) {
                    Some(Some(taken)) => Ok($wrap(taken)),
                    _ => take_slowly(py, &self.0, timeout).map($wrap),
                }
            }

            /// Takes the next one if it is there, and otherwise gives `None`.
            fn $try_take(&self, py: Python<'_>) -> PyResult<Option<$item>> {
                Ok(try_take(py, &self.0)?.map($wrap))
            }

            /// A descriptor for `select` or an event loop. It is readable until the `try_` call
            /// gives `None`, and again when that may have changed.
            fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
                self.0.descriptor(py, |end| Source::descriptor(end).map(|fd| fd.as_raw_fd()))
            }

            fn __iter__(this: Py<Self>) -> Py<Self> {
                this
            }

            fn __next__(&self, py: Python<'_>) -> PyResult<Option<$item>> {
                match self.$take(py, None) {
                    Err(error) if is_close(py, &error) => Ok(None),
                    taken => taken.map(Some),
                }
            }
        }
    };
}

macro_rules! receives_arrays {
    ($end:ident) => {
        #[pymethods]
        impl $end {
            /// Receives a read-only array, without a copy. If the message is no array, the
            /// exception has it as `message`.
            #[pyo3(signature = (timeout=None))]
            fn recv_array<'py>(
                &self,
                py: Python<'py>,
                timeout: Option<f64>,
            ) -> PyResult<Bound<'py, PyAny>> {
                // A missing NumPy must not cost a message.
                array::helpers(py)?;
                Message::array(&Bound::new(py, self.recv(py, timeout)?)?)
            }
        }
    };
}

end! {
    /// The receiving end of a channel, and the owner of its name. Iteration ends at a clean close.
    Receiver, nearwire::Receiver::open, |rx| [rx.senders() as u64, 0]
}
source!(Receiver, recv, try_recv, Message, Message::from);
receives_arrays!(Receiver);

#[pymethods]
impl Receiver {
    /// How many senders were connected during the last call.
    #[getter]
    fn senders(&self) -> u64 {
        self.0.counts()[0]
    }

    /// Turns this end into a token that can cross a fork. It must not own a name.
    fn into_token(&self, py: Python<'_>) -> PyResult<Token> {
        let rx = self.0.detach(py)?;
        py.detach(|| rx.into_token()).map(Token::receiver).or_raise(py)
    }
}

end! {
    /// Receives from every `Publisher` of a topic. Iteration ends when the last has closed.
    Subscriber, nearwire::Subscriber::open, |end| [end.publishers() as u64, end.missed()]
}
source!(Subscriber, recv, try_recv, Message, Message::from);
receives_arrays!(Subscriber);

#[pymethods]
impl Subscriber {
    /// How many publishers were connected during the last call.
    #[getter]
    fn publishers(&self) -> u64 {
        self.0.counts()[0]
    }

    /// How many messages were lost before the last receive, from all publishers together.
    #[getter]
    fn missed(&self) -> u64 {
        self.0.counts()[1]
    }
}

end! {
    /// The owner of a name that `Client`s call, or with a broker's address, one of its workers.
    Server, nearwire::Server::open, |server| [server.clients() as u64, 0]
}
source!(Server, recv, try_recv, Request, Request::from);

#[pymethods]
impl Server {
    /// How many clients were connected during the last call.
    #[getter]
    fn clients(&self) -> u64 {
        self.0.counts()[0]
    }
}

end! {
    /// The owner of a name that others `connect` to.
    Listener, nearwire::listen
}
source!(Listener, accept, try_accept, Pair, pair);
