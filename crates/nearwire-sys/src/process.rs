//! Finds the process behind a Unix socket, as a pidfd that turns readable when it ends.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{
    Pid, PidfdFlags, WaitId, WaitIdOptions, getpid, getppid, pidfd_open, waitid,
};

use crate::error::{Error, Result};
use crate::fd;

/// Linux 6.5. The number is the same on every architecture that Rust has `std` for but SPARC.
const SO_PEERPIDFD: libc::c_int = 77;

#[derive(Clone, Debug)]
pub enum Process {
    Watched(Arc<OwnedFd>),
    /// This process itself, or one that the kernel will not show. Only a hang-up tells its end.
    Unwatched,
    Dead,
}

impl Process {
    pub fn own() -> Result<Self> {
        Self::from_call(fd::create(|| pidfd_open(getpid(), PidfdFlags::empty())))
    }

    /// The process that connected, listened on or created the other end of `socket`.
    pub fn behind(socket: BorrowedFd<'_>) -> Result<Self> {
        let pid = peer_pid(socket);
        if pid == Some(getpid()) {
            return Ok(Self::Unwatched);
        }
        let pidfd = fd::create(|| {
            // SAFETY: the option is one int: a descriptor that the kernel has just opened for us.
            unsafe { option(socket, SO_PEERPIDFD, -1).map(|number| OwnedFd::from_raw_fd(number)) }
        });
        match (pidfd, pid) {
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

/// The peer's process id, unless it lives in a namespace that this process cannot see into.
pub fn peer_pid(socket: BorrowedFd<'_>) -> Option<Pid> {
    let nobody = libc::ucred { pid: 0, uid: 0, gid: 0 };
    // SAFETY: a `ucred` is three integers.
    let peer = unsafe { option(socket, libc::SO_PEERCRED, nobody) };
    Pid::from_raw(peer.ok()?.pid)
}

/// Reads a socket option.
///
/// # Safety
///
/// Any bytes must be a valid `T`.
unsafe fn option<T: Copy>(
    socket: BorrowedFd<'_>,
    name: libc::c_int,
    mut value: T,
) -> Result<T, Errno> {
    let mut len = size_of::<T>() as libc::socklen_t;
    let place = (&raw mut value).cast();
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are a valid `T`.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, place, &mut len) } {
        0 => Ok(value),
        _ => Err(crate::error::last_errno()),
    }
}
