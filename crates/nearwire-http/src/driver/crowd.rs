//! While many connections are busy, one wake-up serves several of them.

use std::time::{Duration, Instant};

use nearwire_proactor::Io;

/// Busy connections are counted for this long.
const PERIOD: Duration = Duration::from_millis(10);
/// No request is held back for longer.
const LONGEST_DELAY: Duration = Duration::from_micros(200);
/// A sleep waits for one in this many of them, so that clients always have others to work on.
const SHARE: usize = 4;

pub struct Crowd {
    period: u32,
    since: Instant,
    busy: usize,
}

impl Crowd {
    pub fn new() -> Self {
        Self { period: 1, since: Instant::now(), busy: 0 }
    }

    /// `seen` is the last period in which this connection was counted.
    pub fn note(&mut self, seen: &mut u32) {
        self.busy += usize::from(std::mem::replace(seen, self.period) != self.period);
    }

    pub fn forget(&mut self, seen: u32) {
        self.busy = self.busy.saturating_sub((seen == self.period).into());
    }

    pub fn tune(&mut self, io: &Io, now: Instant) {
        if now.saturating_duration_since(self.since) >= PERIOD {
            io.handle().gather(self.busy / SHARE, LONGEST_DELAY);
            *self = Self { period: self.period.wrapping_add(1), since: now, busy: 0 };
        }
    }
}
