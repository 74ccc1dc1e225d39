//! The sending end of a byte stream.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use nearwire_wire::frame::{Framing, Header};
use rustix::io::Errno;
use rustix::pipe::PIPE_BUF;

use super::StreamHalf;
use crate::address::options::{Options, Wait};
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::kernel::room::Room;
use crate::transport::kernel::socket::{means_silence, silent_machine};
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
pub struct Writer {
    out: Output,
    framing: Framing,
    /// Whether other senders write to the same pipe, so that each write must be atomic.
    shared: bool,
    /// From `flushed` on: frames being joined, or the rest of one that a timeout cut short.
    pending: Vec<u8>,
    flushed: usize,
}

#[derive(Debug)]
struct Output {
    half: StreamHalf,
    wait: Wait,
    /// Set when the stream cannot go on.
    broken: Option<Error>,
}

impl Writer {
    pub fn new(half: StreamHalf, options: &Options) -> Self {
        let out = Output { half, wait: options.wait, broken: None };
        Self {
            out,
            framing: options.framing,
            shared: options.shared,
            pending: Vec::new(),
            flushed: 0,
        }
    }

    pub fn half(&self) -> &StreamHalf {
        &self.out.half
    }

    /// Whether the stream stands between two frames.
    pub fn is_whole(&self) -> bool {
        self.pending.is_empty() && self.out.broken.is_none()
    }

    /// Writes the rest of a frame that a timeout cut short.
    fn finish_frame(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        self.out.half.widen(Room::ForTail);
        linger(|deadline| left_after(self.flush(deadline), self.pending.len() - self.flushed))
    }

    /// Aborts. With `others_follow`, another sender's frames may come right behind this one's.
    pub fn abort_before(&mut self, others_follow: bool) {
        let _ = self.finish_frame();
        self.leave_cut(others_follow);
    }

    fn leave_cut(&mut self, others_follow: bool) {
        self.out.half.widen(Room::ForSign);
        let is_told = if self.framing != Framing::Frames {
            self.signal_outside()
        } else if !self.is_whole() {
            // The stream stands inside a frame, unless a batch was stopped just between two.
            self.out.half.flag_abort();
            true
        } else if others_follow {
            self.write_last(Header::ABORT, true)
        } else {
            let is_flagged = self.out.half.flag_abort();
            self.write_last(Header::new(1, 0), !is_flagged) || is_flagged
        };
        if let (false, Some(socket)) = (is_told, self.out.half.tcp()) {
            // This loses what has not left yet, which is better than looking complete.
            socket.reset();
        }
        (self.pending, self.out.broken) = (Vec::new(), Some(Error::cut_short()));
        let _ = self.out.half.close_output();
    }

    /// Shows a failure without adding to the stream, and says whether it could.
    fn signal_outside(&self) -> bool {
        self.out.half.flag_abort()
            || matches!(&self.out.half, StreamHalf::Socket(socket) if socket.send_abort_sign())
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

    fn frame<'a>(&self, header: &'a Header, payload: &'a [u8]) -> [&'a [u8]; 2] {
        match self.framing {
            Framing::Frames => [header.as_bytes(), payload],
            Framing::Lines => [payload, b"\n"],
            _ => [payload, b""],
        }
    }
}

impl Outgoing for Writer {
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
        let (len, mut written) = (parts[0].len() + parts[1].len(), 0);
        let result = if len <= JOINED {
            parts.iter().for_each(|part| self.pending.extend_from_slice(part));
            let result = self.out.write(
                &mut [IoSlice::new(&self.pending)],
                fds,
                &mut written,
                &mut deadline,
            );
            self.pending.clear();
            result
        } else {
            if !deadline.is_endless() {
                // After a partial write it would be too late to refuse the message.
                crate::message::alloc::reserve(&mut self.pending, len)?;
            }
            self.out.write(&mut parts.map(IoSlice::new), fds, &mut written, &mut deadline)
        };
        if result.is_err() && written > 0 && self.out.broken.is_none() {
            self.pending.extend_from_slice(parts[0].get(written..).unwrap_or_default());
            self.pending.extend_from_slice(&parts[1][written.saturating_sub(parts[0].len())..]);
            return Ok(());
        }
        self.free_large_buffer();
        result
    }

    fn send_batch(&mut self, batch: Batch<'_, '_>) -> Result<()> {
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
        if !self.pending.is_empty() {
            let rest = &mut [IoSlice::new(&self.pending[self.flushed..])];
            let result = self.out.write(rest, &[], &mut self.flushed, deadline);
            if result.as_ref().is_err_and(Error::is_wait) {
                return result;
            }
            self.flushed = 0;
            self.pending.clear();
            self.free_large_buffer();
            self.out.broken = result.clone().err();
            return result;
        }
        Ok(())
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
        self.abort_before(self.shared);
    }

    fn close(&mut self) -> Result<()> {
        if let Err(error) = self.finish_frame() {
            self.leave_cut(self.shared);
            return Err(error);
        }
        let closed = self.out.half.close_output();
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
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            let error = match self.half.write(parts, fds, retry.blocks()) {
                Ok(count) => {
                    (*written, fds) = (*written + count, &[]);
                    IoSlice::advance_slices(&mut parts, count);
                    continue;
                }
                Err(Errno::PIPE | Errno::CONNRESET) => Error::receiver_gone(),
                Err(errno) if means_silence(errno) => silent_machine(),
                Err(errno) => match retry.wait(errno, Some(self.half.as_fd())) {
                    Ok(()) => continue,
                    Err(error) => error,
                },
            };
            // Another frame after a part of this one would be read as its rest.
            if *written > 0 && !error.is_wait() {
                self.broken = Some(error.clone());
            }
            return Err(error);
        }
        Ok(())
    }
}
