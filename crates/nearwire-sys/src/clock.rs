//! The monotonic clocks.

use std::sync::atomic::{AtomicU64, Ordering};

use rustix::time::{ClockId, clock_gettime};

/// A value that changes with every kernel timer tick, each 1 to 10 ms. Reading it takes a few
/// nanoseconds and no system call, so the hot path can afford it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tick(u64);

impl Tick {
    /// Differs from every real tick.
    pub const STALE: Self = Self(u64::MAX);

    /// Reads the coarse monotonic clock.
    #[inline]
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        // The nanoseconds of one second fit in 30 bits, and a shift is cheaper than a product.
        Self((now.tv_sec as u64) << 30 | now.tv_nsec as u64)
    }

    /// How often the clock's count of whole seconds has gone up since `earlier`.
    pub fn seconds_since(self, earlier: Self) -> u64 {
        (self.0 >> 30).saturating_sub(earlier.0 >> 30)
    }
}

/// A [`Tick`] that threads share.
#[derive(Debug)]
pub struct AtomicTick(AtomicU64);

impl AtomicTick {
    /// Starts as [`Tick::STALE`].
    pub fn stale() -> Self {
        Self(AtomicU64::new(Tick::STALE.0))
    }

    /// The tick that was last set. It orders no other access to memory.
    #[inline]
    pub fn get(&self) -> Tick {
        Tick(self.0.load(Ordering::Relaxed))
    }

    /// Replaces the tick.
    pub fn set(&self, tick: Tick) {
        self.0.store(tick.0, Ordering::Relaxed);
    }
}

/// The monotonic clock in nanoseconds, which all processes share.
#[inline]
pub fn monotonic() -> u64 {
    nanoseconds(ClockId::Monotonic)
}

/// The CPU time that this thread has used, in nanoseconds. It takes a system call.
pub fn thread_cpu_time() -> u64 {
    nanoseconds(ClockId::ThreadCPUTime)
}

#[inline]
fn nanoseconds(clock: ClockId) -> u64 {
    let now = clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
