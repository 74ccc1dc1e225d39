//! How a sender learns that its receiver has died or closed.
//!
//! A receiver that closes sets a mark in the region, which every send reads. One that dies leaves
//! only a hang-up on the socket, or a readable pidfd. A sender sees those whenever it sleeps. One
//! that never has to wait would go on filling a dead receiver's ring, so it also polls once in each
//! timer tick, which costs far less than a system call for each message.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nearwire_sys::clock::Tick;
use rustix::event::PollFlags;

use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::RECEIVER;
use crate::transport::shm::connection::link::Link;

/// A sender's link, and what is known of the receiver at its other end.
#[derive(Debug)]
pub struct ReceiverWatch {
    pub link: Link,
    /// When the receiver was last known to be there. `STALE` makes the next send check first.
    pub checked: Tick,
    /// The error that ended the connection. Every later call gives it again.
    failure: Option<Error>,
    /// Whether `failure` was found between the program's calls, so that no call has returned it.
    pub is_failure_unreported: bool,
}

impl ReceiverWatch {
    pub fn new(link: Link) -> Self {
        Self { link, checked: Tick::STALE, failure: None, is_failure_unreported: false }
    }

    /// Whether the receiver was there during this tick, and has not closed since.
    #[inline(always)]
    pub fn is_checked(&self) -> bool {
        self.link.region.load(RECEIVER.closed, Relaxed) == 0 && self.checked == Tick::now()
    }

    /// Asks the kernel whether the receiver has gone, for [`fail_if_gone`](Self::fail_if_gone).
    pub fn poll(&mut self) -> Result<()> {
        self.sleep(Some(Duration::ZERO))
    }

    /// Like [`poll`](Self::poll), but waits up to `timeout` for a wake-up or the receiver's end.
    pub fn sleep(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.link.control.sleep(PollFlags::empty(), timeout).map_err(|error| self.fail(error))
    }

    /// Fails if the receiver has closed, or the last poll found it gone. `has_untaken` says whether
    /// it left messages in the ring.
    pub fn fail_if_gone(&mut self, has_untaken: impl FnOnce() -> Result<bool>) -> Result<()> {
        if let Some(failure) = &self.failure {
            self.is_failure_unreported = false;
            return Err(failure.clone());
        }
        let (kind, went) = match self.link.has_closed(RECEIVER) {
            Ok(true) => (ErrorKind::Closed, "closed"),
            Ok(false) if self.link.control.is_gone => (ErrorKind::PeerLost, "died"),
            Ok(false) => return Ok(()),
            Err(error) => return Err(self.fail(error)),
        };
        let receiver = self.link.control.peer.describe("receiver");
        let has_untaken = has_untaken().map_err(|error| self.fail(error))?;
        let loss = if has_untaken { " before it took every message" } else { "" };
        Err(self.fail(Error::new(kind, format!("{receiver} {went}{loss}"))))
    }

    /// Makes an error final and hangs up, unless trying again could help.
    #[cold]
    pub fn fail(&mut self, error: Error) -> Error {
        if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::Full | ErrorKind::TimedOut) {
            return error;
        }
        self.link.control.hang_up();
        self.checked = Tick::STALE;
        self.failure.get_or_insert(error).clone()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether some call has given the program the error that ended the connection.
    pub fn has_reported_failure(&self) -> bool {
        self.has_failed() && !self.is_failure_unreported
    }
}
