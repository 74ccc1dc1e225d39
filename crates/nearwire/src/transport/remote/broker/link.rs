//! Frames to and from a broker, on one socket or one pair of rings.
//!
//! A spin here always yields. A client, the broker and a worker all take part in each call, so one
//! of the others may well need this CPU.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use nearwire_sys::fork::Origin;
use nearwire_sys::page;
use nearwire_wire::frame::{self, Decoder, Framing, Header};
use nearwire_wire::work::{ID, encode_id};
use rustix::event::PollFlags;

use super::ring_writer::RingWriter;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result, unless_timed_out};
use crate::message::Message;
use crate::message::alloc::reserve;
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::remote::socket::Socket;
use crate::transport::{Event, Rx, Tx};
use crate::wait::deadline::Deadline;
use crate::wait::spin::YieldingWaitPolicy;
use crate::wait::wakeup::Wakeup;

/// A frame of this length is received however low `?max_message` is, since it may be a reason.
pub const LONGEST_REASON: usize = 8 << 10;
/// The size of reads. A frame that does not fit is read straight into a buffer of its own.
const READ_SIZE: usize = 32 << 10;
/// How soon to try a write again that found no room, where nothing will report room.
const WRITE_RETRY: Duration = Duration::from_millis(1);

pub struct Link {
    pub writer: Writer,
    pub reader: Reader,
}

impl Link {
    pub fn on_socket(socket: Socket, options: Options) -> Self {
        let socket = Arc::new(socket);
        let reader = SocketReader {
            socket: Arc::clone(&socket),
            decoder: Decoder::new(Framing::Frames, options.max_message.max(LONGEST_REASON)),
            long: None,
            wait_policy: YieldingWaitPolicy::new(options.wait),
            last_len: 0,
            options,
            slots: Slots::default(),
        };
        Self { writer: Writer::Socket(socket), reader: Reader::Socket(reader.into()) }
    }

    pub fn on_rings((sender, receiver): (Tx, Rx), options: Options) -> Self {
        let writer = Arc::new(RingWriter::new(sender));
        let reader = RingReader {
            receiver,
            writer: Arc::clone(&writer),
            wait_policy: YieldingWaitPolicy::new(options.wait),
            origin: Origin::here(),
        };
        Self { writer: Writer::Ring(writer), reader: Reader::Ring(reader) }
    }
}

/// Any thread may use a clone, but only one at a time, or the pieces of their frames would mix.
#[derive(Clone)]
pub enum Writer {
    Socket(Arc<Socket>),
    Ring(Arc<RingWriter>),
}

impl Writer {
    /// Takes a frame without waiting. It goes at the latest during the next calls that find room.
    pub fn queue(&self, tag: u8, payload: &[u8]) -> Result<()> {
        match self {
            Self::Socket(socket) => {
                socket.queue([Header::new(payload.len(), tag).as_bytes(), payload], 0)
            }
            Self::Ring(ring) => ring.queue(tag, payload)?,
        }
        Ok(())
    }

    /// Sends what fits of the frames that were queued.
    pub fn flush(&self) -> Result<()> {
        match self {
            Self::Socket(socket) => socket.flush().map(drop),
            Self::Ring(ring) => ring.flush().map(drop),
        }
    }

    /// Sends a worker's answer, after the `id` of its request if that is given. What an interrupted
    /// call leaves goes during later calls. If it fails and the connection goes on, the id was sent.
    pub fn send_answer(&self, id: Option<u64>, tag: u8, payload: &[u8]) -> Result<()> {
        let mut id_frame = [0; 10];
        let prefix = match (id.map(encode_id), self) {
            (None, _) => &[][..],
            // On a socket, the two frames go in one system call.
            (Some(id), Self::Socket(_)) => {
                let (header, rest) = id_frame.split_at_mut(2);
                header.copy_from_slice(Header::new(id.len(), ID).as_bytes());
                rest.copy_from_slice(&id);
                &id_frame[..]
            }
            (Some(id), Self::Ring(ring)) => {
                ring.queue(ID, &id)?;
                &[][..]
            }
        };
        match self.send_after(prefix, tag, payload, &mut Deadline::Never, None) {
            Err(error) if error.is_wait() => {
                if let Self::Socket(socket) = self {
                    socket.queue([prefix], 0);
                }
                self.queue(tag, payload)
            }
            sent => sent,
        }
    }

    /// Sends a frame. If time runs out after a part has gone, the rest goes during later calls.
    ///
    /// While there is no room it calls `receive`. The broker may be waiting for this end to
    /// take its answers before it takes more requests.
    pub fn send(
        &self,
        tag: u8,
        payload: &[u8],
        deadline: &mut Deadline,
        receive: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        self.send_after(&[], tag, payload, deadline, Some(receive))
    }

    /// On a socket, the bytes of `prefix` go before the frame.
    fn send_after(
        &self,
        prefix: &[u8],
        tag: u8,
        payload: &[u8],
        deadline: &mut Deadline,
        mut receive: Option<&mut dyn FnMut() -> Result<()>>,
    ) -> Result<()> {
        let header = Header::new(payload.len(), tag);
        let parts = [prefix, header.as_bytes(), payload];
        let len = parts.iter().map(|part| part.len()).sum();
        let mut written = 0;
        loop {
            match self {
                Self::Socket(socket) => {
                    if written < len {
                        written += socket.write(parts, written)?;
                    }
                    if written == len && socket.flush()? {
                        return Ok(());
                    }
                    if written > 0 && deadline.passed() {
                        socket.queue(parts, written);
                        return Ok(());
                    }
                    let reads = if receive.is_some() { PollFlags::IN } else { PollFlags::empty() };
                    socket.wait(PollFlags::OUT | reads, deadline.left());
                }
                Self::Ring(ring) => {
                    let may_wait = !matches!(deadline, Deadline::Now);
                    let step = if may_wait { Deadline::In(WRITE_RETRY) } else { Deadline::Now };
                    match ring.send(tag, payload, step) {
                        Err(error) if error.is_wait() => {}
                        sent => return sent,
                    }
                }
            }
            if let Some(receive) = &mut receive {
                receive()?;
            }
            if written == 0 && deadline.passed() {
                return Err(deadline.no_room());
            }
        }
    }
}

pub enum Reader {
    Socket(Box<SocketReader>),
    Ring(RingReader),
}

impl Reader {
    /// After `TimedOut`, `TooLarge` and `Exhausted` the connection goes on.
    pub fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        match self {
            Self::Socket(reader) => reader.recv(deadline),
            Self::Ring(reader) => reader.recv(deadline),
        }
    }

    pub fn arm(&mut self) -> Option<Wakeup<'_>> {
        match self {
            Self::Socket(reader) => {
                // Only a receive flushes the rest of a frame that a send has left.
                let flush_in = (reader.socket.unsent() > 0).then_some(WRITE_RETRY);
                Some(Wakeup::on([Socket::as_fd(&reader.socket)]).within(flush_in))
            }
            Self::Ring(reader) => {
                let flush_in = reader.writer.has_unsent().then_some(WRITE_RETRY);
                reader.receiver.arm().map(|wakeup| wakeup.within(flush_in))
            }
        }
    }
}

pub struct SocketReader {
    socket: Arc<Socket>,
    decoder: Decoder,
    /// While there is one, reads go there and not to the decoder.
    long: Option<LongFrame>,
    wait_policy: YieldingWaitPolicy,
    last_len: usize,
    options: Options,
    slots: Slots,
}

/// A frame that is being read into the buffer that its message will own, which saves a copy.
struct LongFrame {
    tag: u8,
    buffer: Vec<u8>,
    /// Where in `buffer` the payload goes.
    payload: Range<usize>,
}

impl SocketReader {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        loop {
            if let Some(message) = self.take_message()? {
                self.last_len = message.len();
                return Ok(message);
            }
            self.fill(deadline)?;
        }
    }

    /// Takes the next frame, if all of it has been read.
    fn take_message(&mut self) -> Result<Option<Message>> {
        if let Some(mut long) = self.long.take_if(|long| long.buffer.len() >= long.payload.end) {
            self.decoder.append(|bytes| bytes.extend(long.buffer.drain(long.payload.end..)));
            return Ok(Some(self.slots.adopt_from(long.tag, long.buffer, long.payload.start)));
        }
        match self.decoder.peek() {
            Ok(Some((tag, payload))) => {
                // The frame is taken only once it is copied, so that running out of memory loses none.
                let message = self.slots.copy(tag, payload)?;
                let _ = self.decoder.next_frame();
                return Ok(Some(message));
            }
            Ok(None) => {}
            Err(frame::Error::TooLarge { announced }) => {
                self.decoder.skip();
                return Err(Limit::skipped(&self.options, announced as usize));
            }
            Err(frame::Error::OutOfMemory) => return Err(Error::of(ErrorKind::Exhausted)),
        }
        if let Some((tag, len, arrived)) = self.decoder.peek_longer_than(READ_SIZE) {
            let mut buffer = Vec::new();
            reserve(&mut buffer, len + page::MAX_PADDING)?;
            let start = page::pad(&mut buffer);
            buffer.extend_from_slice(arrived);
            self.long = Some(LongFrame { tag, buffer, payload: start..start + len });
            self.decoder.clear();
        }
        Ok(None)
    }

    /// Waits until something has been read.
    fn fill(&mut self, deadline: &mut Deadline) -> Result<()> {
        let mut try_read = || {
            let flushed = self.socket.flush();
            let read = match &mut self.long {
                Some(long) => self.socket.read(&mut long.buffer),
                None => self.decoder.append(|bytes| {
                    // The decoder holds only part of one frame, of `READ_SIZE` at most.
                    bytes.reserve(READ_SIZE - bytes.len());
                    self.socket.read(bytes)
                }),
            };
            match read {
                // A failed write counts only once all is read, since the broker may have said why.
                Ok(false) => flushed.err().map(Err),
                read => Some(read.map(drop)),
            }
        };
        let mut has_slept = false;
        loop {
            let mut outcome = try_read();
            if outcome.is_none() && !has_slept {
                outcome = self.wait_policy.spin(self.last_len, deadline, &mut try_read);
            }
            if let Some(outcome) = outcome {
                return outcome;
            }
            if deadline.passed() {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            if self.wait_policy.sleeps() {
                self.socket.wait(PollFlags::IN, deadline.left());
                has_slept = true;
            }
        }
    }
}

/// The ring from a broker. Dropping it closes it, in the process that made it.
pub struct RingReader {
    receiver: Rx,
    /// A receive sends what this has left.
    writer: Arc<RingWriter>,
    wait_policy: YieldingWaitPolicy,
    origin: Origin,
}

impl RingReader {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        // A failed write is no error here, since the receive says more of why the broker has gone.
        while self.writer.flush().is_ok_and(|is_flushed| !is_flushed) {
            let mut step = Deadline::In(deadline.within(WRITE_RETRY));
            match next_message(&mut self.receiver, &mut step) {
                Err(error) if error.is_wait() && !deadline.passed() => {}
                received => return received,
            }
        }
        let poll = |receiver: &mut Rx| {
            if !receiver.may_be_ready() {
                return None;
            }
            unless_timed_out(next_message(receiver, &mut Deadline::Now)).transpose()
        };
        loop {
            if let Some(received) = self.wait_policy.spin(0, deadline, || poll(&mut self.receiver))
            {
                return received;
            }
            if self.wait_policy.sleeps() || deadline.passed() {
                return next_message(&mut self.receiver, deadline);
            }
        }
    }
}

fn next_message(receiver: &mut Rx, deadline: &mut Deadline) -> Result<Message> {
    loop {
        match receiver.next(deadline)? {
            Event::Message(message) => return Ok(message),
            Event::Nothing => {}
            Event::Failed(error) => return Err(error),
            Event::Closed | Event::NoSenders | Event::Ended => {
                return Err(Error::of(ErrorKind::Closed));
            }
        }
    }
}

impl Drop for RingReader {
    fn drop(&mut self) {
        if self.origin.is_here() {
            let _ = self.receiver.close();
        }
    }
}
