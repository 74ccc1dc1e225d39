//! Ends a command's waits when a signal asks it to stop.

use std::{fmt, io};

use anyhow::Result;
use nearwire::embed::interruptible;
pub use nearwire_sys::stop_signals::{
    catch, exit_by_signal, exit_on_signal, is_by_keyboard, is_requested, is_urgent,
};
use rustix::io::Errno;

/// The error of work that a signal has ended.
#[derive(Debug)]
pub struct Stopped;

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stopped by a signal")
    }
}

impl std::error::Error for Stopped {}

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
