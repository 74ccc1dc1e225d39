//! While many connections are busy, one wake-up serves several of them.

use std::time::{Duration, Instant};

use nearwire_proactor::Io;

/// Busy connections are counted for this long.
const PERIOD: Duration = Duration::from_millis(10);
/// No request is held back for longer.
const MAX_DELAY: Duration = Duration::from_micros(200);
/// A sleep waits for completions from a quarter of the busy connections. Waiting for all would
/// leave the clients idle meanwhile.
const SHARE: usize = 4;

/// Counts the connections that were busy in each period, and sets the proactor's `gather` by that.
pub struct Batching {
    period: u32,
    since: Instant,
    busy: usize,
}

impl Batching {
    pub fn new() -> Self {
        Self { period: 1, since: Instant::now(), busy: 0 }
    }

    /// Counts a connection, unless it was counted in this period. It keeps `seen` for that.
    pub fn note(&mut self, seen: &mut u32) {
        if *seen != self.period {
            *seen = self.period;
            self.busy += 1;
        }
    }

    /// Takes a closed connection out of the count.
    pub fn forget(&mut self, seen: u32) {
        if seen == self.period {
            self.busy = self.busy.saturating_sub(1);
        }
    }

    pub fn tune(&mut self, io: &Io, now: Instant) {
        if now.saturating_duration_since(self.since) >= PERIOD {
            io.handle().gather(self.busy / SHARE, MAX_DELAY);
            *self = Self { period: self.period.wrapping_add(1), since: now, busy: 0 };
        }
    }
}
