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

/// Opens `path`, which is `root` followed by segments that are not `..`. What symbolic links put
/// outside the root is missing.
pub fn open(root: &Path, path: &[u8]) -> io::Result<OwnedFd> {
    // With no link on the way, it is inside. Linux before 5.6 and some filters lack the call.
    match openat2(CWD, path, READ, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Err(Errno::LOOP | Errno::NOSYS | Errno::PERM | Errno::AGAIN) => {}
        opened => return Ok(opened?),
    }
    // The root may be a link that is being switched, so it is followed only once.
    let (rest, root) = (&path[root.as_os_str().len()..], root.canonicalize()?);
    let real = Path::new(OsStr::from_bytes(&[root.as_os_str().as_bytes(), rest].concat()))
        .canonicalize()?;
    let mut names = real.strip_prefix(&root).map_err(|_| Errno::NOENT)?.iter();
    let last = names.next_back().unwrap_or(OsStr::new("."));
    // A link that has appeared since then fails here, instead of being followed.
    let step = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let start = openat(CWD, &root, step, Mode::empty())?;
    let directory = names.try_fold(start, |from, name| openat(from, name, step, Mode::empty()))?;
    Ok(openat(directory, last, READ | OFlags::NOFOLLOW, Mode::empty())?)
}
