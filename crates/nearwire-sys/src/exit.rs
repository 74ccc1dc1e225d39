//! Ending the process, and acting on its exit status.
#![allow(unsafe_code)]

/// Ends the process at once, without running exit handlers or flushing C's streams.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: the call takes no memory, and does not return.
    unsafe { libc::_exit(status) }
}

/// Makes a normal exit end with the status 1. Exit handlers that were registered earlier do not run.
pub fn fail_at_exit() {
    extern "C" fn fail() {
        // SAFETY: a null pointer stands for all of C's streams.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        exit_now(1)
    }

    // SAFETY: the call only stores the pointer, which is to a function.
    unsafe { libc::atexit(fail) };
}

/// Calls `handler` with the exit status when the process exits normally. The process then ends with
/// the status that `handler` gives. Only glibc shows the status to a handler.
///
/// A shared library that calls this must stay loaded until the exit, as `dlclose` requires of any
/// library whose code is still in use.
#[cfg(target_env = "gnu")]
pub fn on_exit(handler: fn(i32) -> i32) {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }

    extern "C" fn call_handler(status: c_int, argument: *mut c_void) {
        // SAFETY: glibc passes back the argument that was registered below, which is such a function.
        let handler = unsafe { std::mem::transmute::<*mut c_void, fn(i32) -> i32>(argument) };
        let new_status = handler(status);
        if new_status != status {
            // SAFETY: glibc lets a handler call `exit`. It runs the handlers that remain, and ends
            // the process with the later status.
            unsafe { libc::exit(new_status) }
        }
    }

    // SAFETY: the call only stores the two pointers, and both point to functions.
    unsafe { on_exit(call_handler, handler as *mut c_void) };
}
