//! What is kept for each thread that uses the package.
//!
//! Before Python 3.14, a daemon thread that wants the GIL while the interpreter exits is ended
//! with `pthread_exit`. That unwinds its stack, and aborts the process if Rust frames are on it.
//! Almost any use of a Python object can run code that gives the GIL up, so single calls cannot be
//! guarded. Instead such a thread is stopped for good before any unwinding, as Python 3.14 does.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

thread_local! {
    static NUMBER: Cell<u64> = const { Cell::new(0) };
    static EXIT_GUARD: ExitGuard = ExitGuard::new();
}

/// This thread's number, which is never 0 and never given to another thread.
#[inline(always)]
pub fn current() -> u64 {
    match NUMBER.get() {
        0 => register(),
        number => number,
    }
}

/// Makes it safe for the interpreter to exit while this thread runs Python code from Rust. Call it
/// before any such code. It lasts for the life of the thread.
#[inline(always)]
pub fn allow_exit() {
    current();
}

/// Only the main thread runs signal handlers, so no other needs the GIL while it waits.
pub fn is_main() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Whether the interpreter has run its `atexit` functions, and is taking its modules apart.
pub fn is_finalizing() -> bool {
    // SAFETY: any thread may ask at any time.
    unsafe { pyo3::ffi::Py_IsInitialized() == 0 }
}

#[cold]
fn register() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    // It fails only for a thread that is ending already.
    let _ = EXIT_GUARD.try_with(|_| ());
    NUMBER.set(NEXT.fetch_add(1, Relaxed));
    NUMBER.get()
}

/// Room for the C library's record of a cleanup handler: four words in glibc, and three in musl.
type CleanupRecord = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        record: *mut CleanupRecord,
        handler: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(record: *mut CleanupRecord, runs_handler: c_int);
}

/// A cleanup handler that stops the thread if `pthread_exit` is called while the interpreter exits.
///
/// glibc runs a handler when the unwinding has passed its record on the stack. This record is on
/// the heap, which counts as passed already, so the handler runs before any frame is unwound.
struct ExitGuard(NonNull<CleanupRecord>);

impl ExitGuard {
    fn new() -> Self {
        let record = NonNull::from(Box::leak(Box::default()));
        // SAFETY: the record stays where it is until it is popped, by this same thread.
        unsafe { _pthread_cleanup_push(record.as_ptr(), park_if_finalizing, null_mut()) };
        Self(record)
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the record, which came from a box and is unlinked first.
        unsafe {
            _pthread_cleanup_pop(self.0.as_ptr(), 0);
            drop(Box::from_raw(self.0.as_ptr()));
        }
    }
}

extern "C" fn park_if_finalizing(_: *mut c_void) {
    while is_finalizing() {
        std::thread::sleep(std::time::Duration::from_secs(3600));
    }
}
