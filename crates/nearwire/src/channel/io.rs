//! A channel as a stream of bytes, for `io::copy` and for serializers.
//!
//! ```
//! use std::io::{Read, Write};
//!
//! let (tx, rx) = nearwire::channel("shm")?;
//! let mut writer = nearwire::io::Writer::new(tx)?;
//! write!(writer, "{} bottles", 99)?;
//! writer.finish()?;
//!
//! let mut text = String::new();
//! nearwire::io::Reader::new(rx)?.read_to_string(&mut text)?;
//! assert_eq!(text, "99 bottles");
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Where a receiver cannot see its sender close, an empty message marks the end of the stream, and
//! a message of eight fixed bytes marks an abort.

use std::io::{self, BufRead, Read, Write};
use std::time::Duration;

use nearwire_sys::process::relative_has_ended;
use nearwire_wire::frame::Framing;
use rustix::process::Pid;

use super::receiver::Receiver;
use super::sender::Sender;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::wait::deadline::Deadline;
use crate::wait::interrupt::{interruptible, without_waiting};
use crate::wait::linger::{left_after, linger};

/// The most bytes that a [`Writer`] puts in one message.
const PIECE: usize = 64 << 10;

/// The message that marks an abort. A [`Writer`] splits a piece that has just these bytes.
const CUT: &[u8; 8] = b"\xffNWcut\x00\xc1";
/// How often a waiting [`Reader`] looks for a [`AbortFlag`](crate::transport::abort_flag::AbortFlag).
const FLAG_CHECK: Duration = Duration::from_millis(100);

/// Whether the end of a stream on `address` needs a mark.
fn needs_mark(address: &Address, call: &'static str) -> Result<bool> {
    let can = address.scheme().capabilities();
    if !can.reliable || address.options.framing == Framing::Lines {
        let error = Error::new(
            ErrorKind::Unsupported,
            "udp and ?framing=lines would not keep a stream's bytes as they are",
        );
        return Err(error.remedy("use tcp://, or ?framing=none").at(&address.redacted, call));
    }
    Ok(!can.tells_close)
}

/// What ends a stream's waits.
#[derive(Debug, Default)]
struct Terms {
    timeout: Option<Duration>,
    relative: Option<Pid>,
}

impl Terms {
    fn watch(&mut self, pid: u32, address: &Address) -> Result<()> {
        if address.options.framing != Framing::Frames {
            let cause =
                "the end of a stream to a parent or a child cannot be marked without frames";
            let error = Error::new(ErrorKind::Unsupported, cause).remedy("drop ?framing");
            return Err(error.at(&address.redacted, "watch"));
        }
        self.relative = i32::try_from(pid).ok().and_then(Pid::from_raw);
        Ok(())
    }

    fn wait<T>(&self, mut call: impl FnMut(Option<Duration>) -> Result<T>) -> Result<T> {
        let Some(pid) = self.relative else { return call(self.timeout) };
        match interruptible(|| relative_has_ended(pid), || call(self.timeout)) {
            // Its last message may have come after the last look at the channel.
            Err(error) if error.is_wait() && relative_has_ended(pid) => call(Some(Duration::ZERO))
                .map_err(|error| if error.is_wait() { Self::cut_short(pid) } else { error }),
            done => done,
        }
    }

    fn cut_short(pid: Pid) -> Error {
        let cause = format!("process {} went before the end of the stream", pid.as_raw_pid());
        Error::new(ErrorKind::PeerLost, cause).remedy("")
    }
}

/// Buffers bytes, and sends them when the buffer is full or flushed.
///
/// A stream is complete only after [`finish`](Self::finish). Dropping it before, as `?` or a panic
/// does, is an [`abort`](Self::abort).
#[derive(Debug)]
pub struct Writer {
    tx: Sender,
    buffer: Vec<u8>,
    piece: usize,
    owes_mark: bool,
    /// Whether an earlier stream's abort has yet to be marked.
    owes_cut: bool,
    /// Whether nothing more may be written, and whether all has been sent too.
    has_ended: bool,
    is_complete: bool,
    terms: Terms,
}

impl Writer {
    /// Wraps a sender on any scheme but `udp`. With `?framing=lines` it is refused, because lines
    /// would not keep the bytes as they are.
    pub fn new(tx: Sender) -> Result<Self> {
        let owes_mark = needs_mark(tx.address(), "io::Writer")?;
        if owes_mark && tx.max_message() < CUT.len() {
            let cause = format!("a stream on this scheme needs messages of {} bytes", CUT.len());
            let error = Error::new(ErrorKind::Unsupported, cause).remedy("raise ?max_message");
            return Err(error.at(&tx.address().redacted, "io::Writer"));
        }
        Ok(Self {
            piece: tx.max_message().clamp(1, PIECE),
            buffer: Vec::new(),
            owes_mark,
            owes_cut: owes_mark && tx.abort_flag().is_some_and(|flag| flag.is_set()),
            has_ended: false,
            is_complete: false,
            terms: Terms::default(),
            tx,
        })
    }

    /// Limits each wait for room. With `None`, the default, there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.terms.timeout = timeout;
    }

    /// The other side of [`Reader::watch`].
    pub fn watch(&mut self, pid: u32) -> Result<()> {
        self.terms.watch(pid, self.tx.address()).map(|()| self.owes_mark = true)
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
        if self.owes_mark {
            self.terms.wait(|timeout| self.tx.submit("send", 0, &[], timeout.into()))?;
            self.owes_mark = false;
        }
        self.flush()?;
        self.is_complete = true;
        Ok(())
    }

    /// Leaves so that the reader gets what was flushed, and then [`PeerLost`](ErrorKind::PeerLost).
    pub fn abort(mut self) {
        self.cut();
    }

    fn cut(&mut self) {
        if self.tx.address().scheme().capabilities().tells_close {
            return self.tx.0.abort();
        }
        if std::mem::take(&mut self.owes_mark) {
            self.mark_cut();
        }
        // With `?chunk`, an abort would tell the reader a second time.
        let _ = without_waiting(|| self.tx.close_in_place());
    }

    fn mark_cut(&mut self) {
        let send = |tx: &mut Sender, deadline| left_after(tx.submit("abort", 0, CUT, deadline), 1);
        self.tx.use_reserve();
        if !send(&mut self.tx, Deadline::Now).is_ok_and(|left| left > 0) {
            return;
        }
        // A reader that finds the flag must have had all of the stream.
        let _ = linger(|deadline| left_after(self.tx.0.flush(*deadline), 1));
        if !self.tx.abort_flag().is_some_and(|flag| flag.set(true)) {
            let _ = linger(|deadline| send(&mut self.tx, *deadline));
        }
    }

    /// Keeps this stream from being read as the rest of an aborted one.
    fn mark_earlier_cut(&mut self) -> Result<()> {
        if self.owes_cut {
            // A reader may have taken the flag meanwhile.
            if let Some(flag) = self.tx.abort_flag().filter(|flag| flag.is_set()) {
                self.terms.wait(|timeout| self.tx.submit("send", 0, CUT, timeout.into()))?;
                flag.set(false);
            }
            self.owes_cut = false;
        }
        Ok(())
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.has_ended {
            return Err(Error::new(ErrorKind::Closed, "this stream has been ended")
                .remedy("")
                .into());
        }
        if self.buffer.len() == self.piece {
            self.flush()?;
        }
        let bytes = &bytes[..bytes.len().min(self.piece - self.buffer.len())];
        if bytes.len() == self.piece && bytes != CUT {
            self.mark_earlier_cut()?;
            self.terms.wait(|timeout| self.tx.submit("send", 0, bytes, timeout.into()))?;
        } else {
            self.buffer.extend_from_slice(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.mark_earlier_cut()?;
        while !self.buffer.is_empty() {
            let len = if self.buffer == CUT { 1 } else { self.buffer.len() };
            self.terms
                .wait(|timeout| self.tx.submit("send", 0, &self.buffer[..len], timeout.into()))?;
            self.buffer.drain(..len);
        }
        Ok(self.terms.wait(|timeout| self.tx.0.flush(timeout.into()))?)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.is_complete {
            let _ = self.tx.close_in_place();
        } else {
            self.cut();
        }
    }
}

/// Reads the bytes of one message after another. A close is the end of the stream. An abort is an
/// error on every scheme, and so is a sender's death where the scheme [tells the two apart](crate::Capabilities::tells_death).
#[derive(Debug)]
pub struct Reader {
    rx: Receiver,
    message: Option<Message>,
    taken: usize,
    marked: bool,
    ended: bool,
    /// Why the stream is cut short. Every later read says so again.
    failure: Option<Error>,
    terms: Terms,
}

impl Reader {
    /// Wraps a receiver, on the same schemes as [`Writer::new`].
    pub fn new(rx: Receiver) -> Result<Self> {
        let marked = needs_mark(rx.address(), "io::Reader")?;
        Ok(Self {
            rx,
            message: None,
            taken: 0,
            marked,
            ended: false,
            failure: None,
            terms: Terms::default(),
        })
    }

    /// Limits each wait for bytes. With `None`, the default, there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.terms.timeout = timeout;
    }

    /// Says that the writer is process `pid`, the parent or a child of this one. If it goes before
    /// the end of the stream, that is an error on every scheme, within 100 ms.
    ///
    /// The writer must call [`Writer::watch`], since the end of the stream is then always marked.
    pub fn watch(&mut self, pid: u32) -> Result<()> {
        self.terms.watch(pid, self.rx.address()).map(|()| self.marked = true)
    }

    /// Gives the receiver back, for the next stream. The rest of a partly read message is dropped.
    pub fn into_inner(self) -> Receiver {
        self.rx
    }

    /// The next message, or the failure that takes its place.
    fn take(&mut self) -> Result<Message> {
        if self.rx.address().scheme().capabilities().tells_close {
            return self.terms.wait(|timeout| self.rx.receive("recv", timeout.into()));
        }
        let message = self.terms.wait(|timeout| take_unless_flagged(&mut self.rx, timeout))?;
        if *message == *CUT { Err(cut_short(&self.rx)) } else { Ok(message) }
    }

    fn rest(&self) -> &[u8] {
        self.message.as_ref().map_or(&[], |message| &message[self.taken..])
    }
}

fn cut_short(rx: &Receiver) -> Error {
    Error::aborted().at(&rx.address().redacted, "read")
}

fn take_unless_flagged(rx: &mut Receiver, timeout: Option<Duration>) -> Result<Message> {
    // The first look does not wait, which spares a busy stream a `poll`.
    let (mut deadline, mut wait) = (Deadline::from(timeout).started(), Duration::ZERO);
    loop {
        let timed_out = match rx.receive("recv", Some(wait).into()) {
            Err(error) if error.is_wait() => error,
            taken => return taken,
        };
        let has_waited = !wait.is_zero();
        wait = deadline.within(FLAG_CHECK);
        let flag = (has_waited || wait.is_zero()).then(|| rx.abort_flag()).flatten();
        if let Some(flag) = flag.filter(|flag| flag.is_set()) {
            // The stream's last messages may have come since the look above.
            return rx.receive("recv", Deadline::Now).map_err(|error| match error.is_wait() {
                true => {
                    flag.set(false);
                    cut_short(rx)
                }
                false => error,
            });
        }
        if wait.is_zero() {
            return Err(timed_out);
        }
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.rest().is_empty() && !self.ended {
            (self.message, self.taken) = (None, 0);
            let taken = self.failure.clone().map_or_else(|| self.take(), Err);
            self.failure =
                taken.as_ref().err().filter(|e| e.kind() == ErrorKind::PeerLost).cloned();
            match (taken, self.terms.relative) {
                (Ok(message), _) if message.is_empty() => self.ended = self.marked,
                (Ok(message), _) => self.message = Some(message),
                (Err(error), _) if error.kind() != ErrorKind::Closed => return Err(error.into()),
                _ if !self.marked => self.ended = true,
                (_, Some(pid)) => return Err(Terms::cut_short(pid).into()),
                (Err(error), None) => return Err(error.into()),
            }
        }
        Ok(self.rest())
    }

    fn consume(&mut self, count: usize) {
        self.taken += count.min(self.rest().len());
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = if buffer.is_empty() { 0 } else { self.fill_buf()?.read(buffer)? };
        self.consume(count);
        Ok(count)
    }
}
