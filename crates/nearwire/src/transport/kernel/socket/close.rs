//! Closing each direction of a socket, and finding out what that loses.
//!
//! Each side first shows that it is leaving, and then looks at the other. So when both leave at
//! once with messages unread, at least one of them notices.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nearwire_sys::{socket, tcp};
use rustix::event::PollFlags;
use rustix::io::ioctl_fionread;
use rustix::net::{Shutdown, sockopt};

use super::io::Socket;
use super::kind::Protocol;
use super::silence::silent_machine;
use crate::error::{Error, ErrorKind, Result};
use crate::wait::linger::linger;
use crate::wait::poller::poll_one;
use crate::wait::retry::retry;

/// How many reads may throw input away between two looks at the output.
const MOST_DISCARDS: usize = 64;

impl Socket {
    fn shut(&self, direction: Shutdown) {
        let _ = rustix::net::shutdown(self, direction);
    }

    fn shows(&self, event: PollFlags) -> bool {
        poll_one(self, event, Some(Duration::ZERO)).is_ok_and(|found| found.contains(event))
    }

    pub fn has_input(&self) -> bool {
        ioctl_fionread(self).is_ok_and(|bytes| bytes > 0)
    }

    /// Ends the output, and fails if some of it is known to be lost.
    pub fn close_output(&self) -> Result<()> {
        if !self.kind.has_connections {
            return Ok(());
        }
        if self.kind.is_unix_connection() && !self.is_two_way {
            // Show the close by shutting the unused direction. The receiver could not tell a
            // shutdown of the other one from its own, once it has stopped reading.
            self.shut(Shutdown::Read);
        }
        let drained = self.check_output();
        self.shut(Shutdown::Write);
        let lingers = self.is_tcp() && self.close_half();
        drained.and_then(|_| if lingers { self.await_acknowledgement() } else { Ok(()) })
    }

    /// Ends the input. True if the senders cannot learn that what is unread is lost.
    pub fn close_input(&self) -> bool {
        match (self.kind.protocol, self.kind.has_connections) {
            // A shutdown could cause a reset, which would discard what this side has yet to send.
            (Protocol::Tcp, _) if self.is_two_way => {
                self.state.left_input.store(self.has_input(), Relaxed);
            }
            // From here on, more bytes are answered with a reset and not acknowledged.
            (Protocol::Tcp, _) => self.shut(Shutdown::Both),
            (Protocol::Unix, true) => {
                let had_left = self.shows(PollFlags::RDHUP);
                self.shut(Shutdown::Read);
                // A two-way socket cannot show whether the peer is closing at this very moment.
                let may_have_left = had_left || self.is_two_way || self.shows(PollFlags::HUP);
                // A sender in the same sandbox may be unable to see what is left unread.
                return (may_have_left || !self.counts_output()) && !self.peer_aborted();
            }
            // A shutdown would not stop datagrams from a network.
            (Protocol::Basic, false) => {}
            _ => self.shut(Shutdown::Read),
        }
        true
    }

    /// Call on TCP after [`close_input`](Self::close_input). If this side's sender closed first, it
    /// left the wait for its bytes to the receiver, which does that here.
    pub fn finish_input(&self, lost_input: bool) -> Result<()> {
        if !self.is_two_way {
            if lost_input {
                // Make the close a reset, from which a sender that is still there learns of it too.
                let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
            }
            return Ok(());
        }
        let is_reported = self.state.lost_output.load(Relaxed) || self.state.silence.is_known();
        if self.close_half() && !is_reported { self.await_acknowledgement() } else { Ok(()) }
    }

    /// Notes that an end on this side has closed, and says whether it was the last.
    fn close_half(&self) -> bool {
        !self.is_two_way || self.state.is_half_closed.swap(true, Relaxed)
    }

    /// Waits until the peer's machine has all of the output.
    ///
    /// TCP goes on taking bytes for a receiver that has closed, and their sender cannot know. So this
    /// also fails if any come, unless the receiver's own close has failed already.
    fn await_acknowledgement(&self) -> Result<()> {
        let mut has_discarded = false;
        let lingered = linger(|deadline| {
            let mut left = 0;
            retry(deadline, || {
                has_discarded |= self.discard_input();
                left = self.bytes_at_risk()?;
                Ok((left == 0).then_some(()))
            })?;
            Ok(left)
        });
        lingered.map_err(|error| match error.is_wait() && !self.counts_output() {
            true => unacknowledged(),
            false => error,
        })?;
        let is_unreported = self.is_two_way && !self.state.left_input.load(Relaxed);
        if has_discarded && is_unreported { Err(Error::untaken()) } else { Ok(()) }
    }

    /// Throws input away, and says whether there was any. To close with bytes unread would be a
    /// reset, which discards what is still to be sent.
    fn discard_input(&self) -> bool {
        let mut unread = [0; 1 << 14];
        let reads = (0..MOST_DISCARDS)
            .take_while(|_| self.read(&mut unread, false).is_ok_and(|read| read.len > 0));
        reads.count() > 0
    }

    /// The bytes that closing the socket now might lose.
    fn bytes_at_risk(&self) -> Result<usize> {
        let Ok(queued) = socket::queued(self) else { return self.uncounted_bytes_at_risk() };
        // The FIN counts as a byte too.
        let left = queued.saturating_sub(1);
        if left == 0 {
            return Ok(0);
        }
        self.state.silence.check(self).map_err(|_| silent_machine())?;
        let was_reset = rustix::net::getpeername(self).is_err();
        if was_reset {
            return Err(Error::left_unread());
        }
        // The kernel goes on serving a slow receiver after the close. That is safe on a one-way
        // connection; on a two-way one, any byte that came back would cause a reset.
        let is_slow = |info: tcp::Info| info.peer_is_full == Some(true) && info.probes < 2;
        Ok(if !self.is_two_way && tcp::info(self).is_ok_and(is_slow) { 0 } else { left })
    }

    /// Where a sandbox gives no count: 1 until the FIN, which follows the last byte, is acknowledged.
    /// This waits for a slow receiver too, since a sandbox's TCP may end with its last process.
    fn uncounted_bytes_at_risk(&self) -> Result<usize> {
        let is_waiting = tcp::info(self).is_ok_and(|info| !info.is_output_over);
        // A reset ends that wait too.
        if self.take_error() || self.state.lost_output.load(Relaxed) {
            return Err(Error::left_unread());
        }
        Ok(is_waiting.into())
    }
}

fn unacknowledged() -> Error {
    let cause = "the other machine has not acknowledged the last bytes, which may be lost";
    Error::new(ErrorKind::TimedOut, cause).remedy(
        "this sandbox does not show a slow receiver's progress; have it answer before you close",
    )
}
