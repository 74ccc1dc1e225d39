//! Open files: reaching them again, and reserving their space.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use crate::error::{Doing, Result};
use crate::fd;

/// A path that leads to `file` for as long as it is open, also if it has no name.
pub fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// Opens a file again, which unlike `dup` shares no locks or flags.
pub fn reopen(file: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    fd::open(path_of(&file), flags, Mode::empty()).doing("open a file again through /proc")
}

/// Gives a file real space for its first `len` bytes, so that no write to a mapping of it fails.
pub fn reserve(file: impl AsFd, len: usize) -> Result<(), Errno> {
    // A signal undoes a whole `fallocate` on older kernels, so a long one might never finish.
    const STEP: usize = 1 << 20;
    // Growing a file past this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(Errno::FBIG);
    }
    for start in (0..len).step_by(STEP) {
        let step = STEP.min(len - start);
        retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), start as u64, step as u64))?;
    }
    Ok(())
}
