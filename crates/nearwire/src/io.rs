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
//! Where a receiver cannot see its sender close, an empty message marks the end of the stream.

use std::io::{self, BufRead, Read, Write};
use std::time::Duration;

use nearwire_wire::frame::Framing;
use rustix::process::Pid;

use crate::embed::{Sink, Source, interruptible};
use crate::sys::process::relative_has_ended;
use crate::{Address, Error, ErrorKind, Message, Receiver, Result, Sender};

/// The most bytes that a [`Writer`] puts in one message.
const PIECE: usize = 64 << 10;

/// Whether the end of a stream on `address` needs a mark.
fn needs_mark(address: &Address, call: &'static str) -> Result<bool> {
    let can = address.scheme().capabilities();
    if !can.reliable || address.options.framing == Framing::Lines {
        let error = Error::new(
            ErrorKind::Unsupported,
            "udp and ?framing=lines would not keep a stream's bytes as they are",
        );
        return Err(error.remedy("use tcp://, or ?framing=none").at(&address.text, call));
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
            return Err(error.at(&address.text, "watch"));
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
/// Dropping it does what [`finish`](Self::finish) does, but cannot report an error. If that fails, or
/// during a panic, it does what [`abort`](Self::abort) does.
#[derive(Debug)]
pub struct Writer {
    tx: Sender,
    buffer: Vec<u8>,
    piece: usize,
    owes_mark: bool,
    has_ended: bool,
    terms: Terms,
}

impl Writer {
    /// Wraps a sender on any scheme but `udp`. With `?framing=lines` it is refused, because lines
    /// would not keep the bytes as they are.
    pub fn new(tx: Sender) -> Result<Self> {
        let owes_mark = needs_mark(tx.address(), "io::Writer")?;
        let (piece, terms) = (tx.max_message().clamp(1, PIECE), Terms::default());
        Ok(Self { piece, tx, buffer: Vec::new(), owes_mark, has_ended: false, terms })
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
        self.end().inspect_err(|_| self.tx.abort_in_place())
    }

    /// Does all that [`finish`](Self::finish) has to wait for. After a timeout it can be repeated.
    /// Nothing can be written afterwards.
    pub fn end(&mut self) -> io::Result<()> {
        self.flush()?;
        self.has_ended = true;
        if self.owes_mark {
            self.terms.wait(|timeout| self.tx.put(0, &[], timeout))?;
            self.owes_mark = false;
        }
        self.flush()
    }

    /// Leaves as if this process had been killed, so that the stream does not look whole. On a byte
    /// stream that takes one more write, and if there is no room for it the reader finds a close.
    pub fn abort(mut self) {
        self.tx.abort_in_place();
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
        if bytes.len() == self.piece {
            self.terms.wait(|timeout| self.tx.put(0, bytes, timeout))?;
        } else {
            self.buffer.extend_from_slice(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.buffer.is_empty() {
            self.terms.wait(|timeout| self.tx.put(0, &self.buffer, timeout))?;
            self.buffer.clear();
        }
        Ok(self.terms.wait(|timeout| self.tx.flush_within(timeout))?)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if std::thread::panicking() || self.end().is_err() {
            self.tx.abort_in_place();
        }
    }
}

/// Reads the bytes of one message after another. A close is the end of the stream, and a sender's
/// death is an error where the scheme [tells the two apart](crate::Capabilities::tells_death).
#[derive(Debug)]
pub struct Reader {
    rx: Receiver,
    message: Option<Message>,
    taken: usize,
    marked: bool,
    ended: bool,
    terms: Terms,
}

impl Reader {
    /// Wraps a receiver, on the same schemes as [`Writer::new`].
    pub fn new(rx: Receiver) -> Result<Self> {
        let marked = needs_mark(rx.address(), "io::Reader")?;
        Ok(Self { rx, message: None, taken: 0, marked, ended: false, terms: Terms::default() })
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

    fn rest(&self) -> &[u8] {
        self.message.as_ref().map_or(&[], |message| &message[self.taken..])
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.rest().is_empty() && !self.ended {
            (self.message, self.taken) = (None, 0);
            match (self.terms.wait(|timeout| self.rx.take(timeout)), self.terms.relative) {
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
