//! Finds the process behind a Unix socket, as a pidfd that turns readable when it ends.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{
    Pid, PidfdFlags, WaitId, WaitIdOptions, getpid, getppid, pidfd_open, waitid,
};

use crate::error::{Error, Result};
use crate::sockopt::{Query, get_option};
use crate::{fd, socket};

/// A process whose end this one wants to learn of.
#[derive(Clone, Debug)]
pub enum Process {
    /// Its pidfd turns readable when it ends.
    Watched(Arc<OwnedFd>),
    /// This process itself, or one that the kernel will not show. Only a hang-up tells its end.
    Unwatched,
    /// It has ended already.
    Dead,
}

impl Process {
    /// This process, as a pidfd that can be handed to another.
    pub fn own() -> Result<Self> {
        Self::from_call(fd::create(|| pidfd_open(getpid(), PidfdFlags::empty())))
    }

    /// The process that connected, listened on or created the other end of `socket`.
    pub fn behind(socket: BorrowedFd<'_>) -> Result<Self> {
        let pid = peer_pid(socket);
        if pid == Some(getpid()) {
            return Ok(Self::Unwatched);
        }
        match (fd::create(|| peer_pidfd(socket)), pid) {
            // Before Linux 6.5, the only way to the process is by its id.
            (Err(Errno::NOPROTOOPT), Some(pid)) => {
                Self::from_call(fd::create(|| pidfd_open(pid, PidfdFlags::empty())))
            }
            (pidfd, _) => Self::from_call(pidfd),
        }
    }

    fn from_call(pidfd: Result<OwnedFd, Errno>) -> Result<Self> {
        match pidfd {
            Ok(pidfd) => Ok(Self::Watched(pidfd.into())),
            // Kernels differ in which of these they give for a process that was reaped.
            Err(Errno::SRCH | Errno::INVAL) => Ok(Self::Dead),
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
                Err(Error::os("watch the peer's process", errno))
            }
            Err(_) => Ok(Self::Unwatched),
        }
    }
}

/// Whether a process that was this one's parent or child has ended. A child is not reaped.
pub fn relative_has_ended(pid: Pid) -> bool {
    let ended = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    getppid() != Some(pid) && !matches!(waitid(WaitId::Pid(pid), ended), Ok(None))
}

/// The effective user of a process, if `/proc` shows it.
pub fn user_of(pid: u32) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let users = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
    users.split_whitespace().nth(1)?.parse().ok()
}

/// The peer's process id, unless it lives in a namespace that this process cannot see into.
pub fn peer_pid(socket: BorrowedFd<'_>) -> Option<Pid> {
    socket::peer_identity(socket).ok()?.pid
}

fn peer_pidfd(socket: BorrowedFd<'_>) -> Result<OwnedFd, Errno> {
    let mut number = [0; size_of::<RawFd>()];
    get_option(socket, Query::PeerPidfd, &mut number)?;
    // SAFETY: the option's value is a descriptor that the kernel has just opened for this call.
    Ok(unsafe { OwnedFd::from_raw_fd(RawFd::from_ne_bytes(number)) })
}
