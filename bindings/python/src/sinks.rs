//! The ends that messages go into.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use nearwire::Address;
use nearwire::embed::{self, Sink, is_wait, without_waiting};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::array::{self, lends};
use crate::buffer::{SHORT, snapshot, with_bytes};
use crate::end::end;
use crate::error::{OrRaise, raise};
use crate::handle::{AT_ONCE, End, Ending, Handle, seconds};
use crate::link::{Link, Side};
use crate::loan::{Loan, offer};
use crate::open::{Token, duplicate};
use crate::outcome::Outcome;

/// A descriptor for `nearwire.aio`, which turns readable when a call is worth repeating.
#[pyclass(frozen, name = "_Alarm", module = "nearwire._native")]
pub struct Alarm {
    pub alarm: Mutex<embed::Alarm>,
    fd: RawFd,
}

#[pymethods]
impl Alarm {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let alarm = embed::Alarm::new().or_raise(py)?;
        Ok(Self { fd: alarm.as_fd().as_raw_fd(), alarm: alarm.into() })
    }

    fn fileno(&self) -> RawFd {
        self.fd
    }
}

trait Sends: End + Sink {
    /// Fails if a send with no timeout was stopped in the middle of its message.
    fn check_whole(&mut self, _timeout: Option<Duration>) -> nearwire::Result<()> {
        Ok(())
    }
}

impl Sends for nearwire::Publisher {}

impl End for nearwire::Publisher {
    const IS_SINK: bool = true;

    fn address(&self) -> &Address {
        self.address()
    }

    fn close(self) -> nearwire::Result<()> {
        self.close()
    }

    fn abort(self) {
        self.abort();
    }
}

impl Sends for nearwire::Sender {
    fn check_whole(&mut self, timeout: Option<Duration>) -> nearwire::Result<()> {
        if timeout.is_none() { self.flush_within(AT_ONCE) } else { Ok(()) }
    }
}

impl End for nearwire::Sender {
    const IS_SINK: bool = true;

    fn address(&self) -> &Address {
        self.address()
    }

    fn link(&self) -> Link {
        Link::named(self.address(), Side::Visitor)
    }

    fn counts(&self) -> [u64; 2] {
        [self.max_message() as u64, 0]
    }

    fn close(self) -> nearwire::Result<()> {
        self.close()
    }

    /// It must not go on waiting for the room that the stopped call did not get.
    fn close_after_stop(self) -> nearwire::Result<()> {
        without_waiting(|| drop(self));
        Ok(())
    }

    fn abort(self) {
        self.abort();
    }
}

#[inline(always)]
fn send<E: Sends>(
    py: Python<'_>,
    handle: &Handle<E>,
    (tag, bytes): (u8, &[u8]),
    timeout: Option<Duration>,
) -> PyResult<()> {
    if handle.is_memory() && bytes.len() <= SHORT {
        handle.mark_used();
        match handle.quickly(|end| end.put(tag, bytes, AT_ONCE)) {
            Some(Ok(())) => return Ok(()),
            Some(Err(error)) if !is_wait(&error) => return Err(raise(py, error)),
            _ => {}
        }
    }
    let copy = embed::reads_twice(&handle.address).then(|| snapshot(bytes)).transpose()?;
    let bytes = copy.as_deref().unwrap_or(bytes);
    handle.wait(py, timeout, |end, timeout| {
        end.put(tag, bytes, timeout).and_then(|()| end.check_whole(timeout))
    })
}

macro_rules! sink {
    ($end:ident) => {
        lends!($end);

        impl $end {
            fn lend(&self, py: Python<'_>, size: usize) -> PyResult<nearwire::Loan> {
                self.0.wait(py, None, |end, _| end.loan(size))
            }
        }

        #[pymethods]
        impl $end {
            /// Sends any buffer, and waits for room. With `timeout=0` a lack of it is `Full`.
            #[pyo3(signature = (data, *, tag=0, timeout=None))]
            fn send(&self, data: &Bound<'_, PyAny>, tag: u8, timeout: Option<f64>) -> PyResult<()> {
                with_bytes(data, |bytes| send(data.py(), &self.0, (tag, bytes), seconds(timeout)?))
            }

            /// Sends a loan. After an exception it can be sent again, unless a signal came when a
            /// byte stream had taken a part: then it counts as sent, and the next call finishes it.
            #[pyo3(signature = (loan, *, tag=0, timeout=None))]
            fn send_loan(
                &self,
                py: Python<'_>,
                loan: &Loan,
                tag: u8,
                timeout: Option<f64>,
            ) -> PyResult<()> {
                loan.spend(|loan| {
                    loan.iter_mut().for_each(|loan| loan.set_tag(tag));
                    self.0.wait(py, seconds(timeout)?, |end, timeout| {
                        offer(loan, |loan| end.put_loan(loan, timeout))?;
                        end.check_whole(timeout)
                    })
                })
            }

            /// Sends a NumPy array with its shape and dtype. It is copied once.
            #[pyo3(signature = (array, *, tag=0, timeout=None))]
            fn send_array(
                &self,
                py: Python<'_>,
                array: &Bound<'_, PyAny>,
                tag: u8,
                timeout: Option<f64>,
            ) -> PyResult<()> {
                let (limit, start) = (seconds(timeout)?, std::time::Instant::now());
                let lend = |size| self.0.wait(py, limit, |end, _| end.loan(size));
                let loan = array::copy(array, lend)?;
                let left = timeout.map(|timeout| timeout - start.elapsed().as_secs_f64());
                self.send_loan(py, &loan, tag, left)
            }

            fn _copy_array(&self, py: Python<'_>, array: &Bound<'_, PyAny>) -> PyResult<Loan> {
                array::copy(array, |size| self.lend(py, size))
            }

            /// Finishes a message that a timeout cut short on a byte stream. On nats://, waits
            /// until a server has all that was sent.
            #[pyo3(signature = (timeout=None))]
            fn flush(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
                self.0.wait(py, seconds(timeout)?, Sink::flush_within)
            }

            /// Leaves as an end that failed: the other side gets all that was sent, and then
            /// `PeerLost`. A later `close` does nothing.
            fn abort(&self, py: Python<'_>) -> PyResult<()> {
                self.0.close(py, Ending::of(Outcome::Failed))
            }

            /// Closes or aborts without a wait, for an event loop that has done the waiting.
            fn _leave_now(&self, py: Python<'_>, has_failed: bool) -> PyResult<()> {
                self.0.close(
                    py,
                    Ending { outcome: Outcome::failed_if(has_failed), patience: AT_ONCE },
                )
            }

            fn _set_alarm(&self, py: Python<'_>, alarm: &Alarm) -> PyResult<()> {
                self.0.wait(py, None, |end, _| end.set_alarm(&mut alarm.alarm.lock()))
            }
        }
    };
}

end! {
    /// The sending end of a channel. It waits up to 5 s for a `Receiver` to own the name.
    Sender, nearwire::Sender::open
}
sink!(Sender);

#[pymethods]
impl Sender {
    /// The longest message that this end can send, in bytes.
    #[getter]
    fn max_message(&self) -> u64 {
        self.0.counts()[0]
    }

    /// Sends any buffer with copies of descriptors, for `Message.take_fds`.
    fn send_with_fds(&self, data: &Bound<'_, PyAny>, fds: Vec<RawFd>) -> PyResult<()> {
        let copies = fds.into_iter().map(duplicate).collect::<Result<Vec<_>, _>>()?;
        let fds: Vec<_> = copies.iter().map(AsFd::as_fd).collect();
        with_bytes(data, |bytes| {
            self.0.wait(data.py(), None, |tx, _| {
                tx.send_with_fds(bytes, &fds).and_then(|()| tx.check_whole(None))
            })
        })
    }

    /// Waits until the receiver has taken every message.
    #[pyo3(signature = (timeout=None))]
    fn drain(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        self.0.wait(py, seconds(timeout)?, |tx, timeout| match timeout {
            Some(timeout) => tx.drain_timeout(timeout),
            None => tx.drain(),
        })
    }

    /// Turns this end into a token that can cross a fork.
    fn into_token(&self, py: Python<'_>) -> PyResult<Token> {
        let tx = self.0.detach(py)?;
        self.0.link.split();
        py.detach(|| tx.into_token()).map(Token::sender).or_raise(py)
    }
}

end! {
    /// Sends each message to every `Subscriber` of a topic.
    Publisher, nearwire::Publisher::open
}
sink!(Publisher);

#[pymethods]
impl Publisher {
    /// How many subscribers there are now. On nats:// it asks them, which takes 200 ms.
    fn subscribers(&self, py: Python<'_>) -> PyResult<usize> {
        self.0.wait(py, None, |end, _| end.subscribers())
    }

    /// Waits until there are at least `count` subscribers.
    #[pyo3(signature = (count=1, timeout=None))]
    fn wait_for_subscribers(
        &self,
        py: Python<'_>,
        count: usize,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        self.0.wait(py, seconds(timeout)?, |end, timeout| match timeout {
            Some(timeout) => end.wait_for_subscribers_timeout(count, timeout),
            None => end.wait_for_subscribers(count),
        })
    }
}
