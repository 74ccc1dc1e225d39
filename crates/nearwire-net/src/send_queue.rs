//! What the kernel still has to deliver.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::AsFd;

use rustix::ioctl::{Getter, Opcode, ioctl};

/// The bytes that a socket has taken and its peer has not acknowledged.
pub fn len(socket: impl AsFd) -> usize {
    // SAFETY: on a socket this is SIOCOUTQ, which writes one int.
    let queued = unsafe { ioctl(socket, Getter::<{ libc::TIOCOUTQ as Opcode }, c_int>::new()) };
    queued.map_or(0, |len| len.max(0) as usize)
}
