//! Decides when a sleeping side has to be woken. The waking itself is a packet on the socket.
//!
//! The sleeper raises its flag and then looks at the ring; the waker changes the ring and then
//! looks at the flag. With a fence in the middle of both, at least one sees the other. A side that
//! keeps busy takes the whole cost of that on itself: its flag promises a heavy fence before its
//! next sleep, and the waker gets by with a light one.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::memory::layout::{AWAKE, BUSY, Side};
use crate::memory::region::{Access, Shared};

/// Records without a sleep that make a side busy. A heavy fence interrupts other CPUs, so a
/// channel that sleeps often should never need one.
const BUSY_STREAK: u32 = 256;

/// What must come between raising a flag and the last look at the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub enum Fence {
    Plain,
    Heavy,
}

impl Fence {
    /// Takes the last look before a sleep. Whatever it misses will ring the wake_flag.
    pub fn then<S: Shared, T>(self, look: impl FnOnce() -> T) -> T {
        match self {
            Self::Plain => S::fence(),
            Self::Heavy => S::heavy_fence(),
        }
        look()
    }
}

/// Makes a sleeper look once more, a moment after a heavy fence.
///
/// `membarrier` can be refused, and some kernels skip a CPU whose record of the peer's enrolment is
/// stale. The peer's store is then still in its buffer during the last look, and is out long
/// before this one.
#[derive(Debug, Default)]
pub struct Recheck(Option<Instant>);

impl Recheck {
    /// True if `fence` calls for another look.
    pub fn note(&mut self, fence: Fence) -> bool {
        if fence == Fence::Heavy {
            self.0 = Some(Instant::now() + Duration::from_millis(1));
        }
        fence == Fence::Heavy
    }

    /// Shortens a sleep, after which the caller must look again.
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
    own: usize,
    peer: usize,
    /// Whether heavy fences work in this process, both given and taken.
    enrolled: bool,
    /// Records since the flag was last raised. It stays 0 unless enrolled.
    streak: u32,
    /// The peer's flag when its bell was last rung.
    rung: u64,
}

impl<S: Shared> WakeFlag<S> {
    pub fn new(memory: S, own: Side, peer: Side, enrolled: bool) -> Self {
        Self { memory, own: own.flag, peer: peer.flag, enrolled, streak: 0, rung: AWAKE }
    }

    /// Carries the bell on in another process.
    pub fn moved(&mut self, enrolled: bool) {
        if self.streak == BUSY_STREAK {
            self.raise(AWAKE).then::<S, _>(|| ());
        }
        (self.enrolled, self.streak) = (enrolled, 0);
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
        S::light_fence();
        let calm =
            self.streak == BUSY_STREAK && self.memory.view().load(self.peer, Relaxed) == BUSY;
        !calm && self.wanted(position)
    }

    #[inline(never)]
    fn wanted(&mut self, position: u64) -> bool {
        if self.enrolled && self.streak < BUSY_STREAK {
            self.streak += 1;
            if self.streak == BUSY_STREAK {
                self.memory.view().store(self.own, BUSY, Relaxed);
            }
        }
        S::fence();
        let flag = self.memory.view().load(self.peer, Relaxed);
        // No side waits for more than a lap, so a flag beyond that is damaged, and gets its ring.
        let ahead = flag > position && flag - position <= self.memory.view().capacity() as u64;
        // Positions only grow, so a peer that was woken for one never sleeps on it again.
        if flag == AWAKE || flag == BUSY || flag == self.rung || ahead {
            return false;
        }
        self.rung = flag;
        true
    }

    /// Makes the next [`must_wake`](Self::must_wake) promise a heavy fence.
    #[cfg(test)]
    pub fn hurry(&mut self) {
        self.streak = BUSY_STREAK - 1;
    }
}
