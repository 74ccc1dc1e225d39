//! The sending end of a byte stream.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use nearwire_wire::frame::{Framing, Header};
use rustix::pipe::PIPE_BUF;

use super::half::StreamHalf;
use crate::address::options::{Options, Wait};
use crate::address::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::kernel::receiver_gone;
use crate::transport::kernel::reserve::Reserve;
use crate::transport::kernel::socket::silence::{means_silence, silent_machine};
use crate::transport::{Batch, Outgoing};
use crate::wait::deadline::Deadline;
use crate::wait::linger::{left_after, linger};
use crate::wait::retry::until_drained;
use crate::wait::write_retry::WriteRetry;

/// Up to this length, joining a frame's parts here is cheaper than a vectored write.
const JOINED: usize = 4 << 10;
/// How much of a batch goes into one write.
const BATCH: usize = 64 << 10;

#[derive(Debug)]
pub struct StreamWriter {
    out: Output,
    framing: Framing,
    /// Whether other senders write to the same pipe, so that each write must be atomic.
    shared: bool,
    /// The frames of a batch, or the rest of one that a timeout cut short.
    pending: Vec<u8>,
    /// How much of `pending` has been written.
    flushed: usize,
}

#[derive(Debug)]
struct Output {
    half: StreamHalf,
    scheme: Scheme,
    wait: Wait,
    /// Set when a write fails inside a frame. A further frame would be read as the rest of that one.
    broken: Option<Error>,
}

impl StreamWriter {
    pub fn new(half: StreamHalf, options: &Options) -> Self {
        Self {
            out: Output { half, scheme: options.scheme, wait: options.wait, broken: None },
            framing: options.framing,
            shared: options.shared,
            pending: Vec::new(),
            flushed: 0,
        }
    }

    fn is_between_frames(&self) -> bool {
        self.pending.is_empty() && self.out.broken.is_none()
    }

    /// Writes the rest of a frame that a timeout cut short.
    fn finish_frame(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        self.out.half.use_reserve(Reserve::Part);
        linger(|deadline| left_after(self.flush(deadline), self.pending.len() - self.flushed))
    }

    /// Call before a write that a FIFO may split, or before an abort that cuts a frame.
    #[inline]
    fn mark_unfinished(&mut self) {
        if let (StreamHalf::Pipe(pipe), false) = (&mut self.out.half, self.shared) {
            pipe.mark_unfinished();
        }
    }

    /// Ends the stream so that the receiver sees a failure. With `others_follow`, another sender's
    /// frames may come right behind this one's.
    fn end_as_failed(&mut self, others_follow: bool) {
        self.out.half.use_reserve(Reserve::All);
        let is_shown = if self.framing != Framing::Frames {
            self.signal_outside()
        } else if !self.is_between_frames() {
            // The cut frame shows it. The flag is for a batch that stopped just between two frames.
            self.out.half.flag_abort();
            true
        } else if others_follow {
            self.write_last(Header::ABORT, true)
        } else {
            // A header without its payload is a cut frame.
            let is_flagged = self.out.half.flag_abort();
            self.write_last(Header::new(1, 0), !is_flagged) || is_flagged
        };
        // A reset loses what has not left yet, which is better than looking complete.
        let awaits_reset = !is_shown && self.out.half.tcp().is_some_and(|socket| !socket.reset());
        self.pending = Vec::new();
        self.out.broken = Some(Error::cut_short());
        // A shutdown would arrive ahead of that reset, and look like a clean end.
        if !awaits_reset {
            let _ = self.out.half.close_output(false);
        }
    }

    /// Shows a failure without adding to the stream, and says whether it could.
    fn signal_outside(&self) -> bool {
        self.out.half.flag_abort()
            || matches!(&self.out.half, StreamHalf::Socket(socket) if socket.send_abort_marker())
    }

    /// Writes a header that no payload will follow, and says whether any of it went.
    fn write_last(&mut self, header: Header, may_wait: bool) -> bool {
        let mut written = 0;
        let mut attempt = |deadline: &mut Deadline| {
            let rest = &mut [IoSlice::new(&header.as_bytes()[written..])];
            left_after(self.out.write(rest, &[], &mut written, deadline), 1)
        };
        let _ = if may_wait { linger(attempt) } else { attempt(&mut Deadline::Now).map(drop) };
        written > 0
    }

    /// One large message must not cost an idle sender its memory for good.
    fn free_large_buffer(&mut self) {
        if self.pending.capacity() > 2 * BATCH {
            self.pending = Vec::new();
        }
    }

    /// The two parts of a message as it goes on the stream.
    fn frame<'a>(&self, header: &'a Header, payload: &'a [u8]) -> [&'a [u8]; 2] {
        match self.framing {
            Framing::Frames => [header.as_bytes(), payload],
            Framing::Lines => [payload, b"\n"],
            _ => [payload, b""],
        }
    }
}

impl Outgoing for StreamWriter {
    fn limit(&self) -> Option<Limit> {
        let framing = self.frame(&Header::new(PIPE_BUF, 0), &[]).concat().len();
        let remedy = "only that much is written in one piece; drop ?shared, or use unix://";
        self.shared.then_some(Limit { bytes: PIPE_BUF - framing, remedy })
    }

    fn validate(&self, payload: &[u8]) -> Result<()> {
        if self.framing == Framing::Lines && (payload.contains(&b'\n') || payload.ends_with(b"\r"))
        {
            let error = Error::new(ErrorKind::InvalidData, "a line cannot hold LF or end in CR");
            return Err(error.remedy("send each line by itself, or drop ?framing=lines"));
        }
        Ok(())
    }

    /// Once any of a frame is written the message counts as queued, and the rest follows later.
    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
        mut deadline: Deadline,
    ) -> Result<()> {
        if self.framing != Framing::Frames {
            self.validate(payload)?;
            if tag != 0 || !fds.is_empty() {
                let error = Error::new(ErrorKind::Unsupported, "tags and descriptors need frames");
                return Err(error.remedy("drop ?framing"));
            }
        }
        self.flush(&mut deadline)?;
        let header = Header::new(payload.len(), tag);
        let parts = self.frame(&header, payload);
        let len = parts[0].len() + parts[1].len();
        if len > PIPE_BUF {
            self.mark_unfinished();
        }
        let mut written = 0;
        let result = if len <= JOINED {
            parts.iter().for_each(|part| self.pending.extend_from_slice(part));
            let joined = &mut [IoSlice::new(&self.pending)];
            let result = self.out.write(joined, fds, &mut written, &mut deadline);
            self.pending.clear();
            result
        } else {
            if !deadline.is_endless() {
                // Get the memory for a rest now. After a partial write, it is too late to fail.
                crate::message::alloc::reserve(&mut self.pending, len)?;
            }
            self.out.write(&mut parts.map(IoSlice::new), fds, &mut written, &mut deadline)
        };
        let timed_out_midway = result.is_err() && written > 0 && self.out.broken.is_none();
        if timed_out_midway {
            self.pending.extend_from_slice(parts[0].get(written..).unwrap_or_default());
            self.pending.extend_from_slice(&parts[1][written.saturating_sub(parts[0].len())..]);
            return Ok(());
        }
        self.free_large_buffer();
        result
    }

    fn send_batch(&mut self, batch: Batch<'_, '_>) -> Result<()> {
        self.mark_unfinished();
        let most = if self.shared { PIPE_BUF } else { BATCH };
        for payload in batch {
            if payload.len() > JOINED {
                self.send(0, payload, &[], Deadline::Never)?;
                continue;
            }
            let header = Header::new(payload.len(), 0);
            let [first, second] = self.frame(&header, payload);
            if self.pending.len() + first.len() + second.len() > most {
                self.flush(&mut Deadline::Never)?;
            }
            self.pending.extend_from_slice(first);
            self.pending.extend_from_slice(second);
        }
        self.flush(&mut Deadline::Never)
    }

    #[inline]
    fn flush(&mut self, deadline: &mut Deadline) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let rest = &mut [IoSlice::new(&self.pending[self.flushed..])];
        let result = self.out.write(rest, &[], &mut self.flushed, deadline);
        if !result.as_ref().is_err_and(Error::is_wait) {
            self.flushed = 0;
            self.pending.clear();
            self.free_large_buffer();
            self.out.broken = result.clone().err();
        }
        result
    }

    fn drain(&mut self, mut deadline: Deadline) -> Result<()> {
        self.flush(&mut deadline)?;
        self.out.broken.clone().map_or(Ok(()), Err)?;
        until_drained(&mut deadline, || self.out.half.is_drained())
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.out.half.as_fd())
    }

    fn abort(&mut self) {
        self.mark_unfinished();
        let _ = self.finish_frame();
        let is_open_to_others =
            matches!(&self.out.half, StreamHalf::Pipe(pipe) if pipe.admits_next_sender());
        self.end_as_failed(self.shared || is_open_to_others);
    }

    fn close(&mut self) -> Result<()> {
        if let Err(error) = self.finish_frame() {
            self.end_as_failed(self.shared);
            return Err(error);
        }
        let closed = self.out.half.close_output(self.is_between_frames());
        self.out.broken.clone().map_or(closed, Err)
    }
}

impl Output {
    /// Writes all of `parts`, and adds to `written` as it goes.
    fn write(
        &mut self,
        mut parts: &mut [IoSlice<'_>],
        mut fds: &[BorrowedFd<'_>],
        written: &mut usize,
        deadline: &mut Deadline,
    ) -> Result<()> {
        if let Some(broken) = &self.broken {
            return Err(broken.clone());
        }
        let mut retry = WriteRetry::new(self.wait, deadline);
        // This drops empty parts, so that an empty message without framing writes nothing.
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let error = match self.half.write(parts, fds, retry.blocks()) {
                Ok(count) => {
                    *written += count;
                    // The descriptors went with the first byte.
                    fds = &[];
                    IoSlice::advance_slices(&mut parts, count);
                    continue;
                }
                Err(errno) if means_silence(errno) => silent_machine(),
                Err(errno) => match receiver_gone::explain(errno, self.scheme) {
                    Some(error) => error,
                    None => match retry.wait(errno, Some(self.half.as_fd())) {
                        Ok(()) => continue,
                        Err(error) => error,
                    },
                },
            };
            if *written > 0 && !error.is_wait() {
                self.broken = Some(error.clone());
            }
            return Err(error);
        }
        Ok(())
    }
}
