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

use super::{Socket, silent_machine};
use crate::address::scheme::Scheme;
use crate::error::{Error, Result};
use crate::wait::linger::linger;
use crate::wait::poller::poll_one;
use crate::wait::retry::retry;

/// How many reads throw input away between two looks at the output.
const DISCARDS: usize = 64;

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

    /// Makes the peer of a TCP socket find a reset. Bytes that have not left yet are discarded.
    pub fn reset_on_close(&self) {
        let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
    }

    /// Resets a TCP connection now, in both directions.
    pub fn reset(&self) {
        let _ = rustix::net::connect_unspec(self);
    }

    /// Ends the output, and fails if some of it is known to be lost.
    pub fn close_output(&self) -> Result<()> {
        match self.scheme() {
            Scheme::Dgram | Scheme::Udp => return Ok(()),
            // Unlike the end of the output, this still shows after the receiver has stopped reading.
            Scheme::Unix | Scheme::Seqpacket if !self.is_two_way() => self.shut(Shutdown::Read),
            _ => {}
        }
        let known = self.is_drained().map(drop);
        self.shut(Shutdown::Write);
        if self.scheme() != Scheme::Tcp || !self.is_last_half() {
            return known;
        }
        known.and_then(|()| self.await_acknowledgement())
    }

    /// Ends the input. True if the senders cannot learn that what is unread is lost.
    pub fn close_input(&self) -> bool {
        match self.scheme() {
            // The other direction goes on, and a reset would discard what it still has to send.
            Scheme::Tcp if self.is_two_way() => self.0.left_input.store(self.has_input(), Relaxed),
            // From here on, more bytes are answered with a reset and not acknowledged.
            Scheme::Tcp => self.shut(Shutdown::Both),
            Scheme::Udp => {}
            Scheme::Dgram => self.shut(Shutdown::Read),
            _ => {
                let had_left = self.shows(PollFlags::RDHUP);
                self.shut(Shutdown::Read);
                // A two-way socket cannot show whether the peer is closing at this very moment.
                let may_have_left = had_left || self.is_two_way() || self.shows(PollFlags::HUP);
                return may_have_left && !self.peer_aborted();
            }
        }
        true
    }

    /// Call after [`close_input`](Self::close_input). If that was the last half of a two-way TCP
    /// connection, it waits for the other half's bytes to arrive.
    pub fn finish_input(&self) -> Result<()> {
        let is_reported = self.0.lost_output.load(Relaxed) || self.0.silent.load(Relaxed);
        let lingers = self.scheme() == Scheme::Tcp && self.is_two_way() && self.is_last_half();
        if lingers && !is_reported { self.await_acknowledgement() } else { Ok(()) }
    }

    /// Call once for each half that closes.
    fn is_last_half(&self) -> bool {
        !self.is_two_way() || self.0.half_closed.swap(true, Relaxed)
    }

    /// TCP goes on taking bytes for a receiver that has closed, and their sender cannot know. So this
    /// also fails if any come, unless the receiver's own close has failed already.
    fn await_acknowledgement(&self) -> Result<()> {
        let mut has_discarded = false;
        linger(|deadline| {
            let mut left = 0;
            retry(deadline, || {
                has_discarded |= self.discard_input();
                left = self.bytes_at_risk()?;
                Ok((left == 0).then_some(()))
            })?;
            Ok(left)
        })?;
        let is_untold = self.is_two_way() && !self.0.left_input.load(Relaxed);
        if has_discarded && is_untold { Err(Error::untaken()) } else { Ok(()) }
    }

    /// Closing with bytes unread is a reset, which discards what is still to be sent. True if
    /// there were any.
    fn discard_input(&self) -> bool {
        let mut unread = [0; 1 << 14];
        let reads = (0..DISCARDS)
            .take_while(|_| self.read(&mut unread, false).is_ok_and(|read| read.len > 0));
        reads.count() > 0
    }

    /// The bytes that closing the socket now might lose.
    fn bytes_at_risk(&self) -> Result<usize> {
        // The FIN counts as a byte too.
        let left = socket::queued(self).unwrap_or(0).saturating_sub(1);
        if left == 0 {
            return Ok(0);
        }
        if self.check_silence().is_err() {
            return Err(silent_machine());
        }
        if rustix::net::getpeername(self).is_err() {
            return Err(Error::left_unread());
        }
        // The kernel goes on serving a slow receiver after the close, unless that one writes back.
        let is_slow = |info: tcp::Info| info.peer_is_full != Some(false) && info.probes < 2;
        Ok(if !self.is_two_way() && tcp::info(self).is_ok_and(is_slow) { 0 } else { left })
    }
}
