//! Forks a child that runs a closure, and makes memory to share with it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;

use rustix::process::Pid;

use crate::error::Result;
use crate::mapping::Mapping;

/// Runs `work` in a forked child, which exits with the status that it gives, or with 1 if it panics.
/// It fails if this process has more than one thread.
pub fn fork(work: impl FnOnce() -> i32) -> io::Result<Pid> {
    // The directory has a link for each thread, and two of its own.
    if rustix::fs::stat("/proc/self/task")?.st_nlink != 3 {
        return Err(io::Error::other("this process has several threads"));
    }
    // SAFETY: this is the only thread, so the child inherits no lock that another one holds.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let status = catch_unwind(AssertUnwindSafe(work)).unwrap_or(1);
        // SAFETY: it takes a plain number. Unlike `exit`, it runs none of the parent's clean-up.
        unsafe { libc::_exit(status) }
    }
    Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)
}

/// A counter that starts at 0, and that this process shares with the children that it forks later.
pub fn shared_counter() -> Result<&'static AtomicU64> {
    let memory = shared_memory(None, 8)?;
    // SAFETY: the word starts a page that is never unmapped, and nothing else points to it.
    Ok(unsafe { AtomicU64::from_ptr(memory.at(0, 8).cast()) })
}

/// Maps a file, or zeroes, for as long as the process lives.
pub(crate) fn shared_memory(file: Option<BorrowedFd<'_>>, len: usize) -> Result<&'static Mapping> {
    let mapping = Mapping::new(file, len, true)?;
    // This spares a measurement the page faults. Before Linux 5.14 it fails, and they come later.
    let _ = mapping.populate(0..len);
    Ok(Box::leak(Box::new(mapping)))
}
