//! Decides whether to poll before sleeping.

use std::time::{Duration, Instant};

/// One short wait pays for this many long ones. Requests and their replies make them alternate.
const CREDIT: u8 = 3;
/// A poll that overruns by this much gave its CPU to a program that keeps it.
const CROWDED: Duration = Duration::from_millis(1);
/// How many times that delay to leave polling alone for.
const REST: u32 = 50;

pub struct Spin {
    limit: Duration,
    credit: u8,
    resting_until: Option<Instant>,
}

impl Spin {
    pub fn new(limit: Duration) -> Self {
        Self { limit, credit: 0, resting_until: None }
    }

    pub fn is_off(&self) -> bool {
        self.limit.is_zero()
    }

    /// How long to poll in a wait that begins now.
    pub fn budget(&self, now: Instant) -> Duration {
        let resting = self.resting_until.is_some_and(|until| now < until);
        if self.credit == 0 || resting { Duration::ZERO } else { self.limit }
    }

    /// Takes in a wait that has just ended, and how much of it was polling.
    pub fn learn(&mut self, now: Instant, waited: Duration, polled: Duration) {
        self.credit = if waited <= self.limit { CREDIT } else { self.credit.saturating_sub(1) };
        if polled > self.limit + CROWDED {
            self.resting_until = Some(now + polled.min(20 * CROWDED) * REST);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_polls_while_waits_are_short_and_the_cpu_is_its_own() {
        let (now, micros) = (Instant::now(), Duration::from_micros);
        let mut spin = Spin::new(micros(100));
        let mut after = |waited, polled| {
            spin.learn(now, micros(waited), micros(polled));
            [now, now + micros(1_000_000)].map(|then| !spin.budget(then).is_zero())
        };
        assert_eq!(after(5000, 0), [false; 2]);
        assert_eq!(after(30, 0), [true; 2]);
        assert_eq!([0; 3].map(|_| after(5000, 100)[0]), [true, true, false]);
        after(30, 0);
        after(3000, 3000);
        assert_eq!(after(30, 0), [false, true]);
    }
}
