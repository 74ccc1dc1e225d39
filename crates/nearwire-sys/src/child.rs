//! Starting a child process that is apart from the terminal, and yet ends with its parent.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::io::Errno;
use rustix::process::{self, Signal};

/// Starts a command in a session of its own, so that a signal to this process's group, such as
/// Ctrl-C, does not reach it. The kernel kills it when the calling thread ends.
pub fn spawn_in_session(command: &mut Command) -> io::Result<Child> {
    let parent = process::getpid();
    let detach = move || {
        process::setsid()?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // If the parent died before that call, no signal will come.
        if process::getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: `detach` only makes system calls. It takes no lock and allocates nothing.
    unsafe { command.pre_exec(detach) }.spawn()
}
