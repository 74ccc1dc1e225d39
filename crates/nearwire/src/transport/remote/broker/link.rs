//! Frames to and from a broker, on one connection.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use nearwire_sys::fork::Origin;
use nearwire_sys::page;
use nearwire_wire::frame::Header;

use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result, unless_timed_out};
use crate::message::Message;
use crate::message::alloc::reserve;
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::remote::socket::{Socket, lost};
use crate::transport::{Event, Rx, Tx};
use crate::wait::deadline::Deadline;
use crate::wait::spin::WaitPolicy;
use crate::wait::wakeup::Wakeup;

/// The size of reads. A longer message is read straight into its own buffer.
const BUFFER: usize = 32 << 10;
/// How soon to come back to a write that has found no room, where nothing will say so.
const SOON: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub enum Writer {
    Stream(Arc<Socket>),
    Memory(Arc<ShmWriter>),
}

pub enum Reader {
    Stream(Box<Stream>),
    Memory(ShmReader, WaitPolicy),
}

pub struct Stream {
    pub socket: Arc<Socket>,
    buffer: Vec<u8>,
    start: usize,
    /// The tag of a long message, its place in its buffer, and that buffer so far.
    long: Option<(u8, Range<usize>, Vec<u8>)>,
    patience: WaitPolicy,
    last_len: usize,
    /// How much of a message that is too long is still to come.
    skip: u64,
    options: Options,
    slots: Slots,
}

impl Writer {
    /// Once it has begun, a message is sent whole, if need be during later calls. While there is no
    /// room it calls `drain`, if there is one, since the broker may be waiting for just that.
    pub fn send(
        &self,
        tag: u8,
        payload: &[u8],
        deadline: &mut Deadline,
        mut drain: Option<&mut dyn FnMut() -> Result<()>>,
    ) -> Result<()> {
        let (header, mut done) = (Header::new(payload.len(), tag), 0);
        let (parts, len) =
            ([header.as_bytes(), payload, &[]], header.as_bytes().len() + payload.len());
        loop {
            match self {
                Self::Stream(socket) => {
                    let taken =
                        if done < len { socket.offer(parts, done).map_err(lost)? } else { 0 };
                    done += taken;
                    if done == len && socket.flush().map_err(lost)? {
                        return Ok(());
                    }
                    if done > 0 && deadline.passed() {
                        socket.queue(parts, done);
                        return Ok(());
                    }
                    socket.wait(drain.is_some(), true, deadline.left());
                }
                Self::Memory(sender) => {
                    let pause = if let Deadline::Now = deadline {
                        Deadline::Now
                    } else {
                        Deadline::In(SOON)
                    };
                    match sender.send(tag, payload, pause) {
                        Err(error) if error.is_wait() => {}
                        sent => return sent,
                    }
                }
            }
            drain.as_mut().map_or(Ok(()), |drain| drain())?;
            if done == 0 && deadline.passed() {
                return Err(deadline.no_room());
            }
        }
    }
}

impl Reader {
    pub fn stream(socket: Arc<Socket>, options: Options) -> Self {
        let (buffer, (start, long, skip, slots)) = (Vec::with_capacity(BUFFER), Default::default());
        Self::Stream(
            Stream {
                socket,
                buffer,
                start,
                long,
                patience: WaitPolicy::new(options.wait),
                last_len: 0,
                skip,
                options,
                slots,
            }
            .into(),
        )
    }

    /// After `TimedOut` and `TooLarge` the connection goes on. A spin always yields: three processes
    /// take part, so another of them may well need this CPU.
    pub fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        let (receiver, patience) = match self {
            Self::Stream(stream) => return stream.recv(deadline),
            Self::Memory(receiver, patience) => (receiver, patience),
        };
        loop {
            let poll = |receiver: &mut ShmReader| {
                if !receiver.0.may_be_ready() {
                    return None;
                }
                unless_timed_out(receiver.recv(&mut Deadline::Now)).transpose()
            };
            if let Some(received) = patience.spin(receiver, 0, deadline, |_| true, poll) {
                return received;
            }
            if patience.sleeps() || deadline.passed() {
                break;
            }
        }
        receiver.recv(deadline)
    }

    pub fn arm(&mut self) -> Option<Wakeup<'_>> {
        match self {
            Self::Stream(stream) => {
                let socket = &stream.socket;
                Some(
                    Wakeup::on([Socket::as_fd(socket)])
                        .within((socket.unsent() > 0).then_some(SOON)),
                )
            }
            Self::Memory(receiver, _) => receiver.0.arm(),
        }
    }
}

impl Stream {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        loop {
            if let Some(message) = self.take()? {
                self.last_len = message.len();
                return Ok(message);
            }
            self.fill(deadline)?;
        }
    }

    /// Reads at least one byte.
    fn fill(&mut self, deadline: &mut Deadline) -> Result<()> {
        let socket = &self.socket;
        let into = self.long.as_mut().map_or(&mut self.buffer, |long| &mut long.2);
        let mut read = || {
            // What the broker has said before closing matters more than a write that fails.
            let flushed = socket.flush();
            match socket.read(into) {
                Ok(false) => flushed.err().map(Err),
                read => Some(read.map(drop)),
            }
        };
        let mut spins = true;
        loop {
            let mut outcome = read();
            if outcome.is_none() && spins {
                outcome =
                    self.patience.spin(&mut read, self.last_len, deadline, |_| true, |read| read());
            }
            if let Some(outcome) = outcome {
                return outcome.map_err(lost);
            }
            if deadline.passed() {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            if self.patience.sleeps() {
                spins = false;
                socket.wait(true, false, deadline.left());
            }
        }
    }

    /// With `None`, there is room for a read.
    fn take(&mut self) -> Result<Option<Message>> {
        if let Some((tag, place, mut bytes)) =
            self.long.take_if(|(_, place, bytes)| bytes.len() >= place.end)
        {
            self.buffer.extend(bytes.drain(place.end..));
            return Ok(Some(self.slots.adopt_from(tag, bytes, place.start)));
        }
        let skipped = self.skip.min((self.buffer.len() - self.start) as u64);
        (self.start, self.skip) = (self.start + skipped as usize, self.skip - skipped);
        let rest = &self.buffer[self.start..];
        match Header::parse(rest) {
            Some((len, _, head)) if len > self.options.max_message.max(8 << 10) as u64 => {
                self.skip = len.saturating_add(head as u64);
                return Err(Limit::skipped(&self.options, len as usize));
            }
            Some((len, tag, head)) if rest.len() >= head + len as usize => {
                self.start += head + len as usize;
                return self.slots.copy(tag, &rest[head..][..len as usize]).map(Some);
            }
            Some((len, tag, head)) if head + len as usize > BUFFER => {
                let mut bytes = Vec::new();
                reserve(&mut bytes, len as usize + page::MAX_PADDING)?;
                let start = page::pad(&mut bytes);
                bytes.extend_from_slice(&rest[head..]);
                (self.long, self.start) =
                    (Some((tag, start..start + len as usize, bytes)), self.buffer.len());
            }
            _ => {}
        }
        self.buffer.drain(..std::mem::take(&mut self.start));
        Ok(None)
    }
}

/// The ring to a broker. Dropping it closes it, in the process that made it.
pub struct ShmWriter(Mutex<Tx>, Origin);

impl ShmWriter {
    pub fn new(sender: Tx) -> Self {
        Self(Mutex::new(sender), Origin::here())
    }

    pub fn send(&self, tag: u8, payload: &[u8], deadline: Deadline) -> Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).send(tag, payload, &[], deadline)
    }
}

impl Drop for ShmWriter {
    fn drop(&mut self) {
        if self.1.is_here() {
            let _ = self.0.get_mut().unwrap_or_else(PoisonError::into_inner).close();
        }
    }
}

/// The ring from a broker. Dropping it closes it, in the process that made it.
pub struct ShmReader(Rx, Origin);

impl ShmReader {
    pub fn new(receiver: Rx) -> Self {
        Self(receiver, Origin::here())
    }

    fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        loop {
            match self.0.next(deadline)? {
                Event::Message(message) => return Ok(message),
                Event::Nothing => {}
                Event::Failed(error) => return Err(error),
                Event::Closed | Event::NoSenders | Event::Ended => {
                    return Err(Error::of(ErrorKind::Closed));
                }
            }
        }
    }
}

impl Drop for ShmReader {
    fn drop(&mut self) {
        if self.1.is_here() {
            let _ = self.0.close();
        }
    }
}
