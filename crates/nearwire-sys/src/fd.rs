//! Makes descriptors, none of which is ever 0, 1 or 2.
//!
//! The kernel gives out the lowest free number. In a program that has closed standard error, that
//! would be 2, and the next stray warning would land in a queue file or on a peer's socket.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};

/// The lowest number that is not a standard stream's.
pub const LOWEST: RawFd = 3;

/// Runs a call that makes a descriptor. Every such call in the library goes through here.
pub fn create<T, E>(make: impl FnOnce() -> Result<T, E>) -> Result<T, E>
where
    T: From<OwnedFd> + Into<OwnedFd>,
    E: From<Errno>,
{
    let _placeholders = fill_closed_streams();
    let fd: OwnedFd = make()?.into();
    // It can still have a low number, if another thread has just closed a stream or a placeholder.
    Ok(raise(fd)?.into())
}

/// Like [`create`], for a call that makes two.
pub fn create_pair(
    make: impl FnOnce() -> Result<(OwnedFd, OwnedFd), Errno>,
) -> Result<(OwnedFd, OwnedFd), Errno> {
    let _placeholders = fill_closed_streams();
    let (first, second) = make()?;
    Ok((raise(first)?, raise(second)?))
}

/// Gives a descriptor a higher number, if it has that of a standard stream.
pub fn raise(fd: OwnedFd) -> Result<OwnedFd, Errno> {
    if fd.as_raw_fd() >= LOWEST { Ok(fd) } else { fcntl_dupfd_cloexec(&fd, LOWEST) }
}

/// Opens a path. No new program inherits the descriptor.
pub fn open(path: impl AsRef<Path>, flags: OFlags, mode: Mode) -> Result<OwnedFd, Errno> {
    create(|| rustix::fs::open(path.as_ref(), flags | OFlags::CLOEXEC, mode))
}

/// Closes a descriptor and, unlike dropping it, reports an error. It is closed either way.
pub fn close(fd: OwnedFd) -> Result<(), Errno> {
    // SAFETY: the descriptor was owned, so nothing else uses its number.
    match unsafe { libc::close(fd.into_raw_fd()) } {
        0 => Ok(()),
        _ => Err(crate::error::last_errno()),
    }
}

/// Takes up the numbers of closed standard streams, so that a new descriptor does not get one even
/// for a moment. Reading or writing a placeholder fails just as it does on a closed stream.
fn fill_closed_streams() -> Vec<OwnedFd> {
    let placeholder = || rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    (0..LOWEST).filter(|&number| !is_open(number)).filter_map(|_| placeholder().ok()).collect()
}

/// Whether half of the process's descriptors were in use when `new` was made. The kernel gives out the
/// lowest free number, so all those below it were taken.
pub fn is_scarce(new: impl AsFd) -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    new.as_fd().as_raw_fd() as u64 >= limit / 2
}

/// Whether this process has a descriptor with this number.
pub fn is_open(number: RawFd) -> bool {
    // SAFETY: `F_GETFD` takes no memory, and only fails for a number that is not open.
    unsafe { libc::fcntl(number, libc::F_GETFD) >= 0 }
}
