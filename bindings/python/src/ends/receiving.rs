//! The ends that receive: `Receiver`, `Subscriber` and `Server`.

use std::time::Duration;

use nearwire::embed::Source;
use nearwire::{Address, Scheme};
use pyo3::prelude::*;

use super::class::end_class;
use super::settling;
use crate::handle::end::End;
use crate::handle::local_peer::{LocalPeer, Side};
use crate::handle::shared::Handle;
use crate::handle::timeout::{AT_ONCE, seconds};
use crate::interpreter::modules;
use crate::jobs::{caught_loops, unsettled};
use crate::messages::message::Message;
use crate::messages::request::Request;

/// The part of a receive that releases the GIL.
#[inline(never)]
pub fn take_slowly<E: End + Source>(
    py: Python<'_>,
    handle: &Handle<E>,
    timeout: Option<f64>,
) -> PyResult<E::Item> {
    match handle.needs_settling {
        true => settling::take(py, handle, seconds(timeout)?),
        false => handle.wait_or_undo(py, seconds(timeout)?, E::take, E::put_back),
    }
}

pub fn try_take<E: End + Source>(py: Python<'_>, handle: &Handle<E>) -> PyResult<Option<E::Item>> {
    if let Some(taken) = handle.try_with_gil(E::take_ready).flatten() {
        return Ok(Some(taken));
    }
    try_take_with(py, handle, E::take, E::put_back)
}

/// The part of a receive that does not wait but releases the GIL. `undo` puts back what `take` gave.
pub fn try_take_with<E: End, T: Send>(
    py: Python<'_>,
    handle: &Handle<E>,
    take: impl FnOnce(&mut E, Option<Duration>) -> nearwire::Result<T> + Send,
    undo: impl FnOnce(&mut E, nearwire::Result<T>) + Send,
) -> PyResult<Option<T>> {
    if handle.needs_settling {
        handle.copied.finish(py);
    }
    let taken = handle.attempt(py, AT_ONCE, take, undo);
    if handle.needs_settling && !matches!(taken, Ok(Some(_))) && unsettled::_has_unsettled() {
        // The caller's loop is back at its receive, so the work on its last job has ended well.
        caught_loops::next_iteration(py)?;
    }
    taken
}

/// Gives the class `$end` the methods `$take` and `$try_take`, with `fileno` and `__next__`.
///
/// `$wrap` makes the `$item` that they give, from the library's item and the handle. If items can
/// be jobs, `$track` is then called on each.
macro_rules! source_methods {
    ($end:ident, $take:ident, $try_take:ident, $item:ty, $wrap:expr $(, $track:path)?) => {
        #[pymethods]
        impl $end {
            /// Waits for the next one. After `timeout` seconds it raises `TimedOut`.
            #[pyo3(signature = (timeout=None))]
            #[inline(always)]
            fn $take(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<$item> {
                // What is already in shared memory is taken without releasing the GIL.
                match self.0.try_with_gil(nearwire::embed::Source::take_ready) {
                    Some(Some(taken)) => Ok($wrap(taken, &*self.0)),
                    _ => {
                        let taken = $crate::ends::receiving::take_slowly(py, &self.0, timeout)?;
                        let item = $wrap(taken, &*self.0);
                        $(let item = $track(item, py)?;)?
                        Ok(item)
                    }
                }
            }

            /// Takes the next one if it is there, and otherwise gives `None`.
            fn $try_take(&self, py: Python<'_>) -> PyResult<Option<$item>> {
                let Some(taken) = $crate::ends::receiving::try_take(py, &self.0)? else {
                    return Ok(None);
                };
                let item = $wrap(taken, &*self.0);
                $(let item = $track(item, py)?;)?
                Ok(Some(item))
            }

            /// A descriptor for `select` or an event loop. It is readable until the `try_` call
            /// gives `None`, and again when that may have changed.
            fn fileno(&self, py: Python<'_>) -> PyResult<std::os::fd::RawFd> {
                self.0.descriptor(py, |end| {
                    let fd = end.descriptor()?;
                    Ok(std::os::fd::AsRawFd::as_raw_fd(&fd))
                })
            }

            /// The `_unsettled_source` of its jobs or requests, or 0 if it gives neither.
            #[getter]
            fn _source(&self) -> u64 {
                if self.0.needs_settling { self.0.number } else { 0 }
            }

            #[inline(always)]
            pub fn __next__(&self, py: Python<'_>) -> PyResult<Option<$item>> {
                match self.$take(py, None) {
                    Err(error) if $crate::error::is_closed(py, &error) => Ok(None),
                    taken => taken.map(Some),
                }
            }
        }
    };
}
pub(crate) use source_methods;

/// Makes an end its own iterator. Ends that can give jobs or requests get theirs in `iterator.rs`.
macro_rules! iterates_itself {
    ($end:ident) => {
        #[pymethods]
        impl $end {
            fn __iter__(this: Py<Self>) -> Py<Self> {
                this
            }
        }
    };
}
pub(crate) use iterates_itself;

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
                // NumPy is imported first. If it is missing, no message has been taken yet.
                modules::arrays(py)?;
                let message = Bound::new(py, self.recv(py, timeout)?)?;
                Message::array(&message)
            }
        }
    };
}

impl End for nearwire::Receiver {
    fn address(&self) -> &Address {
        self.address()
    }

    fn local_peer(&self) -> LocalPeer {
        LocalPeer::named(self.address(), Side::Owner)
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

end_class! {
    /// The receiving end of a channel, and the owner of its name. Iteration ends at a clean close.
    Receiver, nearwire::Receiver::open
}
source_methods!(Receiver, recv, try_recv, Message, Message::taken, Message::track_iteration);
receives_arrays!(Receiver);

#[pymethods]
impl Receiver {
    /// How many senders were connected during the last call.
    #[getter]
    fn senders(&self) -> u64 {
        self.0.counts()[0]
    }
}

impl End for nearwire::Subscriber {
    fn address(&self) -> &Address {
        self.address()
    }

    fn counts(&self) -> [u64; 2] {
        [self.publishers() as u64, self.missed()]
    }

    fn close(self) -> nearwire::Result<()> {
        self.close()
    }
}

end_class! {
    /// Receives from every `Publisher` of a topic. Iteration ends when the last has closed.
    Subscriber, nearwire::Subscriber::open
}
source_methods!(Subscriber, recv, try_recv, Message, Message::taken);
iterates_itself!(Subscriber);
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

end_class! {
    /// The owner of a name that `Client`s call, or with a broker's address, one of its workers.
    Server, nearwire::Server::open
}
source_methods!(Server, recv, try_recv, Request, Request::taken);

#[pymethods]
impl Server {
    /// How many clients were connected during the last call.
    #[getter]
    fn clients(&self) -> u64 {
        self.0.counts()[0]
    }
}
