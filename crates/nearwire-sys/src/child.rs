//! Starting a child process that is apart from the terminal, and yet ends with its parent.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal};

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

/// Kills a child's process group when it is dropped, or when this process ends in any way.
///
/// It is a pipe whose ends each have the kernel send that group SIGKILL when the other end closes.
/// Only this process has them, so it does not matter which the kernel closes first.
#[derive(Debug)]
pub struct GroupKiller {
    _ends: [OwnedFd; 2],
}

/// Like [`spawn_in_session`], but the processes that the command starts are killed too, unless they
/// leave its process group.
pub fn spawn_with_killer(command: &mut Command) -> io::Result<(Child, GroupKiller)> {
    // From <asm-generic/fcntl.h>. The libc crate lacks it for glibc.
    const F_SETSIG: libc::c_int = 10;
    let (reading, writing) = io::pipe()?;
    let ends: [OwnedFd; 2] = [reading.into(), writing.into()];
    let fds = ends.each_ref().map(AsRawFd::as_raw_fd);
    // The child arms the pipe, so that nothing of the command runs before that.
    let arm = move || {
        let group = -process::getpid().as_raw_pid();
        let settings =
            [(libc::F_SETOWN, group), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)];
        for (setting, value) in settings {
            // SAFETY: the descriptors are open until the exec, and these commands take an integer.
            if fds.iter().any(|&fd| unsafe { libc::fcntl(fd, setting, value) } == -1) {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    };
    // SAFETY: `arm` only makes system calls. It takes no lock and allocates nothing.
    let child = spawn_in_session(unsafe { command.pre_exec(arm) })?;
    Ok((child, GroupKiller { _ends: ends }))
}

/// The ids of a process's session and group. `None` if it has gone, or if they have no number here, as
/// for a kernel thread. rustix takes that 0 for a valid id.
pub fn session_and_group(pid: Pid) -> Option<(Pid, Pid)> {
    // SAFETY: both calls take and give an integer.
    let ids = unsafe { [libc::getsid(pid.as_raw_pid()), libc::getpgid(pid.as_raw_pid())] };
    let [session, group] = ids.map(|id| Pid::from_raw(id.max(0)));
    session.zip(group)
}
