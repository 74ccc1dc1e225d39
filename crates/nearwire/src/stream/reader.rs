//! The receiving end of one byte stream.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nearwire_wire::frame::{self, Decoder};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::Shutdown;

use super::Conduit;
use crate::end::{Limit, Source, Turn};
use crate::message::Slots;
use crate::options::Options;
use crate::sys::poller::poll_one;
use crate::sys::socket::MOST_FDS;
use crate::waiting::Nap;
use crate::{Error, ErrorKind, Result, Scheme};

/// Any longer, and a pipe frees and allocates pages in place of reusing two.
const HEAD_START: Duration = Duration::from_micros(2);

#[derive(Debug)]
pub struct Reader {
    pub conduit: Conduit,
    decoder: Decoder,
    limit: usize,
    /// The bytes read so far.
    offset: u64,
    /// The messages taken since the last read.
    taken: usize,
    /// Descriptors, each with the offset at which its read ended. The kernel ends a read inside
    /// the write that brought descriptors, so they belong to the frame that holds its last byte.
    fds: VecDeque<(u64, OwnedFd)>,
    /// Whether descriptors were dropped, which is reported once.
    lost_fds: bool,
    /// What to report after the last whole frame.
    end: Option<Result<()>>,
}

impl Reader {
    pub fn new(conduit: Conduit, options: &Options) -> Self {
        let (decoder, limit) =
            (Decoder::new(options.framing, options.max_message), options.max_message);
        Self {
            conduit,
            decoder,
            limit,
            offset: 0,
            taken: 0,
            fds: VecDeque::new(),
            lost_fds: false,
            end: None,
        }
    }

    fn ending(&self) -> Result<()> {
        match &self.conduit {
            // Only on a network can a reset take bytes that were on their way here.
            Conduit::Socket(socket) if socket.scheme() == Scheme::Tcp && socket.was_reset() => {
                Err(Error::new(ErrorKind::PeerLost, "the sender reset the connection"))
            }
            _ => Ok(()),
        }
    }
}

impl Source for Reader {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.conduit.as_fd())
    }

    fn nap(&self) -> Nap<'_> {
        Nap::on([self.conduit.as_fd()])
    }

    fn fill(&mut self, timeout: Option<Duration>) -> Result<bool> {
        if timeout.is_some_and(|timeout| !timeout.is_zero()) {
            poll_one(&self.conduit, PollFlags::IN, timeout)?;
        }
        // A reader at a streaming writer's heels keeps falling asleep, and the writer pays for each
        // wake-up. Letting it get ahead takes less time than one of those.
        if timeout.is_none() && self.taken > 1 && self.decoder.buffered() == 0 {
            let start = Instant::now();
            while start.elapsed() < HEAD_START {
                std::hint::spin_loop();
            }
        }
        self.taken = 0;
        let space = self.decoder.space().map_err(|_| Error::of(ErrorKind::Exhausted))?;
        match self.conduit.read(space, timeout.is_none()) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Ok(read) if read.len > 0 => {
                self.decoder.filled(read.len);
                self.offset += read.len as u64;
                // Two frames can have theirs here at once.
                let room = 2 * MOST_FDS - self.fds.len();
                self.lost_fds |= read.lost_fds || read.fds.len() > room;
                self.fds.extend(read.fds.into_iter().take(room).map(|fd| (self.offset, fd)));
            }
            Ok(_) | Err(Errno::CONNRESET) => {
                self.end = Some(self.ending().inspect(|()| self.decoder.finish()));
            }
            Err(errno) => {
                self.end = Some(Err(Error::new(
                    ErrorKind::PeerLost,
                    format!("the connection broke: {errno}"),
                )))
            }
        }
        Ok(true)
    }

    fn is_ready(&self) -> bool {
        self.end.is_some() || self.lost_fds || !matches!(self.decoder.peek(), Ok(None))
    }

    fn turn(&mut self, slots: &mut Slots) -> Result<Turn> {
        if std::mem::take(&mut self.lost_fds) {
            return Err(Error::lost_fds());
        }
        let mut message = match (self.decoder.peek(), &self.end) {
            (Ok(Some((tag, bytes))), _) => slots.copy(tag, bytes)?,
            (Ok(None), None) => return Ok(Turn::Nothing),
            (Ok(None), Some(Err(error))) => return Ok(Turn::Failed(error.clone())),
            (Ok(None), Some(Ok(()))) if self.decoder.buffered() == 0 => return Ok(Turn::Closed),
            (Ok(None), Some(Ok(()))) => return Ok(Turn::Failed(Error::cut_short())),
            (Err(frame::Error::OutOfMemory), _) => return Err(Error::of(ErrorKind::Exhausted)),
            (Err(frame::Error::TooLarge { announced }), _) => {
                let error = |remedy| Limit { bytes: self.limit, remedy }.error(announced);
                // A pipe cannot drop one of its senders.
                if let Conduit::Pipe { .. } = self.conduit {
                    self.decoder.skip();
                    return Err(error(
                        "it was skipped; raise ?max_message here, or check the sender's ?framing",
                    ));
                }
                return Ok(Turn::Failed(error(
                    "that sender was dropped; raise ?max_message here, or check its ?framing",
                )));
            }
        };
        let _ = self.decoder.next_frame();
        self.taken += 1;
        let frame_end = self.offset - self.decoder.buffered() as u64;
        let count = self.fds.partition_point(|&(offset, _)| offset <= frame_end);
        if count > 0 {
            message.set_fds(self.fds.drain(..count).map(|(_, fd)| fd).collect());
        }
        Ok(Turn::Message(message))
    }

    fn close(&mut self) {
        self.conduit.shut(Shutdown::Read);
    }
}
