//! The writing side of a stream of bytes.

use std::io::{self, Write};
use std::time::Duration;

use super::end_marks::{ABORT_MARK, needs_end_mark};
use super::wait_limits::WaitLimits;
use crate::channel::sender::Sender;
use crate::error::{Error, ErrorKind, Result};
use crate::wait::deadline::Deadline;
use crate::wait::interrupt::without_waiting;
use crate::wait::linger::{left_after, linger};

const LONGEST_MESSAGE: usize = 64 << 10;

/// Buffers bytes, and sends them when the buffer is full or flushed.
///
/// A stream is complete only after [`finish`](Self::finish). Dropping it before, as `?` or a panic
/// does, is an [`abort`](Self::abort).
#[derive(Debug)]
pub struct Writer {
    tx: Sender,
    buffer: Vec<u8>,
    /// How many bytes make a full message.
    message_len: usize,
    /// Whether a mark has yet to be sent to end the stream.
    needs_end_mark: bool,
    /// Whether an earlier writer set the queue's abort flag, so that this one must send its mark.
    follows_unmarked_abort: bool,
    /// Whether writes are refused, because `end` has been called.
    has_ended: bool,
    /// Whether `end` has succeeded.
    is_complete: bool,
    limits: WaitLimits,
}

impl Writer {
    /// Wraps a sender on any scheme but `udp`. With `?framing=lines` it is refused, because lines
    /// would not keep the bytes as they are.
    pub fn new(tx: Sender) -> Result<Self> {
        let needs_end_mark = needs_end_mark(tx.address(), "io::Writer")?;
        if needs_end_mark && tx.max_message() < ABORT_MARK.len() {
            let cause =
                format!("a stream on this scheme needs messages of {} bytes", ABORT_MARK.len());
            let error = Error::new(ErrorKind::Unsupported, cause).remedy("raise ?max_message");
            return Err(error.at(&tx.address().redacted, "io::Writer"));
        }
        let flag = tx.0.transport().abort_flag();
        Ok(Self {
            message_len: tx.max_message().clamp(1, LONGEST_MESSAGE),
            buffer: Vec::new(),
            needs_end_mark,
            follows_unmarked_abort: needs_end_mark && flag.is_some_and(|flag| flag.is_set()),
            has_ended: false,
            is_complete: false,
            limits: WaitLimits::default(),
            tx,
        })
    }

    /// Limits each wait for room. With `None`, the default, there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.limits.timeout = timeout;
    }

    /// The other side of [`Reader::watch`](crate::io::Reader::watch).
    pub fn watch(&mut self, pid: u32) -> Result<()> {
        self.limits.watch(pid, self.tx.address())?;
        self.needs_end_mark = true;
        Ok(())
    }

    /// Sends what is buffered, and ends the stream.
    pub fn finish(mut self) -> io::Result<()> {
        self.end()?;
        Ok(self.tx.close_in_place()?)
    }

    /// Does all that [`finish`](Self::finish) has to wait for. After a timeout it can be repeated.
    /// Nothing can be written afterwards.
    pub fn end(&mut self) -> io::Result<()> {
        self.flush()?;
        self.has_ended = true;
        if self.needs_end_mark {
            send(&mut self.tx, &[], &self.limits)?;
            self.needs_end_mark = false;
        }
        self.flush()?;
        self.is_complete = true;
        Ok(())
    }

    /// Leaves so that the reader gets what was flushed, and then [`PeerLost`](ErrorKind::PeerLost).
    pub fn abort(mut self) {
        self.abort_in_place();
    }

    fn abort_in_place(&mut self) {
        if self.tx.address().scheme().capabilities().tells_close {
            return self.tx.0.abort();
        }
        if std::mem::take(&mut self.needs_end_mark) {
            self.mark_abort();
        }
        // The mark has told the reader. With `?chunk`, aborting the sender would tell it again.
        let _ = without_waiting(|| self.tx.close_in_place());
    }

    /// Sends the abort mark. If the queue is full, it sets the queue's abort flag instead, and
    /// waits for room only where it may not set that.
    fn mark_abort(&mut self) {
        let send =
            |tx: &mut Sender, deadline| left_after(tx.submit("abort", 0, ABORT_MARK, deadline), 1);
        if let Some(transport) = self.tx.0.owned_transport() {
            transport.use_reserve();
        }
        if !send(&mut self.tx, Deadline::Now).is_ok_and(|left| left > 0) {
            return;
        }
        // A reader takes an empty queue with the flag for the end, so all bytes must be queued first.
        let _ = linger(|deadline| left_after(self.tx.0.flush(*deadline), 1));
        if !self.tx.0.transport().abort_flag().is_some_and(|flag| flag.set(true)) {
            let _ = linger(|deadline| send(&mut self.tx, *deadline));
        }
    }

    /// Keeps this stream from being read as the rest of an aborted one.
    fn mark_earlier_abort(&mut self) -> Result<()> {
        if self.follows_unmarked_abort {
            // If a reader has cleared the flag meanwhile, it has reported that abort.
            if let Some(flag) = self.tx.0.transport().abort_flag().filter(|flag| flag.is_set()) {
                send(&mut self.tx, ABORT_MARK, &self.limits)?;
                flag.set(false);
            }
            self.follows_unmarked_abort = false;
        }
        Ok(())
    }
}

fn send(tx: &mut Sender, message: &[u8], limits: &WaitLimits) -> Result<()> {
    limits.apply(|timeout| tx.submit("send", 0, message, timeout.into()))
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.has_ended {
            let error = Error::new(ErrorKind::Closed, "this stream has been ended");
            return Err(error.remedy("").into());
        }
        if self.buffer.len() == self.message_len {
            self.flush()?;
        }
        let bytes = &bytes[..bytes.len().min(self.message_len - self.buffer.len())];
        // Bytes that fill a message by themselves need not go through the buffer.
        if bytes.len() == self.message_len && bytes != ABORT_MARK {
            self.mark_earlier_abort()?;
            send(&mut self.tx, bytes, &self.limits)?;
        } else {
            self.buffer.extend_from_slice(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.mark_earlier_abort()?;
        while !self.buffer.is_empty() {
            let len = if self.buffer == ABORT_MARK { 1 } else { self.buffer.len() };
            send(&mut self.tx, &self.buffer[..len], &self.limits)?;
            self.buffer.drain(..len);
        }
        Ok(self.limits.apply(|timeout| self.tx.0.flush(timeout.into()))?)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.is_complete {
            let _ = self.tx.close_in_place();
        } else {
            self.abort_in_place();
        }
    }
}
