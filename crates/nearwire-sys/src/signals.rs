//! Keeps signals away from a thread of the library's own.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

/// Runs `start` with every signal blocked, which a thread that it starts inherits.
pub fn blocked<T>(start: impl FnOnce() -> T) -> T {
    let mut sets = [MaybeUninit::<libc::sigset_t>::zeroed(); 2];
    let [all, before] = sets.each_mut().map(MaybeUninit::as_mut_ptr);
    // SAFETY: both sets are zeroed locals.
    unsafe {
        libc::sigfillset(all);
        libc::pthread_sigmask(libc::SIG_BLOCK, all, before);
    }
    let started = start();
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before, std::ptr::null_mut()) };
    started
}
