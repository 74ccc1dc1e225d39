//! The ends that send: `Sender` and `Publisher`.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nearwire::Address;
use nearwire::embed::{self, is_wait, without_waiting};
use pyo3::prelude::*;
use pyo3::types::PySequence;

use super::alarm::Alarm;
use super::class::end_class;
use crate::error;
use crate::handle::end::End;
use crate::handle::local_peer::{LocalPeer, Side};
use crate::handle::shared::{Ending, Handle};
use crate::handle::timeout::{AT_ONCE, seconds};
use crate::interpreter::buffer::{MAX_COPY_WITH_GIL, snapshot, with_bytes};
use crate::interpreter::{descriptor, threads};
use crate::messages::array_loans::loan_methods;
use crate::messages::batch::Batch;
use crate::messages::loan::{Loan, send_or_keep};
use crate::outcome::Outcome;

/// A sender or a publisher.
trait SendingEnd: End {
    /// Follows a send. If that had no timeout, but a signal or a close stopped it in the middle of
    /// its message, this fails. The library counts such a message as queued.
    fn fail_if_cut_short(&mut self, _timeout: Option<Duration>) -> nearwire::Result<()> {
        Ok(())
    }
}

impl SendingEnd for nearwire::Sender {
    fn fail_if_cut_short(&mut self, timeout: Option<Duration>) -> nearwire::Result<()> {
        if timeout.is_none() { self.flush_within(AT_ONCE) } else { Ok(()) }
    }
}

impl End for nearwire::Sender {
    const IS_SINK: bool = true;
    const CAN_REOPEN: bool = true;

    fn address(&self) -> &Address {
        self.address()
    }

    fn local_peer(&self) -> LocalPeer {
        LocalPeer::named(self.address(), Side::Connector)
    }

    fn counts(&self) -> [u64; 2] {
        [self.max_message() as u64, 0]
    }

    fn close(self) -> nearwire::Result<()> {
        self.close()
    }

    /// The stopped call was waiting for room, and the close must not go on waiting for it.
    fn close_after_stop(self) -> nearwire::Result<()> {
        without_waiting(|| drop(self));
        Ok(())
    }

    fn abort(self) {
        self.abort();
    }
}

impl SendingEnd for nearwire::Publisher {}

impl End for nearwire::Publisher {
    const IS_SINK: bool = true;
    const CAN_REOPEN: bool = true;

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

/// Releases the GIL, and gives `put` the end, the message and the time that is left.
fn send_slowly<E: SendingEnd>(
    py: Python<'_>,
    handle: &Handle<E>,
    bytes: &[u8],
    timeout: Option<Duration>,
    put: impl FnOnce(&mut E, &[u8], Option<Duration>) -> nearwire::Result<()> + Send,
) -> PyResult<()> {
    let copy = embed::reads_twice(&handle.address).then(|| snapshot(bytes)).transpose()?;
    let bytes = copy.as_deref().unwrap_or(bytes);
    let send = |end: &mut E, left| {
        put(end, bytes, left)?;
        end.fail_if_cut_short(left)
    };
    handle.wait_for_room(py, timeout, send, |_, _| ())
}

/// Gives a class the methods that are the same for a sender and a publisher.
macro_rules! sink_methods {
    ($end:ident) => {
        loan_methods!($end);

        impl $end {
            pub fn lend(&self, py: Python<'_>, size: usize) -> PyResult<nearwire::Loan> {
                self.0.wait(py, None, |end, _| end.loan(size))
            }

            #[inline(always)]
            pub fn put(
                &self,
                data: &Bound<'_, PyAny>,
                tag: u8,
                timeout: Option<f64>,
            ) -> PyResult<()> {
                with_bytes(data, |bytes| {
                    let (py, timeout) = (data.py(), seconds(timeout)?);
                    // A short message that fits into shared memory is sent without releasing the GIL.
                    if self.0.is_shm() && bytes.len() <= MAX_COPY_WITH_GIL {
                        self.0.mark_used();
                        match self.0.try_with_gil(|end| end.send_within(tag, bytes, AT_ONCE)) {
                            Some(Ok(())) => return Ok(()),
                            Some(Err(error)) if !is_wait(&error) => {
                                return Err(error::from_library(py, error));
                            }
                            _ => {}
                        }
                    }
                    send_slowly(py, &self.0, bytes, timeout, |end, bytes, left| {
                        end.send_within(tag, bytes, left)
                    })
                })
            }

            pub fn put_loan(
                &self,
                py: Python<'_>,
                loan: &Loan,
                tag: u8,
                timeout: Option<Duration>,
            ) -> PyResult<()> {
                loan.with_exclusive(|loan| {
                    if let Some(loan) = loan {
                        loan.set_tag(tag);
                    }
                    let send = |end: &mut nearwire::$end, left| {
                        send_or_keep(loan, |loan| end.send_loan_within(loan, left))?;
                        end.fail_if_cut_short(left)
                    };
                    self.0.wait_for_room(py, timeout, send, |_, _| ())
                })
            }

            fn put_batch(
                &self,
                py: Python<'_>,
                batch: &Batch,
                timeout: Option<Duration>,
            ) -> PyResult<()> {
                let send = |end: &mut nearwire::$end, left| {
                    batch.resume(|messages, sent| end.send_batch_within(messages, sent, left))?;
                    end.fail_if_cut_short(left)
                };
                let sent = self.0.wait_for_room(py, timeout, send, |_, _| ());
                sent.map_err(|error| error::with_sent(py, error, batch.sent()))
            }
        }

        #[pymethods]
        impl $end {
            /// Sends a sequence of buffers, each as a message, with as few system calls as the
            /// scheme allows. If one is too large, none is sent. With a timeout they go one by one,
            /// and `TimedOut.sent` says how many went.
            #[pyo3(signature = (messages, *, timeout=None))]
            fn send_batch(
                &self,
                messages: &Bound<'_, PyAny>,
                timeout: Option<f64>,
            ) -> PyResult<()> {
                self.put_batch(messages.py(), &Batch::new(messages)?, seconds(timeout)?)
            }

            /// Sends what is left of a batch without waiting, for `nearwire.aio`.
            fn _try_send_batch(&self, py: Python<'_>, batch: &Batch) -> PyResult<()> {
                self.put_batch(py, batch, AT_ONCE)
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
                self.put_loan(py, loan, tag, seconds(timeout)?)
            }

            /// Finishes a message that a timeout cut short on a byte stream. On nats://, waits
            /// until a server has all that was sent.
            #[pyo3(signature = (timeout=None))]
            fn flush(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
                self.0.wait(py, seconds(timeout)?, nearwire::$end::flush_within)
            }

            /// Leaves as an end that failed: the other side gets all that was sent, and then
            /// `PeerLost`. A later `close` does nothing.
            fn abort(&self, py: Python<'_>) -> PyResult<()> {
                self.0.close(py, Ending::of(Outcome::Failed))
            }

            /// Closes or aborts without waiting, for an event loop that has done the waiting.
            fn _close_now(&self, py: Python<'_>, has_failed: bool) -> PyResult<()> {
                let outcome = Outcome::failed_if(has_failed);
                self.0.close(py, Ending { outcome, linger: AT_ONCE })
            }

            fn _set_alarm(&self, py: Python<'_>, alarm: &Alarm) -> PyResult<()> {
                self.0.wait(py, None, |end, _| end.set_alarm(&mut alarm.alarm.lock()))
            }
        }
    };
}

end_class! {
    /// The sending end of a channel. It waits up to 5 s for a `Receiver` to own the name.
    Sender, nearwire::Sender::open
}
sink_methods!(Sender);

/// Copies a sequence of descriptors, since another thread may close one while the send waits.
fn duplicate_all(fds: &Bound<'_, PyAny>) -> PyResult<Vec<OwnedFd>> {
    threads::allow_exit();
    let objects = fds.cast::<PySequence>()?.try_iter()?;
    objects.map(|object| Ok(descriptor::borrow(&object?)?.try_clone_to_owned()?)).collect()
}

impl Sender {
    #[inline(never)]
    fn send_fds(
        &self,
        data: &Bound<'_, PyAny>,
        tag: u8,
        fds: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let copies = duplicate_all(fds)?;
        let fds: Vec<_> = copies.iter().map(AsFd::as_fd).collect();
        with_bytes(data, |bytes| {
            send_slowly(data.py(), &self.0, bytes, seconds(timeout)?, |tx, bytes, left| {
                tx.send_with_fds_within(tag, bytes, &fds, left)
            })
        })
    }
}

#[pymethods]
impl Sender {
    /// Sends any buffer, and waits for room. With `timeout=0` a lack of it is `Full`.
    ///
    /// `fds` is a sequence of descriptors, or of objects with `fileno()`. The receiver gets copies
    /// of them from `Message.take_fds`.
    #[pyo3(signature = (data, *, tag=0, timeout=None, fds=None))]
    #[inline(always)]
    fn send(
        &self,
        data: &Bound<'_, PyAny>,
        tag: u8,
        timeout: Option<f64>,
        fds: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        match fds {
            None => self.put(data, tag, timeout),
            Some(fds) => self.send_fds(data, tag, fds, timeout),
        }
    }

    /// Like `send`, but raises `Full` instead of waiting.
    #[pyo3(signature = (data, *, tag=0, fds=None))]
    fn try_send(
        &self,
        data: &Bound<'_, PyAny>,
        tag: u8,
        fds: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        self.send(data, tag, Some(0.0), fds)
    }

    /// The same as `send(data, fds=fds)`.
    fn send_with_fds(&self, data: &Bound<'_, PyAny>, fds: &Bound<'_, PyAny>) -> PyResult<()> {
        self.send_fds(data, 0, fds, None)
    }

    /// The longest message that this end can send, in bytes.
    #[getter]
    fn max_message(&self) -> u64 {
        self.0.counts()[0]
    }

    /// Waits until the receiver has taken every message.
    #[pyo3(signature = (timeout=None))]
    fn drain(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        self.0.wait(py, seconds(timeout)?, |tx, timeout| match timeout {
            Some(timeout) => tx.drain_timeout(timeout),
            None => tx.drain(),
        })
    }
}

end_class! {
    /// Sends each message to every `Subscriber` of a topic.
    Publisher, nearwire::Publisher::open
}
sink_methods!(Publisher);

#[pymethods]
impl Publisher {
    /// Sends any buffer, and waits while a blocking subscriber has no room. With `timeout=0` that
    /// is `Full`.
    #[pyo3(signature = (data, *, tag=0, timeout=None))]
    fn send(&self, data: &Bound<'_, PyAny>, tag: u8, timeout: Option<f64>) -> PyResult<()> {
        self.put(data, tag, timeout)
    }

    /// Like `send`, but raises `Full` instead of waiting.
    #[pyo3(signature = (data, *, tag=0))]
    fn try_send(&self, data: &Bound<'_, PyAny>, tag: u8) -> PyResult<()> {
        self.put(data, tag, Some(0.0))
    }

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
