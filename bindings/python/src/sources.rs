//! The ends that things come out of.

use std::os::fd::{AsRawFd, RawFd};

use nearwire::embed::Source;
use nearwire::{Address, Scheme};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::end::end;
use crate::error::{OrRaise, is_close};
use crate::handle::{AT_ONCE, End, Handle, seconds};
use crate::link::{Link, Side};
use crate::loops::{Loop, Looped};
use crate::message::Message;
use crate::open::{Pair, Token, pair};
use crate::request::Request;
use crate::{catching, exit, helpers, unsettled};

#[inline(never)]
fn take_slowly<E: End + Source>(
    py: Python<'_>,
    handle: &Handle<E>,
    timeout: Option<f64>,
) -> PyResult<E::Item> {
    match handle.needs_settling {
        true => unsettled::take(py, handle, seconds(timeout)?),
        false => handle.wait_or_undo(py, seconds(timeout)?, E::take, E::put_back),
    }
}

fn try_take<E: End + Source>(py: Python<'_>, handle: &Handle<E>) -> PyResult<Option<E::Item>> {
    if let Some(taken) = handle.quickly(E::take_ready).flatten() {
        return Ok(Some(taken));
    }
    let taken = handle.attempt(py, AT_ONCE, E::take, E::put_back);
    if handle.needs_settling && !matches!(taken, Ok(Some(_))) && unsettled::_has_unsettled() {
        catching::next_turn(py)?;
    }
    taken
}

/// Gives a class its calls that take an `$item`, which `$wrap` makes of the library's and the
/// handle. If its items need settling, `$looped` is its kind of [`Loop`]. `$begin` sees each item
/// that may be a job.
macro_rules! source {
    ($end:ident, $take:ident, $try_take:ident, $item:ty, $wrap:expr $(, $looped:path $(, $begin:path)?)?) => {
        #[pymethods]
        impl $end {
            /// Waits for the next one. After `timeout` seconds it raises `TimedOut`.
            #[pyo3(signature = (timeout=None))]
            #[inline(always)]
            fn $take(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<$item> {
                // What shared memory already has needs no release of the GIL.
                match self.0.quickly(Source::take_ready) {
                    Some(Some(taken)) => Ok($wrap(taken, &*self.0)),
                    _ => {
                        let item = $wrap(take_slowly(py, &self.0, timeout)?, &*self.0);
                        $($(let item = $begin(item, py)?;)?)?
                        Ok(item)
                    }
                }
            }

            /// Takes the next one if it is there, and otherwise gives `None`.
            fn $try_take(&self, py: Python<'_>) -> PyResult<Option<$item>> {
                let Some(taken) = try_take(py, &self.0)? else { return Ok(None) };
                let item = $wrap(taken, &*self.0);
                $($(let item = $begin(item, py)?;)?)?
                Ok(Some(item))
            }

            /// A descriptor for `select` or an event loop. It is readable until the `try_` call
            /// gives `None`, and again when that may have changed.
            fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
                self.0.descriptor(py, |end| Source::descriptor(end).map(|fd| fd.as_raw_fd()))
            }

            /// The number that its unsettled jobs or requests have, or 0 if it gives neither.
            #[getter]
            fn _source(&self) -> u64 {
                if self.0.needs_settling { self.0.number } else { 0 }
            }

            fn __iter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
                $(if this.get().0.needs_settling {
                    let py = this.py();
                    return Loop::new($looped(this.unbind())).into_bound_py_any(py);
                })?
                Ok(this.into_any())
            }

            #[inline(always)]
            pub fn __next__(&self, py: Python<'_>) -> PyResult<Option<$item>> {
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
                helpers::arrays(py)?;
                Message::array(&Bound::new(py, self.recv(py, timeout)?)?)
            }
        }
    };
}

impl End for nearwire::Receiver {
    fn address(&self) -> &Address {
        self.address()
    }

    fn link(&self) -> Link {
        Link::named(self.address(), Side::Owner)
    }

    fn needs_settling(&self) -> bool {
        self.address().scheme() == Scheme::File
    }

    fn counts(&self) -> [u64; 2] {
        [self.senders() as u64, 0]
    }

    fn close(self) -> nearwire::Result<()> {
        self.close()
    }
}

end! {
    /// The receiving end of a channel, and the owner of its name. Iteration ends at a clean close.
    Receiver, nearwire::Receiver::open
}
source!(Receiver, recv, try_recv, Message, Message::taken, Looped::Jobs, Message::begin_turn);
receives_arrays!(Receiver);

impl Receiver {
    /// The next job of a [`Loop`], which sees for itself how each turn ends.
    pub fn next_of_loop(&self, py: Python<'_>) -> PyResult<Option<Message>> {
        exit::prepare_for_jobs(py)?;
        match unsettled::take(py, &self.0, None) {
            Err(error) if is_close(py, &error) => Ok(None),
            taken => Ok(Some(Message::taken(taken?, &self.0))),
        }
    }
}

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
        self.0.link.split();
        py.detach(|| rx.into_token()).map(Token::receiver).or_raise(py)
    }
}

impl End for nearwire::Subscriber {
    fn address(&self) -> &Address {
        self.address()
    }

    fn counts(&self) -> [u64; 2] {
        [self.publishers() as u64, self.missed()]
    }
}

end! {
    /// Receives from every `Publisher` of a topic. Iteration ends when the last has closed.
    Subscriber, nearwire::Subscriber::open
}
source!(Subscriber, recv, try_recv, Message, Message::taken);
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

impl End for nearwire::Server {
    fn address(&self) -> &Address {
        self.address()
    }

    fn needs_settling(&self) -> bool {
        true
    }

    fn counts(&self) -> [u64; 2] {
        [self.clients() as u64, 0]
    }

    fn close(self) -> nearwire::Result<()> {
        self.close()
    }
}

end! {
    /// The owner of a name that `Client`s call, or with a broker's address, one of its workers.
    Server, nearwire::Server::open
}
source!(Server, recv, try_recv, Request, Request::taken, Looped::Requests);

#[pymethods]
impl Server {
    /// How many clients were connected during the last call.
    #[getter]
    fn clients(&self) -> u64 {
        self.0.counts()[0]
    }
}

impl End for nearwire::Listener {
    fn address(&self) -> &Address {
        self.address()
    }

    fn link(&self) -> Link {
        Link::named(self.address(), Side::Owner)
    }

    fn close(self) -> nearwire::Result<()> {
        self.close()
    }
}

fn accepted(ends: (nearwire::Sender, nearwire::Receiver), by: &Handle<nearwire::Listener>) -> Pair {
    pair(ends, by.link.clone())
}

end! {
    /// The owner of a name that others `connect` to.
    Listener, nearwire::listen
}
source!(Listener, accept, try_accept, Pair, accepted);
