//! `getsockopt` and `setsockopt`, for the options that rustix lacks.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use libc::{IPPROTO_TCP, SOL_SOCKET, c_int, socklen_t};
use rustix::io::Errno;

use crate::error::last_errno;

// The libc crate lacks these. They are the same on every architecture that has `std`, but SPARC.
/// Since Linux 4.13.
const SO_PEERGROUPS: c_int = 59;
/// Since Linux 6.5.
const SO_PEERPIDFD: c_int = 77;

/// The options that [`get_option`] reads. It cannot safely take any number, because for some options the
/// kernel follows a pointer in the buffer, or counts the buffer's length in larger units.
pub enum Query {
    PeerCredentials,
    PeerGroups,
    PeerPidfd,
    TcpInfo,
}

/// Reads an option into `buffer`, and gives the part that was filled.
pub fn get_option(socket: impl AsFd, query: Query, buffer: &mut [u8]) -> Result<&[u8], Errno> {
    let (level, name) = match query {
        Query::PeerCredentials => (SOL_SOCKET, libc::SO_PEERCRED),
        Query::PeerGroups => (SOL_SOCKET, SO_PEERGROUPS),
        Query::PeerPidfd => (SOL_SOCKET, SO_PEERPIDFD),
        Query::TcpInfo => (IPPROTO_TCP, libc::TCP_INFO),
    };
    let socket = socket.as_fd().as_raw_fd();
    let mut len = buffer.len() as socklen_t;
    // SAFETY: for these options the kernel writes at most `len` bytes.
    match unsafe { libc::getsockopt(socket, level, name, buffer.as_mut_ptr().cast(), &mut len) } {
        0 => Ok(&buffer[..buffer.len().min(len as usize)]),
        _ => Err(last_errno()),
    }
}

/// Sets an option to `value`.
pub fn set_option<T>(socket: impl AsFd, level: c_int, name: c_int, value: &T) -> Result<(), Errno> {
    let socket = socket.as_fd().as_raw_fd();
    let len = size_of::<T>() as socklen_t;
    // SAFETY: this crate sets only options for which the kernel reads the value, and what that
    // points to, and writes nothing. For a bad pointer it answers `EFAULT`.
    match unsafe { libc::setsockopt(socket, level, name, std::ptr::from_ref(value).cast(), len) } {
        0 => Ok(()),
        _ => Err(last_errno()),
    }
}
