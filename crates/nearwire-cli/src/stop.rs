//! Ctrl-C, SIGTERM and SIGHUP, for the commands that must leave in good order.
//!
//! A signal only sets a flag, and makes a blocked system call fail with `EINTR`. It may come just
//! before such a call, so from then on an alarm interrupts the process once a second.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::{fmt, io, mem, ptr};

use anyhow::Result;
use libc::{SIGALRM, SIGHUP, SIGINT, SIGTERM};
use nearwire::embed::interruptible;
use rustix::io::Errno;

/// The first signal that came, or 0.
static SIGNAL: AtomicI32 = AtomicI32::new(0);
static HAS_TICKED: AtomicBool = AtomicBool::new(false);
static IS_URGENT: AtomicBool = AtomicBool::new(false);

/// The error of work that a signal has ended.
#[derive(Debug)]
pub struct Stopped;

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stopped by a signal")
    }
}

impl std::error::Error for Stopped {}

/// From now on the signals ask for a stop, and no longer end the process.
pub fn catch() {
    handle_stops(on_stop);
}

/// For a command with nothing to finish. The kernel gives process 1 only the signals that it handles.
pub fn exit_on_signal() {
    if is_init() {
        handle_stops(exit_for);
    }
}

/// Whether this is process 1, as in a container.
pub fn is_init() -> bool {
    std::process::id() == 1
}

pub fn is_requested() -> bool {
    SIGNAL.load(Relaxed) != 0
}

pub fn is_by_keyboard() -> bool {
    SIGNAL.load(Relaxed) == SIGINT
}

/// Whether a further signal came, a second or more after the first. One that comes sooner does not
/// count, because `timeout`, systemd and a logout each send two at once.
pub fn is_urgent() -> bool {
    IS_URGENT.load(Relaxed)
}

pub fn check() -> Result<()> {
    if is_requested() { Err(Stopped.into()) } else { Ok(()) }
}

/// Runs a call of the library so that a stop ends its waits.
pub fn during<T>(call: impl FnOnce() -> nearwire::Result<T>) -> Result<T> {
    interruptible(is_requested, call).or_else(|error| check().and(Err(error.into())))
}

/// Makes a system call that may block, unless there is a stop first or meanwhile.
pub fn during_syscall<T>(mut call: impl FnMut() -> rustix::io::Result<T>) -> Result<T> {
    loop {
        check()?;
        match call() {
            Err(Errno::INTR) => {}
            result => return Ok(result.map_err(io::Error::from)?),
        }
    }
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

/// Without `SA_RESTART`, so that the signal ends a blocked system call.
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
    // SAFETY: it takes no pointer, and nothing else in the program uses the alarm.
    unsafe { libc::alarm(1) };
}

extern "C" fn exit_for(signal: c_int) {
    signal_hook::low_level::exit(128 + signal)
}
