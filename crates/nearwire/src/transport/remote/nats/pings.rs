//! What pings prove, and when a silent server counts as lost.
//!
//! A server answers in order, so a pong confirms all that was sent before its ping. TCP shows progress
//! only as far as the next proxy or tunnel, which can hold megabytes. So a long stream has pings all
//! along it, whose pongs show that a slow link still moves.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::protocol::{PING, PONG};
use crate::error::{Error, ErrorKind, Result};

/// A ping follows the message that brings the bytes since the last one to this many.
const SPACING: usize = 64 << 10;
/// A server that has been silent for this long is pinged, and is given as long again to answer.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
/// No ping fits inside a message. So a server has a second more to answer for each this many bytes
/// between two pings, up to [`LONGEST_ALLOWANCE`] seconds.
const BYTES_A_SECOND: usize = 32 << 10;
const LONGEST_ALLOWANCE: usize = 32;

/// The pings of one connection, numbered from 1.
#[derive(Default)]
pub struct Pings {
    answered: u64,
    /// For each unanswered ping, how many bytes were sent since the one before it.
    stretches: VecDeque<usize>,
    since_last: usize,
}

impl Pings {
    pub fn answered(&self) -> u64 {
        self.answered
    }

    pub fn sent(&self) -> u64 {
        self.answered + self.stretches.len() as u64
    }

    pub fn is_due_after(&self, len: usize) -> bool {
        self.since_last + len >= SPACING
    }

    pub fn count_bytes(&mut self, len: usize) {
        self.since_last += len;
    }

    /// Gives the ping's number.
    pub fn count_ping(&mut self) -> u64 {
        self.stretches.push_back(std::mem::take(&mut self.since_last));
        self.sent()
    }

    /// A pong that answers no ping confirms nothing.
    pub fn count_pong(&mut self) {
        self.answered += u64::from(self.stretches.pop_front().is_some());
    }

    /// How many bytes before the ping with this number are not confirmed.
    pub fn unconfirmed_before(&self, number: u64) -> usize {
        self.stretches.iter().take(number.saturating_sub(self.answered) as usize).sum()
    }

    /// How much longer than usual the server may take over an answer.
    pub fn allowance(&self) -> Duration {
        let longest = self.stretches.iter().copied().fold(self.since_last, usize::max);
        Duration::from_secs((longest / BYTES_A_SECOND).min(LONGEST_ALLOWANCE) as u64)
    }
}

/// Notices a server that has stopped answering. A new one replaces it whenever anything is read.
pub struct KeepAlive {
    /// When to call [`expire`](Self::expire).
    pub due: Instant,
    /// While an answer is awaited, the bytes before it that had not been delivered at the last check.
    before_ping: Option<Range<u64>>,
}

impl KeepAlive {
    pub fn new(now: Instant) -> Self {
        Self { due: now + LONGEST_SILENCE, before_ping: None }
    }

    /// Gives the line to send, which may be empty, or fails if the server is lost. `undelivered` is
    /// the part of the outgoing stream that TCP has not delivered.
    pub fn expire(
        &mut self,
        now: Instant,
        is_reading: bool,
        undelivered: Range<u64>,
        pings: &mut Pings,
    ) -> Result<&'static [u8]> {
        // An end that reads nothing would see neither a pong nor the server's own pings. So it
        // answers those unseen, to keep the server from dropping it.
        if !is_reading {
            *self = Self::new(now);
            return Ok(PONG);
        }
        self.due = now + LONGEST_SILENCE + pings.allowance();
        match &mut self.before_ping {
            None => self.before_ping = Some(undelivered),
            // A server that is still taking what was sent before the ping cannot have answered.
            Some(before) if before.start < before.end && undelivered.start > before.start => {
                before.start = undelivered.start;
            }
            Some(_) => return Err(Error::new(ErrorKind::PeerLost, "the server stopped answering")),
        }
        if pings.sent() > pings.answered() {
            return Ok(&[]);
        }
        pings.count_ping();
        Ok(PING)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_server_is_lost_once_it_has_the_ping_or_takes_no_more() {
        let now = Instant::now();
        for last_delivered in [40, 100] {
            let (mut keep_alive, mut pings) = (KeepAlive::new(now), Pings::default());
            let mut expire =
                |is_reading, left| keep_alive.expire(now, is_reading, left, &mut pings);
            assert_eq!(expire(false, 0..0).unwrap(), PONG);
            assert_eq!(expire(true, 10..100).unwrap(), PING);
            assert_eq!(expire(true, last_delivered..106).unwrap(), b"");
            let delivered = if last_delivered == 100 { 106 } else { last_delivered };
            assert!(expire(true, delivered..106).is_err());
        }
    }

    #[test]
    fn a_long_message_gives_the_server_longer_until_it_is_confirmed() {
        let mut pings = Pings::default();
        pings.count_pong();
        for len in [100, 96 << 10, 8 << 20] {
            pings.count_bytes(len);
            pings.count_ping();
        }
        assert_eq!((pings.answered(), pings.unconfirmed_before(2)), (0, 100 + (96 << 10)));
        assert_eq!(pings.allowance(), Duration::from_secs(32));
        (0..3).for_each(|_| pings.count_pong());
        assert_eq!((pings.unconfirmed_before(2), pings.allowance()), (0, Duration::ZERO));
    }
}
