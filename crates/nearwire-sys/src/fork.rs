//! Runs code around a `fork`, and tells a forked child from the process that made a handle.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};

/// How many forks lie between the first process that used Nearwire and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static IS_COUNTING: AtomicBool = AtomicBool::new(false);

/// Makes each later `fork` call `before` first, and then `in_parent` or `in_child`, all on the
/// thread that forks. False if the C library has no memory to record them. In the child, handlers
/// run in the order in which they were added.
///
/// # Safety
///
/// Safe code can fork, as `Command::spawn` does, and the child has none of the other threads. So
/// `in_child` may use only state that none of them can have left half changed.
pub unsafe fn add_handlers(
    before: extern "C" fn(),
    in_parent: extern "C" fn(),
    in_child: extern "C" fn(),
) -> bool {
    // SAFETY: the caller vouches for `in_child`, and an `extern "C"` function cannot unwind.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) == 0 }
}

/// Has `handler` run in the child of every later fork, unless `is_installed` says that it does.
///
/// A `Once` cannot guard this, because a fork could leave it locked. So two threads may both
/// install the handler.
///
/// # Safety
///
/// `handler` must be sound to run in a child that was just forked, and to run twice there. So it
/// may use only atomics and async-signal-safe calls.
#[inline]
pub(crate) unsafe fn install_handler(is_installed: &AtomicBool, handler: unsafe extern "C" fn()) {
    if !is_installed.load(Ordering::Acquire) {
        // SAFETY: the caller vouches for the handler.
        let succeeded = unsafe { libc::pthread_atfork(None, None, Some(handler)) } == 0;
        is_installed.fetch_or(succeeded, Ordering::Release);
    }
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    #[inline]
    pub fn here() -> Self {
        // SAFETY: the handler only adds to an atomic, and to count a fork twice does no harm.
        unsafe { install_handler(&IS_COUNTING, count_fork) };
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Whether this is still that process, and not a child forked from it.
    #[inline]
    pub fn is_here(self) -> bool {
        self.0 == GENERATION.load(Ordering::Relaxed)
    }
}

extern "C" fn count_fork() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

/// A value of which each process has its own. A forked child starts afresh, because its copy may
/// hold a lock whose thread did not come along.
pub struct PerProcess<T>(AtomicPtr<Entry<T>>);

struct Entry<T> {
    origin: Origin,
    value: T,
    /// Keeps the parent's entry reachable, so that a leak checker does not report it.
    _earlier: AtomicPtr<Self>,
}

impl<T: Default + Send + Sync> PerProcess<T> {
    /// For a `static`. The value is made when it is first used.
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box below that is never freed.
            if let Some(entry) = unsafe { seen.as_ref() }.filter(|entry| entry.origin.is_here()) {
                return &entry.value;
            }
            let entry =
                Entry { origin: Origin::here(), value: T::default(), _earlier: seen.into() };
            let fresh = Box::into_raw(Box::new(entry));
            if self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: the exchange failed, so no other thread has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
