//! The receiving end of a record mechanism.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::socket::Received;
use nearwire_wire::chunk::{self, Assembler};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::{Medium, QUEUE_REPLACED};
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::source::Source;
use crate::wait::poller::poll_one;
use crate::wait::wakeup::Wakeup;
use crate::wait::write_retry::RECHECK;

/// Without a descriptor, a timed wait looks again after pauses that double within this range.
const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(5)];

enum Next {
    Record(u8, Received),
    End(Option<Error>),
}

pub struct Reader<M> {
    medium: M,
    next: Option<Next>,
    assembler: Option<Assembler>,
    limit: Limit,
    connected: bool,
    removable: bool,
    pause: Duration,
    /// The tag and length of the last record, if it was a whole message and the medium still has it.
    last: Option<(u8, usize)>,
}

impl<M: Medium> Reader<M> {
    pub fn new(medium: M, options: &Options) -> Self {
        let assembler = options.chunk.then(|| Assembler::new(options.max_message));
        let remedy = "it was skipped; raise ?max_message here, or give both ends ?chunk";
        let limit = Limit { bytes: options.max_message, remedy };
        let connected = options.scheme.capabilities().tells_close;
        let removable = options.scheme.capabilities().persistent;
        Self {
            medium,
            next: None,
            assembler,
            limit,
            connected,
            removable,
            pause: PAUSES[0],
            last: None,
        }
    }

    /// The error that follows a connection's last message, if its sender did not close cleanly.
    fn ending(&self) -> Option<Error> {
        let is_midway = self.assembler.as_ref().is_some_and(Assembler::is_midway);
        self.medium
            .sender_aborted()
            .then(Error::aborted)
            .or_else(|| is_midway.then(Error::cut_short))
    }

    fn deliver(
        &mut self,
        tag: u8,
        len: usize,
        fds: &mut Vec<OwnedFd>,
        slots: &mut Slots,
    ) -> Result<Event> {
        let record_limit = Limit { bytes: self.medium.limit().bytes, ..self.limit };
        let record_limit =
            if self.assembler.is_some() { record_limit } else { record_limit.and(self.limit) };
        if len > record_limit.bytes {
            return Err(record_limit.error(len as u64));
        }
        let record = &self.medium.bytes()[..len];
        let mut message = match self.assembler.as_mut().map(|assembler| assembler.push(record)) {
            None => slots.copy(tag, record)?,
            Some(Ok(None)) => return Ok(Event::Nothing),
            Some(Ok(Some((tag, bytes)))) => slots.adopt(tag, bytes),
            Some(Err(chunk::Error::TooLarge { announced })) => {
                return Err(self.limit.error(announced));
            }
            Some(Err(chunk::Error::Incomplete)) => return Err(Error::cut_short()),
            Some(Err(chunk::Error::OutOfMemory)) => return Err(Error::of(ErrorKind::Exhausted)),
            Some(Err(chunk::Error::Malformed)) => {
                let error =
                    Error::new(ErrorKind::Corrupt, "a record is not a chunk, and was skipped");
                return Err(error.remedy("give both ends ?chunk, or neither"));
            }
        };
        let header = if self.assembler.is_some() { chunk::HEADER } else { 0 };
        self.last = (header + message.len() == len).then_some((tag, len));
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

impl<M: Medium> Source for Reader<M> {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.medium.fd()
    }

    fn is_connected(&self) -> bool {
        self.connected
    }

    fn wakeup(&self) -> Wakeup<'_> {
        // Only a queue can be removed without an event.
        let limit = Some(RECHECK).filter(|_| self.removable);
        self.medium.fd().map_or(Wakeup::timed(Wakeup::RETRY), |fd| Wakeup::on([fd]).within(limit))
    }

    fn fill(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let timed = timeout.filter(|timeout| !timeout.is_zero());
        if let (Some(_), Some(fd)) = (timed, self.medium.fd()) {
            poll_one(fd, PollFlags::IN, timed.min(Some(RECHECK)))?;
        }
        self.last = None;
        self.next = match self.medium.get(timeout.is_none()) {
            Ok(Some((tag, read))) => Some(Next::Record(tag, read)),
            Ok(None) => Some(Next::End(self.ending())),
            Err(Errno::AGAIN | Errno::INTR) => None,
            Err(QUEUE_REPLACED) => return Err(queue_replaced()),
            Err(errno) => Some(Next::End(Some(
                self.medium.explain(errno).ok_or_else(|| Error::os("receive", errno))?,
            ))),
        };
        if self.next.is_some() {
            self.pause = PAUSES[0];
        } else if let (Some(timeout), None) = (timed, self.medium.fd()) {
            std::thread::sleep(self.pause.min(timeout));
            self.pause = (self.pause * 2).min(PAUSES[1]);
        }
        Ok(self.next.is_some())
    }

    fn is_ready(&self) -> bool {
        self.next.is_some()
    }

    fn turn(&mut self, slots: &mut Slots) -> Result<Event> {
        let (tag, mut read) = match self.next.take() {
            None => return Ok(Event::Nothing),
            Some(Next::End(error)) => return Ok(error.map_or(Event::Closed, Event::Failed)),
            Some(Next::Record(tag, read)) => (tag, read),
        };
        let lost_fds = std::mem::take(&mut read.lost_fds);
        let turn = if lost_fds {
            Err(Error::lost_fds())
        } else {
            self.deliver(tag, read.len, &mut read.fds, slots)
        };
        if lost_fds || turn.as_ref().is_err_and(|error| error.kind() == ErrorKind::Exhausted) {
            self.next = Some(Next::Record(tag, read));
        }
        turn
    }

    fn close(&mut self) -> Result<()> {
        let holds_record = matches!(self.next.take(), Some(Next::Record(..)));
        // With a connection, the rest of a message is in the kernel or its sender has yet to fail.
        let is_midway =
            !self.connected && self.assembler.as_ref().is_some_and(Assembler::is_midway);
        let closed = self.medium.close_input();
        if holds_record || is_midway { Err(Error::untaken()) } else { closed }
    }

    fn put_back(&mut self) -> bool {
        self.last.take().is_some_and(|(tag, len)| self.medium.put_back(tag, len))
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        self.medium.abort_flag()
    }

    fn successor(&mut self) -> Result<Option<Box<dyn Source>>> {
        self.medium.successor()
    }
}
