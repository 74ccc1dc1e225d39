//! The receiving end of one byte stream.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::socket::{MOST_FDS, Received};
use nearwire_wire::frame::{self, Decoder, Framing};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::half::StreamHalf;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::message::limit::Limit;
use crate::message::peer::{Numbering, Source, new_id};
use crate::message::slots::Slots;
use crate::transport::Event;
use crate::transport::kernel::reader::Reader;
use crate::transport::kernel::socket::silence::{SILENCE_CHECK, means_silence, silent_machine};
use crate::transport::kernel::writers::{PrivacyCheck, writers_of};
use crate::wait::poller::poll_one;
use crate::wait::spin::let_stream_writer_get_ahead;

#[derive(Debug)]
pub struct StreamReader {
    pub half: StreamHalf,
    decoder: Decoder,
    numbering: Numbering,
    /// For a FIFO, which anybody with the permission can open.
    privacy: Option<PrivacyCheck>,
    limit: usize,
    has_frames: bool,
    /// The bytes read so far.
    bytes_read: u64,
    /// The messages taken since the last read.
    taken: usize,
    /// Descriptors, each with the offset at which its read ended. The kernel ends a read inside
    /// the write that brought descriptors, so they belong to the frame that holds its last byte.
    fds: VecDeque<(u64, OwnedFd)>,
    /// Whether descriptors were dropped, which is reported once.
    lost_fds: bool,
    /// How the stream ended, if it has. That is reported after the last whole frame.
    end: Option<Result<()>>,
}

impl StreamReader {
    pub fn new(half: StreamHalf, options: &Options) -> Self {
        let (source, privacy) = match &half {
            StreamHalf::Socket(socket) => (socket.source(), None),
            StreamHalf::Pipe(pipe) if pipe.is_unnamed() => {
                (Source { id: new_id(), ..writers_of(pipe) }, None)
            }
            StreamHalf::Pipe(fifo) => {
                (Source::default(), Some(PrivacyCheck::new(writers_of(fifo))))
            }
        };
        Self {
            half,
            numbering: Numbering::new(source),
            privacy,
            decoder: Decoder::new(options.framing, options.max_message),
            limit: options.max_message,
            has_frames: options.framing == Framing::Frames,
            bytes_read: 0,
            taken: 0,
            fds: VecDeque::new(),
            lost_fds: false,
            end: None,
        }
    }

    /// Whether the stream ended before its first byte.
    pub fn was_never_used(&self) -> bool {
        self.end.is_some() && self.bytes_read == 0
    }

    /// At the end of the stream, fails if the sender did not close cleanly.
    fn check_clean_end(&self) -> Result<()> {
        let has_aborted = match &self.half {
            StreamHalf::Pipe(pipe) => pipe.sender_aborted(),
            StreamHalf::Socket(socket) if !socket.is_tcp() => socket.peer_aborted(),
            // Only on a network can a reset discard bytes that were on their way here.
            StreamHalf::Socket(socket) if socket.was_reset() => {
                return Err(Error::new(ErrorKind::PeerLost, "the sender reset the connection"));
            }
            StreamHalf::Socket(socket) => {
                !self.has_frames && socket.had_urgent_byte(self.bytes_read)
            }
        };
        if has_aborted { Err(Error::aborted()) } else { Ok(()) }
    }

    /// Takes in what one read has brought.
    #[inline]
    fn absorb(&mut self, mut read: Received) {
        if !self.has_frames
            && let StreamHalf::Socket(socket) = &self.half
            && socket.note_abort_marker(&read.fds)
        {
            // The marker's byte and descriptor are no part of a message.
            read = Received::bare(read.len - 1);
        }
        if let Some(privacy) = &mut self.privacy {
            self.numbering.source.is_trusted = privacy.is_private(|| writers_of(&self.half));
        }
        self.decoder.filled(read.len);
        self.bytes_read += read.len as u64;
        // No more than two frames of a sender that keeps to the protocol have descriptors waiting.
        let room = 2 * MOST_FDS - self.fds.len();
        self.lost_fds |= read.lost_fds || read.fds.len() > room;
        self.fds.extend(read.fds.into_iter().take(room).map(|fd| (self.bytes_read, fd)));
    }

    /// Deals with a frame that is over the limit. A socket's sender is dropped. A pipe cannot drop
    /// one of its senders, so there the frame is skipped.
    fn refuse(&mut self, announced: u64) -> Result<Event> {
        let error = |remedy| Limit { bytes: self.limit, remedy }.error(announced);
        if let StreamHalf::Socket(_) = self.half {
            let remedy = "that sender was dropped; raise ?max_message here, or check its ?framing";
            return Ok(Event::Failed(error(remedy)));
        }
        if self.decoder.take_abort() {
            return Err(Error::aborted());
        }
        self.decoder.skip();
        self.numbering.count();
        Err(error("it was skipped; raise ?max_message here, or check the sender's ?framing"))
    }

    /// Gives the message its sender, and the descriptors of the frame that was just taken.
    #[inline]
    fn deliver(&mut self, mut message: Message) -> Event {
        self.taken += 1;
        message.set_source(self.numbering.count());
        let frame_end = self.bytes_read - self.decoder.buffered() as u64;
        let count = self.fds.partition_point(|&(offset, _)| offset <= frame_end);
        if count > 0 {
            message.set_fds(self.fds.drain(..count).map(|(_, fd)| fd).collect());
        }
        Event::Message(message)
    }

    /// Whether a message that was read ahead is lost with this reader.
    fn holds_message(&mut self) -> bool {
        // On a network, the rest of a frame may be on its way from a sender that has closed and
        // believes it sent. So half a frame is a loss, unless a last read shows that it was cut.
        let is_midway = |reader: &Self| reader.decoder.buffered() > 0 && !reader.is_ready();
        if self.half.tcp().is_some() && is_midway(self) {
            let _ = self.fill(Some(Duration::ZERO));
            if is_midway(self) {
                return true;
            }
        }
        while self.decoder.take_abort() {}
        // A last line needs no LF, and so is whole if its sender closes now.
        let may_be_line = !self.has_frames && self.end.is_none() && self.decoder.buffered() > 0;
        may_be_line || !matches!(self.decoder.peek(), Ok(None))
    }
}

impl Reader for StreamReader {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.half.as_fd())
    }

    fn is_connected(&self) -> bool {
        true
    }

    /// Keep-alive probes pause while this side has bytes under way. So on a two-way TCP connection
    /// the receiver must wake to check for a silent machine.
    fn longest_sleep(&self) -> Option<Duration> {
        self.half.tcp().filter(|socket| socket.is_two_way).map(|_| SILENCE_CHECK)
    }

    fn fill(&mut self, timeout: Option<Duration>) -> Result<bool> {
        if let Some(timeout) = timeout.filter(|timeout| !timeout.is_zero()) {
            let timeout = self.longest_sleep().map_or(timeout, |longest| longest.min(timeout));
            poll_one(&self.half, PollFlags::IN, Some(timeout))?;
        }
        let writer_streams = self.taken > 1 && self.decoder.buffered() == 0;
        if timeout.is_none() && writer_streams {
            let_stream_writer_get_ahead();
        }
        self.taken = 0;
        let space = self.decoder.space().map_err(|_| Error::of(ErrorKind::Exhausted))?;
        match self.half.read(space, timeout.is_none()) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Ok(read) if read.len > 0 => self.absorb(read),
            Ok(_) | Err(Errno::CONNRESET) => {
                let end = self.check_clean_end();
                if end.is_ok() {
                    self.decoder.finish();
                }
                self.end = Some(end);
            }
            Err(errno) if means_silence(errno) => self.end = Some(Err(silent_machine())),
            Err(errno) => {
                let cause = format!("the connection broke: {errno}");
                self.end = Some(Err(Error::new(ErrorKind::PeerLost, cause)));
            }
        }
        Ok(true)
    }

    fn is_ready(&self) -> bool {
        self.end.is_some() || self.lost_fds || !matches!(self.decoder.peek(), Ok(None))
    }

    fn next_event(&mut self, slots: &mut Slots) -> Result<Event> {
        if std::mem::take(&mut self.lost_fds) {
            return Err(Error::lost_fds());
        }
        if let Some((tag, buffer, start)) = self.decoder.take_large() {
            return Ok(self.deliver(slots.adopt_from(tag, buffer, start)));
        }
        let message = match (self.decoder.peek(), &self.end) {
            (Ok(Some((tag, bytes))), _) => slots.copy(tag, bytes)?,
            (Ok(None), None) => return Ok(Event::Nothing),
            (Ok(None), Some(Err(error))) => return Ok(Event::Failed(error.clone())),
            (Ok(None), Some(Ok(()))) if self.decoder.buffered() == 0 => return Ok(Event::Closed),
            (Ok(None), Some(Ok(()))) => return Ok(Event::Failed(Error::cut_short())),
            (Err(frame::Error::OutOfMemory), _) => return Err(Error::of(ErrorKind::Exhausted)),
            (Err(frame::Error::TooLarge { announced }), _) => return self.refuse(announced),
        };
        // The frame is taken only now, so that it is still there if the copy found no memory.
        let _ = self.decoder.next_frame();
        Ok(self.deliver(message))
    }

    fn close(&mut self) -> Result<()> {
        let lost_here = self.holds_message();
        let lost_in_kernel = self.half.close_input();
        let is_lost = lost_here || lost_in_kernel;
        let finished = self.half.tcp().map_or(Ok(()), |socket| socket.finish_input(is_lost));
        if is_lost { Err(Error::untaken()) } else { finished }
    }
}
