//! How long to spin before sleeping.

use std::time::{Duration, Instant};

use super::deadline::Deadline;
use crate::address::options::Wait;

/// It must outlast the peer's wake-up, which takes up to 35 µs on virtual machines. Otherwise two
/// sides that once fall asleep go on sleeping for every message.
const BUDGET: Duration = Duration::from_micros(80);
/// A peer that copies large messages needs time in proportion, so the budget grows by a
/// nanosecond for each two bytes of the last message, up to this.
const LONGEST_BUDGET: Duration = Duration::from_millis(2);
/// Spins that may fail in a row before waits start going straight to sleep.
const FREE_MISSES: u32 = 2;
/// When spinning keeps failing, one wait in 2 to this power still tries it.
const RAREST_PROBE: u32 = 7;
/// Pauses between looks at the clock.
const BURST: u32 = 64;
/// After this many messages in a row without a wait, the writer is taken to be streaming.
const STREAMING: u32 = 3;
/// A writer that finds its ring full first waits this long for a quarter of it to clear, so that a
/// slow reader does not have to wake it for every message.
pub const BATCH_WAIT: Duration = Duration::from_millis(2);
/// Spins between a writer's looks at the reader's position. Each takes a cache line from it.
pub const LOOK_EVERY: u32 = 16;

/// What one end has learned about whether spinning pays.
#[derive(Debug)]
pub struct WaitPolicy {
    wait: Wait,
    misses: u32,
    skips: u32,
}

impl WaitPolicy {
    pub fn new(wait: Wait) -> Self {
        Self { wait, misses: 0, skips: 0 }
    }

    pub fn sleeps(&self) -> bool {
        self.wait != Wait::Spin
    }

    /// Whether the next wait would begin by spinning.
    #[inline(always)]
    pub fn would_spin(&self) -> bool {
        self.wait == Wait::Spin || (self.wait == Wait::Auto && self.skips == 0)
    }

    /// Spins for a few microseconds at most, with no look at the clock.
    #[inline(always)]
    pub fn spin_briefly<T>(&mut self, look: impl Fn() -> Option<T>) -> Option<T> {
        // Hiding the count keeps the loop rolled up, with one exit for the processor to predict.
        for _ in 0..std::hint::black_box(BURST) {
            if let Some(found) = look() {
                self.misses = 0;
                return Some(found);
            }
            std::hint::spin_loop();
        }
        None
    }

    /// Starts a spin, unless this wait should go straight to sleep.
    #[inline]
    pub fn begin(&mut self, last_len: usize, deadline: &Deadline) -> Option<Spin> {
        match (self.wait, deadline) {
            (Wait::Sleep, _) | (_, Deadline::Now) => return None,
            (Wait::Auto, _) if self.skips > 0 => {
                self.skips -= 1;
                return None;
            }
            _ => {}
        }
        Some(Spin { last_len, pauses: 0, until: None, crowded: false })
    }

    /// The spin found what it waited for.
    #[inline]
    pub fn hit(&mut self, spin: &Spin) {
        // A yield that gave a whole time slice to a third task was worse than a sleep.
        if spin.crowded && spin.until.is_some_and(|until| Instant::now() > until) {
            self.miss();
        } else {
            self.misses = 0;
        }
    }

    pub fn miss(&mut self) {
        self.misses = (self.misses + 1).min(FREE_MISSES + RAREST_PROBE);
        self.skips = (1 << self.misses.saturating_sub(FREE_MISSES)) - 1;
    }
}

/// One stretch of spinning.
#[derive(Debug)]
pub struct Spin {
    last_len: usize,
    pauses: u32,
    until: Option<Instant>,
    crowded: bool,
}

impl Spin {
    /// Waits a moment, or says false when the time is up. `crowded` tells whether the peer needs
    /// this very CPU, in which case spinning would only keep it from running.
    #[inline(always)]
    pub fn pause(&mut self, deadline: &mut Deadline, crowded: impl FnOnce() -> bool) -> bool {
        if self.pauses.is_multiple_of(BURST) {
            self.crowded = crowded();
            if (self.crowded || self.pauses > 0) && !self.in_time(deadline) {
                return false;
            }
            if self.crowded {
                rustix::thread::sched_yield();
                return true;
            }
        }
        self.pauses += 1;
        std::hint::spin_loop();
        true
    }

    fn in_time(&mut self, deadline: &mut Deadline) -> bool {
        let now = Instant::now();
        let budget = (BUDGET + Duration::from_nanos(self.last_len as u64 / 2)).min(LONGEST_BUDGET);
        now < *self.until.get_or_insert_with(|| now + deadline.within(budget))
    }
}

/// How many messages in a row a reader has found without waiting.
#[derive(Debug, Default)]
pub struct Streak(u32);

impl Streak {
    #[inline(always)]
    pub fn found(&mut self) {
        self.0 = self.0.saturating_add(1);
    }

    /// Lets a streaming writer get ahead, for about a microsecond. A reader at its heels takes
    /// each cache line away while it is still being written, which slows both to a crawl.
    #[inline(always)]
    pub fn caught_up(&mut self) {
        if std::mem::take(&mut self.0) >= STREAMING {
            slip();
        }
    }
}

#[cold]
fn slip() {
    (0..BURST / 2).for_each(|_| std::hint::spin_loop());
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many waits go straight to sleep before the next one spins.
    fn skipped(wait_policy: &mut WaitPolicy) -> usize {
        std::iter::repeat_with(|| wait_policy.begin(0, &Deadline::Never))
            .take_while(Option::is_none)
            .count()
    }

    #[test]
    fn failing_spins_become_rare_and_one_success_brings_them_back() {
        let mut wait_policy = WaitPolicy::new(Wait::Auto);
        let skips = [(); 10].map(|()| {
            wait_policy.miss();
            skipped(&mut wait_policy)
        });
        assert_eq!(skips, [0, 0, 1, 3, 7, 15, 31, 63, 127, 127]);
        wait_policy.spin_briefly(|| Some(()));
        wait_policy.miss();
        assert_eq!(skipped(&mut wait_policy), 0);
    }
}
