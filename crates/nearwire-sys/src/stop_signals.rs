//! SIGINT, SIGTERM and SIGHUP as a request to stop, for a program that must leave in good order.
//!
//! A signal only sets a flag, and makes a blocked system call fail with `EINTR`. It may come just
//! before such a call, so from then on an alarm interrupts the process once a second. The handlers
//! belong to the whole process, so a library must not install them.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::{mem, ptr};

use libc::{SIGALRM, SIGHUP, SIGINT, SIGTERM};

/// The first signal that came, or 0.
static SIGNAL: AtomicI32 = AtomicI32::new(0);
/// Whether a second has passed since then.
static HAS_TICKED: AtomicBool = AtomicBool::new(false);
static IS_URGENT: AtomicBool = AtomicBool::new(false);

/// From now on the signals ask for a stop, and no longer end the process.
pub fn catch() {
    handle_stops(on_stop);
}

/// Makes sure that the signals end the process at once. They do by default, except for process 1,
/// as in a container, to which the kernel gives only the signals that it handles.
pub fn exit_on_signal() {
    if std::process::id() == 1 {
        handle_stops(exit_for);
    }
}

/// Whether one of the signals has come.
#[inline]
pub fn is_requested() -> bool {
    SIGNAL.load(Relaxed) != 0
}

/// Whether the first was SIGINT, which Ctrl-C sends.
pub fn is_by_keyboard() -> bool {
    SIGNAL.load(Relaxed) == SIGINT
}

/// Whether a further signal came, a second or more after the first. One that comes sooner does not
/// count, because `timeout`, systemd and a logout each send two at once.
pub fn is_urgent() -> bool {
    IS_URGENT.load(Relaxed)
}

/// Ends the process as the signal would have, so that a shell also stops its loop or script.
pub fn exit_by_signal() -> ! {
    let signal = SIGNAL.load(Relaxed);
    // SAFETY: neither call takes a pointer, and the default action runs no code in this process.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    // Only process 1 outlives its own signal.
    std::process::exit(128 + signal)
}

fn handle_stops(handler: extern "C" fn(c_int)) {
    handle(SIGINT, handler);
    handle(SIGTERM, handler);
    // `nohup` must keep its meaning.
    if !is_ignored(SIGHUP) {
        handle(SIGHUP, handler);
    }
}

/// Installs a handler without `SA_RESTART`, so that the signal ends a blocked system call.
fn handle(signal: c_int, handler: extern "C" fn(c_int)) {
    // SAFETY: all zeroes is a valid `sigaction`, with no flags and an empty mask. The handlers in
    // this file use only atomics and calls that are async-signal-safe and leave `errno` alone.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler as libc::sighandler_t;
        libc::sigaction(signal, &action, ptr::null_mut());
    }
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

extern "C" fn on_stop(signal: c_int) {
    if SIGNAL.compare_exchange(0, signal, Relaxed, Relaxed).is_ok() {
        handle(SIGALRM, on_tick);
        tick_in_a_second();
    } else if HAS_TICKED.load(Relaxed) {
        IS_URGENT.store(true, Relaxed);
    }
}

extern "C" fn on_tick(_: c_int) {
    HAS_TICKED.store(true, Relaxed);
    tick_in_a_second();
}

fn tick_in_a_second() {
    // SAFETY: it takes no pointer.
    unsafe { libc::alarm(1) };
}

extern "C" fn exit_for(signal: c_int) {
    // SAFETY: `_exit` is async-signal-safe, since it runs no code of this process.
    unsafe { libc::_exit(128 + signal) }
}
