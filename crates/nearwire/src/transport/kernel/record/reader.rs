//! The receiving end of a record mechanism.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::socket::Received;
use nearwire_wire::chunk::{self, Assembler};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::io::{QUEUE_REPLACED, RecordIo};
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::message::peer::Numbering;
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::reader::Reader;
use crate::transport::kernel::receiver_gone;
use crate::transport::kernel::socket::io::Socket;
use crate::transport::kernel::writers::PrivacyCheck;
use crate::wait::poller::poll_one;
use crate::wait::retry::Backoff;
use crate::wait::wakeup::Wakeup;
use crate::wait::write_retry::RECHECK;

/// Without a descriptor, a timed wait looks again after each of these pauses.
const PAUSES: Backoff = Backoff::between(Duration::from_micros(20), Duration::from_millis(5));

/// What was read and has not been given out.
enum Next {
    Record(u8, Received),
    /// With the error to report, unless the sender closed cleanly.
    End(Option<Error>),
}

pub struct RecordReader<Io> {
    io: Io,
    next: Option<Next>,
    numbering: Numbering,
    /// For an object that is no connection, to which anybody with the permission can write.
    privacy: Option<PrivacyCheck>,
    /// With `?chunk`.
    assembler: Option<Assembler>,
    options: Options,
    pauses: Backoff,
    /// The tag and length of the last record, if it was a whole message and is still in the buffer.
    last: Option<(u8, usize)>,
}

impl<Io: RecordIo> RecordReader<Io> {
    pub fn boxed(io: Io, options: &Options) -> Box<dyn Reader> {
        let assembler = options.chunk.then(|| Assembler::new(options.max_message));
        let connection = io.socket().filter(|socket| socket.kind.has_connections);
        Box::new(Self {
            numbering: Numbering::new(connection.map(Socket::source).unwrap_or_default()),
            privacy: connection.is_none().then(|| PrivacyCheck::new(io.writers())),
            io,
            next: None,
            assembler,
            options: *options,
            pauses: PAUSES,
            last: None,
        })
    }

    /// Whether only some of a message's chunks have come.
    fn is_midway(&self) -> bool {
        self.assembler.as_ref().is_some_and(Assembler::is_midway)
    }

    /// The error that follows a connection's last message, if its sender did not close cleanly.
    fn failure_at_end(&self) -> Option<Error> {
        if self.io.socket().is_some_and(Socket::peer_aborted) {
            return Some(Error::aborted());
        }
        self.is_midway().then(Error::cut_short)
    }

    /// Makes a message of the record in the buffer, or adds that to one.
    fn deliver(
        &mut self,
        tag: u8,
        len: usize,
        fds: &mut Vec<OwnedFd>,
        slots: &mut Slots,
    ) -> Result<Event> {
        let too_large = |bytes, len| {
            let remedy = "it was skipped; raise ?max_message here, or give both ends ?chunk";
            Limit { bytes, remedy }.error(len)
        };
        let mut longest = self.io.limit().bytes;
        if !self.options.chunk {
            longest = longest.min(self.options.max_message);
        }
        if len > longest {
            self.numbering.count();
            return Err(too_large(longest, len as u64));
        }
        let record = &self.io.buffer()[..len];
        let mut message = match self.assembler.as_mut().map(|assembler| assembler.push(record)) {
            None => slots.copy(tag, record)?,
            Some(Ok(None)) => return Ok(Event::Nothing),
            Some(Ok(Some((tag, bytes)))) => slots.adopt(tag, bytes),
            Some(Err(chunk::Error::TooLarge { announced })) => {
                self.numbering.count();
                return Err(too_large(self.options.max_message, announced));
            }
            Some(Err(chunk::Error::Incomplete)) => return Err(Error::cut_short()),
            Some(Err(chunk::Error::OutOfMemory)) => return Err(Error::of(ErrorKind::Exhausted)),
            Some(Err(chunk::Error::Malformed)) => {
                let error =
                    Error::new(ErrorKind::Corrupt, "a record is not a chunk, and was skipped");
                return Err(error.remedy("give both ends ?chunk, or neither"));
            }
        };
        let header = if self.options.chunk { chunk::HEADER } else { 0 };
        let was_one_record = header + message.len() == len;
        self.last = was_one_record.then_some((tag, len));
        if let Some(privacy) = &mut self.privacy {
            self.numbering.source.is_trusted = privacy.is_private(|| self.io.writers());
        }
        message.set_source(self.numbering.count());
        if !fds.is_empty() {
            message.set_fds(std::mem::take(fds));
        }
        Ok(Event::Message(message))
    }
}

fn queue_replaced() -> Error {
    Error::new(ErrorKind::PeerLost, "another program removed the queue, with any messages in it")
        .remedy("it has been made again, so receive to go on; see RemoveIPC in logind.conf")
}

impl<Io: RecordIo> Reader for RecordReader<Io> {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.io.fd()
    }

    fn is_connected(&self) -> bool {
        self.options.scheme.capabilities().tells_close
    }

    fn longest_sleep(&self) -> Option<Duration> {
        // A queue can be removed without an event, so its receiver must wake to look.
        let is_queue = self.io.socket().is_none();
        if self.io.fd().is_none() { Some(Wakeup::RETRY) } else { is_queue.then_some(RECHECK) }
    }

    fn fill(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let timed = timeout.filter(|timeout| !timeout.is_zero());
        if let (Some(_), Some(fd)) = (timed, self.io.fd()) {
            poll_one(fd, PollFlags::IN, timed.min(Some(RECHECK)))?;
        }
        self.last = None;
        self.next = match self.io.receive(timeout.is_none()) {
            Ok(Some((tag, read))) => Some(Next::Record(tag, read)),
            Ok(None) => Some(Next::End(self.failure_at_end())),
            Err(Errno::AGAIN | Errno::INTR) => None,
            Err(QUEUE_REPLACED) => return Err(queue_replaced()),
            Err(errno) => match receiver_gone::explain(errno, self.options.scheme) {
                Some(error) => Some(Next::End(Some(error))),
                None => return Err(Error::os("receive", errno)),
            },
        };
        if self.next.is_some() {
            self.pauses = PAUSES;
        } else if let (Some(timeout), None) = (timed, self.io.fd()) {
            std::thread::sleep(self.pauses.step().min(timeout));
        }
        Ok(self.next.is_some())
    }

    fn is_ready(&self) -> bool {
        self.next.is_some()
    }

    fn next_event(&mut self, slots: &mut Slots) -> Result<Event> {
        let (tag, mut read) = match self.next.take() {
            None => return Ok(Event::Nothing),
            Some(Next::End(error)) => return Ok(error.map_or(Event::Closed, Event::Failed)),
            Some(Next::Record(tag, read)) => (tag, read),
        };
        // After either of these two errors the record stays, and the next call delivers it.
        if std::mem::take(&mut read.lost_fds) {
            self.next = Some(Next::Record(tag, read));
            return Err(Error::lost_fds());
        }
        let event = self.deliver(tag, read.len, &mut read.fds, slots);
        if event.as_ref().is_err_and(|error| error.kind() == ErrorKind::Exhausted) {
            self.next = Some(Next::Record(tag, read));
        }
        event
    }

    fn close(&mut self) -> Result<()> {
        let holds_record = matches!(self.next.take(), Some(Next::Record(..)));
        // On a connection, half a message needs no report here: the rest is in the kernel, where
        // `close_input` finds it, or its sender has yet to write it and will fail.
        let holds_chunks = !self.is_connected() && self.is_midway();
        let closed = self.io.close_input();
        if holds_record || holds_chunks { Err(Error::untaken()) } else { closed }
    }

    fn put_back(&mut self) -> bool {
        self.last.take().is_some_and(|(tag, len)| self.io.put_back(tag, len))
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        self.io.abort_flag()
    }

    fn restore_name(&mut self) -> Result<Option<Box<dyn Reader>>> {
        Ok(self.io.restore_name()?.map(|io| Self::boxed(io, &self.options)))
    }
}
