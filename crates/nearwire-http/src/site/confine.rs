//! Opens what is under a root, and nothing else.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::io::Errno;

/// Opening a FIFO must not wait for a writer.
const READ: OFlags =
    OFlags::RDONLY.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

/// Opens `path` if it has no symbolic link, and the kernel has all its names in memory.
pub fn open_cached(path: &[u8]) -> io::Result<OwnedFd> {
    Ok(openat2(CWD, path, READ, Mode::empty(), ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED)?)
}

/// Gives `NotFound` if the kernel has in memory that `path` does not exist. It never waits, since
/// it does not ask the file system to open anything.
pub fn probe(path: &[u8]) -> io::Result<()> {
    openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::CACHED)?;
    Ok(())
}

/// Opens `path`, which is `root` followed by segments that are not `..`. A file that symbolic links
/// put outside the root is reported as missing.
pub fn open(root: &Path, path: &[u8]) -> io::Result<OwnedFd> {
    // A path with no symbolic link cannot leave the root. If it has one, or `openat2` is missing
    // (before Linux 5.6, or under a seccomp filter), the path is resolved below.
    match openat2(CWD, path, READ, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Err(Errno::LOOP | Errno::NOSYS | Errno::PERM | Errno::AGAIN) => {}
        opened => return Ok(opened?),
    }
    // The root may be a link that is being switched, so it is resolved only once.
    let rest = &path[root.as_os_str().len()..];
    let root = root.canonicalize()?;
    let whole = [root.as_os_str().as_bytes(), rest].concat();
    let real = Path::new(OsStr::from_bytes(&whole)).canonicalize()?;
    let mut names = real.strip_prefix(&root).map_err(|_| Errno::NOENT)?.iter();
    let last = names.next_back().unwrap_or(OsStr::new("."));
    // Open each resolved name without following links, in case one has replaced it meanwhile.
    let step = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let start = openat(CWD, &root, step, Mode::empty())?;
    let directory = names.try_fold(start, |from, name| openat(from, name, step, Mode::empty()))?;
    Ok(openat(directory, last, READ | OFlags::NOFOLLOW, Mode::empty())?)
}
