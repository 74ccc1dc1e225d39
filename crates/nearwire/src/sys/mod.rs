//! Thin, safe wrappers of what the kernel offers.

pub mod barrier;
pub mod fd;
pub mod fork;
pub mod inherit;
pub mod lease;
pub mod mapping;
pub mod mode;
pub mod mq;
pub mod poller;
pub mod private;
pub mod process;
pub mod signals;
pub mod sigpipe;
pub mod socket;
pub mod sysv;
pub mod tcp;

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::Result;
use crate::error::Doing;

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

/// A [`Tick`] that threads share.
#[derive(Debug)]
pub struct AtomicTick(AtomicU64);

impl AtomicTick {
    pub fn stale() -> Self {
        Self(AtomicU64::new(Tick::STALE.0))
    }

    #[inline]
    pub fn get(&self) -> Tick {
        Tick(self.0.load(Ordering::Relaxed))
    }

    pub fn set(&self, tick: Tick) {
        self.0.store(tick.0, Ordering::Relaxed);
    }
}

/// The monotonic clock in nanoseconds, which all processes share.
pub fn monotonic() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// A number that no other call gives, in this process or another.
pub fn random() -> u64 {
    // A forked child has its parent's keys.
    RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
}

/// A path that leads to an open file.
pub fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// Opens a file again, which unlike `dup` shares no locks or flags.
pub fn reopen(file: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    fd::open(path_of(&file), flags, Mode::empty()).doing("open a file again through /proc")
}

/// Gives a file real space for its first `len` bytes, so that no write to a mapping of it fails.
pub fn reserve(file: impl AsFd, len: usize) -> Result<(), Errno> {
    // A signal undoes a whole `fallocate` on older kernels, so a long one might never finish.
    const STEP: usize = 1 << 20;
    // Growing a file past this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(Errno::FBIG);
    }
    (0..len).step_by(STEP).try_for_each(|start| {
        retry_on_intr(|| {
            fallocate(&file, FallocateFlags::empty(), start as u64, STEP.min(len - start) as u64)
        })
    })
}

/// The result of a queue call, where `would_wait` is that call's own word for `EAGAIN`.
fn queue_result(result: isize, would_wait: Errno) -> Result<usize, Errno> {
    usize::try_from(result).map_err(|_| match last_errno() {
        errno if errno == would_wait => Errno::AGAIN,
        errno => errno,
    })
}

/// The error of the last call made through libc.
fn last_errno() -> Errno {
    Errno::from_raw_os_error(std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))
}
