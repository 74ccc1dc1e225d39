//! Decides when a sleeping side has to be woken. The waking itself goes through the kernel.
//!
//! The sleeper raises its flag and then checks the ring; the waker changes the ring and then checks
//! the flag. With a fence in the middle of both, at least one sees the other.
//!
//! That costs the waker a fence for each message. So a side that has not slept for a while sets its
//! flag to `BUSY`, which promises a heavy fence (`membarrier`) before its next sleep. While the
//! flag says so, the waker needs only a compiler fence.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use crate::memory::layout::{AWAKE, BUSY, Side};
use crate::memory::region::{Access, SharedMemory};

/// Records without a sleep that make a side busy. A heavy fence interrupts other CPUs, so a
/// channel that sleeps often should never need one.
const BUSY_STREAK: u32 = 256;

/// What must come between raising a flag and the last check of the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub enum Fence {
    Plain,
    Heavy,
}

impl Fence {
    /// Runs the fence, and then the last check before a sleep. If `check` misses a change, the
    /// peer sees the raised flag and sends a wake-up.
    pub fn then<S: SharedMemory, T>(self, check: impl FnOnce() -> T) -> T {
        match self {
            Self::Plain => S::fence(SeqCst),
            Self::Heavy => S::heavy_fence(),
        }
        check()
    }
}

/// Makes a sleeper check the ring once more, a millisecond after a heavy fence.
///
/// `membarrier` can be refused, and some kernels skip a CPU whose record of the peer's registration
/// is stale. The peer's store can then still be in its store buffer during the last check before
/// the sleep, with no wake-up to follow. A millisecond later it is visible.
#[derive(Debug, Default)]
pub struct Recheck(Option<Instant>);

impl Recheck {
    /// Schedules a check if `fence` calls for one, and says whether it did.
    pub fn note(&mut self, fence: Fence) -> bool {
        if fence == Fence::Heavy {
            self.0 = Some(Instant::now() + Duration::from_millis(1));
        }
        fence == Fence::Heavy
    }

    /// Shortens a sleep to the time of the check. The caller must check the ring after it.
    pub fn cap(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        let Some(until) = self.0 else { return timeout };
        let left = until.saturating_duration_since(Instant::now());
        if left.is_zero() {
            self.0 = None;
        }
        Some(timeout.map_or(left, |timeout| timeout.min(left)))
    }

    pub fn is_over(&self) -> bool {
        self.0.is_none()
    }
}

/// One side's own flag, and its view of the peer's.
#[derive(Debug)]
pub struct WakeFlag<S> {
    memory: S,
    /// The offsets of the two flags.
    own: usize,
    peer: usize,
    /// Whether this process is registered for `membarrier`, so that heavy fences work both ways.
    has_membarrier: bool,
    /// Records since the flag was last raised. It stays 0 without `membarrier`.
    streak: u32,
    /// The peer's flag when it was last woken.
    woken_for: u64,
}

impl<S: SharedMemory> WakeFlag<S> {
    pub fn new(memory: S, own: Side, peer: Side, has_membarrier: bool) -> Self {
        Self { memory, own: own.flag, peer: peer.flag, has_membarrier, streak: 0, woken_for: AWAKE }
    }

    /// Starts afresh after the end has moved to this process, which may have no `membarrier`. A
    /// promise of a heavy fence is kept first.
    pub fn moved(&mut self, has_membarrier: bool) {
        if self.streak == BUSY_STREAK {
            self.raise(AWAKE).then::<S, _>(|| ());
        }
        (self.has_membarrier, self.streak) = (has_membarrier, 0);
    }

    /// Asks to be woken when the peer's position reaches `position`.
    pub fn raise(&mut self, position: u64) -> Fence {
        self.memory.view().store(self.own, position, Relaxed);
        if std::mem::take(&mut self.streak) == BUSY_STREAK { Fence::Heavy } else { Fence::Plain }
    }

    pub fn lower(&mut self) {
        self.memory.view().store(self.own, AWAKE, Relaxed);
    }

    /// Call after moving to `position`, with the own flag lowered. True if the peer must be woken.
    #[inline(always)]
    pub fn must_wake(&mut self, position: u64) -> bool {
        !self.are_both_busy() && self.is_wake_requested(position)
    }

    /// The first half of [`must_wake`](Self::must_wake), and all that a busy connection runs.
    #[inline(always)]
    pub fn are_both_busy(&self) -> bool {
        S::light_fence();
        self.streak == BUSY_STREAK && self.memory.view().load(self.peer, Relaxed) == BUSY
    }

    /// The second half.
    #[inline(never)]
    pub fn is_wake_requested(&mut self, position: u64) -> bool {
        if self.has_membarrier && self.streak < BUSY_STREAK {
            self.streak += 1;
            if self.streak == BUSY_STREAK {
                self.memory.view().store(self.own, BUSY, Relaxed);
            }
        }
        S::fence(SeqCst);
        let flag = self.memory.view().load(self.peer, Relaxed);
        // No side waits for more than a lap. A flag beyond that is damaged, and gets a wake-up.
        let lap = self.memory.view().capacity() as u64;
        let is_for_later = flag > position && flag - position <= lap;
        // Positions only grow, so a peer that was woken for one never sleeps on it again.
        if flag == AWAKE || flag == BUSY || flag == self.woken_for || is_for_later {
            return false;
        }
        self.woken_for = flag;
        true
    }

    /// Makes the next [`must_wake`](Self::must_wake) promise a heavy fence.
    #[cfg(test)]
    pub fn make_busy(&mut self) {
        self.streak = BUSY_STREAK - 1;
    }
}
