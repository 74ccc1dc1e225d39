//! Tells a forked child from the process that made a handle, without a system call.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};

/// How many forks lie between the first process that used Nearwire and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static WATCHING: AtomicBool = AtomicBool::new(false);

/// The process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    #[inline]
    pub fn here() -> Self {
        // Not a `Once`, which a fork could leave locked. A second handler only counts twice.
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only uses atomics and async-signal-safe calls.
            let added = unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0;
            WATCHING.fetch_or(added, Ordering::Release);
        }
        Self(GENERATION.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_here(self) -> bool {
        self.0 == GENERATION.load(Ordering::Relaxed)
    }
}

/// # Safety
///
/// Only `fork` may call it, in the child.
unsafe extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    // SAFETY: the caller's promise.
    unsafe { crate::private::replace_all() };
}

/// A value of which each process has its own. A forked child starts afresh, because its copy may
/// hold a lock whose thread did not come along.
pub struct PerProcess<T>(AtomicPtr<Entry<T>>);

struct Entry<T> {
    origin: Origin,
    value: T,
    /// The parent's, which a leak checker would otherwise report.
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
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
