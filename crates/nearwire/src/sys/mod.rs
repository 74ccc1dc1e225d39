//! Thin, safe wrappers of what the kernel offers.

pub mod barrier;
pub mod fork;
pub mod inherit;
pub mod mapping;
pub mod poller;
pub mod process;
pub mod sigpipe;
pub mod socket;

use rustix::time::{ClockId, clock_gettime};

/// A value that changes with every kernel timer tick, each 1 to 10 ms. Reading it takes a few
/// nanoseconds and no system call, so the hot path can afford it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tick(u64);

impl Tick {
    /// Differs from every real tick.
    pub const STALE: Self = Self(u64::MAX);

    #[inline]
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        Self((now.tv_sec as u64) << 30 | now.tv_nsec as u64)
    }

    /// Whole turns of the clock's second hand since `earlier`.
    pub fn seconds_since(self, earlier: Self) -> u64 {
        (self.0 >> 30).saturating_sub(earlier.0 >> 30)
    }
}

/// The error of the last call made through libc.
fn last_errno() -> rustix::io::Errno {
    rustix::io::Errno::from_raw_os_error(
        std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO),
    )
}
