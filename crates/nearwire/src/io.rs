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

use nearwire_wire::frame::Framing;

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

/// Buffers bytes, and sends them when the buffer is full or flushed.
///
/// Dropping it does what [`finish`](Self::finish) does, but cannot report an error.
#[derive(Debug)]
pub struct Writer {
    tx: Sender,
    buffer: Vec<u8>,
    piece: usize,
    owes_mark: bool,
}

impl Writer {
    /// Wraps a sender on any scheme but `udp`. With `?framing=lines` it is refused, because lines
    /// would not keep the bytes as they are.
    pub fn new(tx: Sender) -> Result<Self> {
        let owes_mark = needs_mark(tx.address(), "io::Writer")?;
        Ok(Self { piece: tx.max_message().clamp(1, PIECE), tx, buffer: Vec::new(), owes_mark })
    }

    /// Sends what is buffered, and ends the stream.
    pub fn finish(mut self) -> io::Result<()> {
        self.end()
    }

    fn end(&mut self) -> io::Result<()> {
        self.flush()?;
        if std::mem::take(&mut self.owes_mark) {
            self.tx.send(&[])?;
        }
        Ok(())
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == self.piece {
            self.flush()?;
        }
        let bytes = &bytes[..bytes.len().min(self.piece - self.buffer.len())];
        if bytes.len() == self.piece {
            self.tx.send(bytes)?;
        } else {
            self.buffer.extend_from_slice(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.buffer.is_empty() {
            self.tx.send(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // A stream that a panic cut short must not look complete.
        if !std::thread::panicking() {
            let _ = self.end();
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
}

impl Reader {
    /// Wraps a receiver, on the same schemes as [`Writer::new`].
    pub fn new(rx: Receiver) -> Result<Self> {
        let marked = needs_mark(rx.address(), "io::Reader")?;
        Ok(Self { rx, message: None, taken: 0, marked, ended: false })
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
            match self.rx.recv() {
                Ok(message) if message.is_empty() => self.ended = self.marked,
                Ok(message) => self.message = Some(message),
                Err(error) if error.kind() == ErrorKind::Closed && !self.marked => {
                    self.ended = true
                }
                Err(error) => return Err(error.into()),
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
