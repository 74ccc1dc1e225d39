//! Spinning before a sleep: the loop, and the policy that decides whether a wait spins at all.
//!
//! Waking a sleeping thread takes far longer than noticing a store from another CPU. So a waiter
//! first polls for a short time, its *budget*, and sleeps only if nothing comes. A spin that finds
//! what it waits for is a *hit*, and one that uses up its budget is a *miss*.
//!
//! ```
//! use nearwire_sys::spin::{Mode, Pause, Policy};
//! use std::time::Duration;
//!
//! let mut policy = Policy::new(Mode::Adaptive);
//! let mut polls = 0;
//! let budget = || Duration::from_micros(80);
//! let found = policy.spin(&mut polls, 1, budget, |_| Pause::Spin, |polls| {
//!     *polls += 1;
//!     (*polls == 3).then_some("ready")
//! });
//! assert_eq!(found, Some("ready"));
//! ```

use std::time::{Duration, Instant};

/// After this many misses in a row, waits begin to skip the spin.
const FREE_MISSES: u32 = 2;
/// Each further miss doubles the waits that are skipped, until one in 2 to this power still spins.
const MOST_DOUBLINGS: u32 = 7;
/// The number of pause instructions between two readings of the clock.
const BURST: u32 = 64;

/// Which waits spin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// None.
    Never,
    /// All while spins hit, and ever fewer while they miss.
    Adaptive,
    /// All.
    Always,
}

/// What a waiter does between two polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// It keeps its CPU, because the peer can be running on another.
    Spin,
    /// It lets other threads run. One that keeps the CPU then holds the waiter up for a whole time
    /// slice; see [`Contention`](crate::cpu_contention::Contention).
    Yield,
    /// It gives the spin up, which is no miss, because the peer needs this very CPU.
    Sleep,
}

/// What one waiter has learned about whether spinning pays.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    mode: Mode,
    /// How many of the latest spins missed in a row.
    misses: u32,
    /// How many of the next waits skip the spin, in [`Mode::Adaptive`].
    skips: u32,
}

impl Policy {
    /// A policy that has learned nothing yet.
    pub fn new(mode: Mode) -> Self {
        Self { mode, misses: 0, skips: 0 }
    }

    /// The mode that it was made with.
    #[inline(always)]
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether the next wait would begin by spinning.
    #[inline(always)]
    pub fn would_spin(&self) -> bool {
        self.mode == Mode::Always || (self.mode == Mode::Adaptive && self.skips == 0)
    }

    /// Like [`would_spin`](Self::would_spin), but a no counts as a wait that has skipped its spin.
    #[inline(always)]
    pub fn takes_turn(&mut self) -> bool {
        let spins = self.would_spin();
        if !spins {
            self.skips = self.skips.saturating_sub(1);
        }
        spins
    }

    /// Calls `poll` until it gives a value. `None` means that the caller should now sleep, because
    /// the budget is used up or this wait skips the spin.
    ///
    /// - `state` is lent to both closures, which could not both capture it.
    /// - `poll_every` is the number of pause instructions before each poll, at least 1.
    /// - `budget` is called once at most, so a spin that hits at once never reads the clock.
    /// - `pause` is asked at the start, and again every few microseconds.
    #[inline(always)]
    pub fn spin<S: ?Sized, T>(
        &mut self,
        state: &mut S,
        poll_every: u32,
        mut budget: impl FnMut() -> Duration,
        pause: impl Fn(&S) -> Pause,
        mut poll: impl FnMut(&mut S) -> Option<T>,
    ) -> Option<T> {
        if !self.takes_turn() {
            return None;
        }
        let mut pauses = 0u32;
        let mut yields = false;
        let mut end = None;
        loop {
            if pauses.is_multiple_of(BURST) {
                yields = match pause(state) {
                    Pause::Sleep => return None,
                    pause => pause == Pause::Yield,
                };
                if yields || pauses > 0 {
                    let now = Instant::now();
                    if now >= *end.get_or_insert_with(|| now + budget()) {
                        self.miss();
                        return None;
                    }
                }
            }
            if yields {
                rustix::thread::sched_yield();
            } else {
                pauses += 1;
                std::hint::spin_loop();
            }
            if (yields || pauses.is_multiple_of(poll_every))
                && let Some(found) = poll(state)
            {
                // A yield can give a whole time slice to a third task. That is slower than a sleep
                // would have been, so it counts as a miss.
                let overran = yields && end.is_some_and(|end| Instant::now() > end);
                if overran {
                    self.miss()
                } else {
                    self.hit()
                }
                return Some(found);
            }
        }
    }

    /// Calls `poll` for a few microseconds at most, without reading the clock. It is for a hot path
    /// that falls back on [`spin`](Self::spin), so finding nothing is not a miss.
    #[inline(always)]
    pub fn spin_briefly<T>(&mut self, poll: impl Fn() -> Option<T>) -> Option<T> {
        // Hiding the count keeps the loop rolled up, with one exit for the processor to predict.
        for _ in 0..std::hint::black_box(BURST) {
            if let Some(found) = poll() {
                self.hit();
                return Some(found);
            }
            std::hint::spin_loop();
        }
        None
    }

    #[inline(always)]
    fn hit(&mut self) {
        self.misses = 0;
    }

    #[inline]
    fn miss(&mut self) {
        self.misses = (self.misses + 1).min(FREE_MISSES + MOST_DOUBLINGS);
        let doublings = self.misses.saturating_sub(FREE_MISSES);
        self.skips = (1 << doublings) - 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits in vain until one wait spins, and says how many skipped the spin before it.
    fn skips_before_a_miss(policy: &mut Policy) -> usize {
        let spins = |_: &usize| {
            let mut polls = 0;
            let count = |polls: &mut u32| -> Option<()> {
                *polls += 1;
                None
            };
            policy.spin(&mut polls, 1, || Duration::ZERO, |_| Pause::Spin, count);
            polls > 0
        };
        (0..1000).find(spins).expect("no wait spun")
    }

    #[test]
    fn failing_spins_become_rare_and_one_success_brings_them_back() {
        let mut policy = Policy::new(Mode::Adaptive);
        let skips = [(); 11].map(|()| skips_before_a_miss(&mut policy));
        assert_eq!(skips, [0, 0, 0, 1, 3, 7, 15, 31, 63, 127, 127]);
        policy.spin_briefly(|| Some(()));
        skips_before_a_miss(&mut policy);
        assert_eq!(skips_before_a_miss(&mut policy), 0);
    }
}
