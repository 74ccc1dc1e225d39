//! Locks on single bytes of a file, which tell other processes that their holder is alive.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{FsWord, OFlags};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

use crate::error::{Doing, Result};
use crate::fork::Origin;
use crate::mapping::Mapping;

/// How long a lock can outlast its holder, in a child that another thread is just starting.
pub const HANDOVER: Duration = Duration::from_millis(100);

/// The last byte that a [`Lease`] may be for. The one after it is never locked.
pub const BYTES: u64 = i64::MAX as u64 / 2;

/// Calls `fcntl` with a lock of `kind` on one byte, and gives the lock as the kernel left it.
fn call(
    file: impl AsFd,
    command: libc::c_int,
    kind: libc::c_int,
    byte: u64,
) -> Result<libc::flock, Errno> {
    // SAFETY: zeroes are a valid `flock`.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
    // SAFETY: these commands read and write one `flock`.
    match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(match crate::error::last_errno() {
            // The lock is a valid one, so it is the command that a sandbox does not know.
            Errno::INVAL => Errno::NOSYS,
            errno => errno,
        }),
        _ => Ok(lock),
    }
}

/// Whether `byte` is locked through another open file.
pub fn is_held(file: impl AsFd, byte: u64) -> Result<bool> {
    let found = call(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte).doing("test a lock")?;
    Ok(libc::c_int::from(found.l_type) != libc::F_UNLCK)
}

/// Takes or drops a shared lock on the first byte.
pub fn share(file: impl AsFd, hold: bool) -> Result<()> {
    let kind = if hold { libc::F_RDLCK } else { libc::F_UNLCK };
    call(file, libc::F_OFD_SETLK, kind, 0).map(drop).doing("lock")
}

/// An exclusive lock that ends with this value or its process, and that no forked child keeps.
///
/// It belongs to an open file that only a mapping refers to, and forks leave that mapping out. On
/// overlayfs a mapping refers to the file underneath instead. There a descriptor holds the lock,
/// and a killed holder's forked child keeps it.
#[derive(Debug)]
pub struct Lease {
    mapping: Option<Mapping>,
    descriptor: Option<(OwnedFd, u64)>,
    origin: Origin,
}

impl Lease {
    /// Locks `byte`, or gives `None` if another holds it. A byte past [`BYTES`] gives `EINVAL`.
    pub fn take(file: impl AsFd, byte: u64) -> Result<Option<Self>> {
        if byte > BYTES {
            return Err(Errno::INVAL).doing("lock");
        }
        let Some(own) = lock(&file, byte)? else { return Ok(None) };
        // Also lock a random byte that nobody else would. If that is still locked once the
        // descriptor is closed, the mapping does keep the locks on this file system.
        let witness = BYTES + 2 + crate::random::random() % (BYTES / 2);
        call(&own, libc::F_OFD_SETLK, libc::F_WRLCK, witness).doing("lock")?;
        let mapping = Mapping::new(Some(own.as_fd()), 1, false)?;
        // SAFETY: the mapping is never read, and a child never unmaps what it did not get.
        unsafe { madvise(mapping.at(0, 1).cast(), 1, Advice::LinuxDontFork) }
            .doing("keep a lock from forks")?;
        let mut lease = Self { mapping: Some(mapping), descriptor: None, origin: Origin::here() };
        // A child that another thread is starting has a copy of the descriptor, which would keep
        // the witness locked too. So the one known exception is recognised by its file system.
        let overlayfs = libc::OVERLAYFS_SUPER_MAGIC as FsWord;
        if rustix::fs::fstatfs(&own).is_ok_and(|found| found.f_type == overlayfs) {
            lease.descriptor = Some((own, byte));
            return Ok(Some(lease));
        }
        drop(own);
        if !is_held(&file, witness)? {
            let Some(own) = lock(&file, byte)? else { return Ok(None) };
            lease.descriptor = Some((own, byte));
        }
        Ok(Some(lease))
    }
}

/// A new open file that holds the lock, unless another does.
fn lock(file: impl AsFd, byte: u64) -> Result<Option<OwnedFd>> {
    let own = crate::file::reopen(file, OFlags::RDWR | OFlags::CLOEXEC)?;
    match call(&own, libc::F_OFD_SETLK, libc::F_WRLCK, byte) {
        Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
        locked => locked.map(|_| Some(own)).doing("lock"),
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            // The fork left the mapping out, so its addresses may be another mapping's here.
            std::mem::forget(self.mapping.take());
        } else if let Some((own, byte)) = &self.descriptor {
            let _ = call(own, libc::F_OFD_SETLK, libc::F_UNLCK, *byte);
        }
    }
}
