//! The sending end of a byte stream.

use std::io::IoSlice;
use std::time::Duration;

use nearwire_wire::frame::Header;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::Shutdown;

use super::conduit::Conduit;
use crate::deadline::{Backoff, Deadline};
use crate::options::Options;
use crate::sys::poller::poll_one;
use crate::{Error, ErrorKind, Result, Wait};

/// Up to this length, joining header and payload here is cheaper than a vectored write.
const JOINED: usize = 4 << 10;
/// How long dropping a writer may take to finish a frame. A cut frame tells the reader so.
const LINGER: Duration = Duration::from_secs(5);

const RECHECK: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct Writer {
    out: Output,
    /// The rest of a frame that a timeout cut short, from `flushed` on.
    pending: Vec<u8>,
    flushed: usize,
}

#[derive(Debug)]
struct Output {
    conduit: Conduit,
    spins: bool,
    /// Set when the receiver went with messages unread.
    lost: Option<Error>,
}

impl Writer {
    pub fn new(conduit: Conduit, options: &Options) -> Self {
        let out = Output { conduit, spins: options.wait == Wait::Spin, lost: None };
        Self { out, pending: Vec::new(), flushed: 0 }
    }

    /// Once any of a frame is written the message counts as queued, and the rest follows later.
    pub fn send(&mut self, tag: u8, payload: &[u8], mut deadline: Deadline) -> Result<()> {
        self.flush(&mut deadline)?;
        let header = Header::new(payload.len(), tag);
        let header = header.as_bytes();
        if payload.len() <= JOINED {
            self.pending.extend_from_slice(header);
            self.pending.extend_from_slice(payload);
            let flushed = self.flush(&mut deadline);
            if flushed.is_err() && self.flushed == 0 {
                self.pending.clear();
            }
            return flushed.or_else(|error| self.if_cut_short(self.flushed, error));
        }
        if !matches!(deadline, Deadline::Never) {
            // After a partial write it would be too late to refuse the message.
            self.pending = crate::message::reserve(header.len() + payload.len())?;
        }
        let mut written = 0;
        let result = self.out.write(
            &mut [IoSlice::new(header), IoSlice::new(payload)],
            &mut written,
            &mut deadline,
        );
        result.or_else(|error| {
            self.if_cut_short(written, error)?;
            self.pending.extend_from_slice(header.get(written..).unwrap_or_default());
            self.pending.extend_from_slice(&payload[written.saturating_sub(header.len())..]);
            Ok(())
        })
    }

    fn if_cut_short(&self, written: usize, error: Error) -> Result<()> {
        let waiting = matches!(error.kind(), ErrorKind::Full | ErrorKind::TimedOut);
        if written > 0 && !waiting {
            // Another frame after this part of one would be read as its rest.
            self.out.conduit.shut(Shutdown::Write);
        }
        if written > 0 && waiting { Ok(()) } else { Err(error) }
    }

    #[inline]
    pub fn flush(&mut self, deadline: &mut Deadline) -> Result<()> {
        if !self.pending.is_empty() {
            let rest = &mut [IoSlice::new(&self.pending[self.flushed..])];
            self.out.write(rest, &mut self.flushed, deadline)?;
            self.flushed = 0;
            self.pending.clear();
            self.pending.shrink_to(2 * JOINED);
        }
        Ok(())
    }

    /// Waits until the receiving process has read every byte. The kernel gives no notice of that.
    pub fn drain(&mut self, mut deadline: Deadline) -> Result<()> {
        self.flush(&mut deadline)?;
        let (mut backoff, mut pause) = (Backoff::new(), Duration::ZERO);
        loop {
            if let Some(lost) = &self.out.lost {
                return Err(lost.clone());
            }
            match self.out.conduit.is_drained(pause) {
                Ok(true) => return Ok(()),
                Ok(false) => {
                    pause = backoff.next(&mut deadline).ok_or(Error::of(ErrorKind::TimedOut))?
                }
                Err(error) => self.out.lost = Some(error),
            }
        }
    }

    pub fn close(&mut self) {
        let _ = self.flush(&mut Deadline::In(LINGER));
        self.out.conduit.shut(Shutdown::Write);
    }
}

impl Output {
    /// Writes all of `parts`, and adds to `written` as it goes.
    fn write(
        &mut self,
        mut parts: &mut [IoSlice<'_>],
        written: &mut usize,
        deadline: &mut Deadline,
    ) -> Result<()> {
        let block = matches!(deadline, Deadline::Never) && !self.spins;
        while !parts.is_empty() {
            match self.conduit.write(parts, block) {
                Ok(count) => {
                    *written += count;
                    IoSlice::advance_slices(&mut parts, count);
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) if deadline.passed() => return Err(deadline.no_room()),
                Err(Errno::AGAIN) if self.spins => std::thread::yield_now(),
                Err(Errno::AGAIN) => {
                    // A peer that only stops reading raises no event.
                    poll_one(&self.conduit, PollFlags::OUT, Some(deadline.within(RECHECK)))?;
                }
                Err(errno @ (Errno::PIPE | Errno::CONNRESET)) => {
                    let error = Error::new(ErrorKind::Closed, "the receiver has closed or died");
                    if errno == Errno::CONNRESET || *written > 0 {
                        self.lost = Some(error.clone());
                    }
                    return Err(error);
                }
                Err(errno) => return Err(Error::os("write", errno)),
            }
        }
        Ok(())
    }
}
