//! When an event loop must stop [spinning](crate::spin), because another program wants its CPU.
//!
//! A spinning server yields between polls, since its peer may be waiting for the same CPU. If the
//! CPU goes to a program that keeps it instead, every peer waits for that program's time slice. A
//! thread that sleeps would have been woken at once.

use std::time::{Duration, Instant};

/// Spinning stays off for this many times as long as a yield took, so such yields cost 2% at most.
const FACTOR: u32 = 50;
/// A longer delay counts as this, so that spinning is off for a second at most.
const MAX_DELAY: Duration = Duration::from_millis(20);

/// Turns spinning off for a while after a yield that took too long.
#[derive(Clone, Copy, Debug)]
pub struct Contention {
    threshold: Duration,
    until: Option<Instant>,
}

impl Contention {
    /// A delay of `threshold` or more shows that another program has kept the CPU.
    pub fn new(threshold: Duration) -> Self {
        Self { threshold, until: None }
    }

    /// Whether a wait that begins `now` may spin.
    #[inline]
    pub fn allows_spin(&self, now: Instant) -> bool {
        self.until.is_none_or(|until| now >= until)
    }

    /// Records that a yield, or a spin that yields, began at `start` and took `delay`.
    #[inline]
    pub fn record(&mut self, start: Instant, delay: Duration) {
        if delay >= self.threshold {
            self.until = Some(start + delay + FACTOR * delay.min(MAX_DELAY));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_yield_turns_spinning_off_for_a_limited_time() {
        let (now, millis) = (Instant::now(), Duration::from_millis);
        let mut contention = Contention::new(millis(2));
        let mut allowed_after = |delay, later: [u64; 2]| {
            contention.record(now, millis(delay));
            later.map(|later| contention.allows_spin(now + millis(delay + later)))
        };
        assert_eq!(allowed_after(1, [0, 1]), [true, true]);
        assert_eq!(allowed_after(3, [149, 150]), [false, true]);
        assert_eq!(allowed_after(5000, [999, 1000]), [false, true]);
    }
}
