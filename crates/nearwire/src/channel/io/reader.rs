//! The reading side of a stream of bytes.

use std::io::{self, BufRead, Read};
use std::time::Duration;

use super::end_marks::{ABORT_MARK, needs_end_mark};
use super::wait_limits::{WaitLimits, exited_early};
use crate::channel::receiver::Receiver;
use crate::error::{Error, ErrorKind, Result, unless_timed_out};
use crate::message::Message;
use crate::wait::deadline::Deadline;

/// How often a waiting reader looks at its queue's abort flag.
const FLAG_CHECK: Duration = Duration::from_millis(100);

/// Reads the bytes of one message after another. A close is the end of the stream. An abort is an
/// error on every scheme, and so is a sender's death where the scheme
/// [tells the two apart](crate::Capabilities::tells_death).
#[derive(Debug)]
pub struct Reader {
    rx: Receiver,
    message: Option<Message>,
    /// How many bytes of `message` have been read.
    consumed: usize,
    /// Whether only an empty message ends the stream, and a close does not.
    needs_end_mark: bool,
    has_ended: bool,
    /// Why the stream is incomplete. Every later read says so again.
    failure: Option<Error>,
    limits: WaitLimits,
}

impl Reader {
    /// Wraps a receiver, on the same schemes as [`Writer::new`](crate::io::Writer::new).
    pub fn new(rx: Receiver) -> Result<Self> {
        Ok(Self {
            needs_end_mark: needs_end_mark(rx.address(), "io::Reader")?,
            rx,
            message: None,
            consumed: 0,
            has_ended: false,
            failure: None,
            limits: WaitLimits::default(),
        })
    }

    /// Limits each wait for bytes. With `None`, the default, there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.limits.timeout = timeout;
    }

    /// Says that the writer is process `pid`, the parent or a child of this one. If it goes before
    /// the end of the stream, that is an error on every scheme, within 100 ms.
    ///
    /// The writer must call [`Writer::watch`](crate::io::Writer::watch), since the end of the stream
    /// is then always marked.
    pub fn watch(&mut self, pid: u32) -> Result<()> {
        self.limits.watch(pid, self.rx.address())?;
        self.needs_end_mark = true;
        Ok(())
    }

    /// Gives the receiver back, for the next stream. The rest of a partly read message is dropped.
    pub fn into_inner(self) -> Receiver {
        self.rx
    }

    /// Moves on to the next message, or to the end of the stream.
    fn advance(&mut self) -> Result<()> {
        (self.message, self.consumed) = (None, 0);
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        match self.receive() {
            Ok(message) if message.is_empty() => self.has_ended = self.needs_end_mark,
            Ok(message) => self.message = Some(message),
            Err(error) => match error.kind() {
                ErrorKind::Closed if !self.needs_end_mark => self.has_ended = true,
                ErrorKind::Closed => return Err(self.limits.peer.map_or(error, exited_early)),
                ErrorKind::PeerLost => return Err(self.failure.insert(error).clone()),
                _ => return Err(error),
            },
        }
        Ok(())
    }

    /// The next message. An abort is `PeerLost`, however the scheme shows it.
    fn receive(&mut self) -> Result<Message> {
        if self.rx.address().scheme().capabilities().tells_close {
            return self.limits.apply(|timeout| self.rx.receive("recv", timeout.into()));
        }
        let message = self.limits.apply(|timeout| receive_unless_flagged(&mut self.rx, timeout))?;
        if *message == *ABORT_MARK { Err(aborted(&self.rx)) } else { Ok(message) }
    }

    fn unread(&self) -> &[u8] {
        self.message.as_ref().map_or(&[], |message| &message[self.consumed..])
    }
}

fn aborted(rx: &Receiver) -> Error {
    Error::aborted().at(&rx.address().redacted, "read")
}

/// Waits for a message, and fails if the queue is empty and has its abort flag set.
fn receive_unless_flagged(rx: &mut Receiver, timeout: Option<Duration>) -> Result<Message> {
    let mut deadline = Deadline::from(timeout).started();
    // The first attempt does not wait, which spares a busy stream a `poll`.
    let mut wait = Duration::ZERO;
    loop {
        let timed_out = match rx.receive("recv", Some(wait).into()) {
            Err(error) if error.is_wait() => error,
            received => return received,
        };
        let has_waited = !wait.is_zero();
        wait = deadline.within(FLAG_CHECK);
        let is_last_attempt = wait.is_zero();
        // Reading the flag takes a system call, which a short pause in the stream must not cost.
        if (has_waited || is_last_attempt)
            && let Some(flag) = rx.handle.inner.end.transport.abort_flag()
            && flag.is_set()
        {
            // The stream's last messages may have come since the attempt above.
            if let Some(message) = unless_timed_out(rx.receive("recv", Deadline::Now))? {
                return Ok(message);
            }
            flag.set(false);
            return Err(aborted(rx));
        }
        if is_last_attempt {
            return Err(timed_out);
        }
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread().is_empty() && !self.has_ended {
            self.advance()?;
        }
        Ok(self.unread())
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count.min(self.unread().len());
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = if buffer.is_empty() { 0 } else { self.fill_buf()?.read(buffer)? };
        self.consume(count);
        Ok(count)
    }
}
