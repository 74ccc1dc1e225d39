//! Running code around every `fork` of this process.
#![allow(unsafe_code)]

/// Makes each later `fork` call `before` first, and then `in_parent` or `in_child`, all on the
/// thread that forks. False if the C library has no memory to record them.
///
/// In the child, handlers run in the order in which they were added.
pub fn add(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) -> bool {
    // SAFETY: the handlers are safe functions, and an `extern "C"` function cannot unwind.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) == 0 }
}
