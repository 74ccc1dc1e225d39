//! The files of Unix sockets: binding over one that a dead process left, and removing one's own.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{self, FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, SocketType};

use crate::error::{Doing, Error, Result};
use crate::fork::Origin;
use crate::{fd, socket};

/// A directory's lock is tried this often, with this pause between tries: for a second in all.
const LOCK_TRIES: usize = 200;
const LOCK_PAUSE: Duration = Duration::from_millis(5);

/// A socket or a FIFO in the file system. Dropping it removes that file, but not another that has
/// taken its path, and not in a forked child.
#[derive(Debug)]
pub struct SocketFile {
    path: PathBuf,
    inode: (u64, u64),
    /// The process that removes the file, or `None` if it is to be kept.
    owner: Option<Origin>,
}

/// What is now at the path of a [`SocketFile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The file itself, for all that can be found out.
    Present,
    /// Nothing.
    Deleted,
    /// Another file.
    Replaced,
}

impl SocketFile {
    /// Takes charge of the file that is at `path`.
    pub fn new(path: &Path) -> Result<Self> {
        let path = absolute(path)?;
        let inode = inode(&path).doing("examine the new file")?;
        Ok(Self { path, inode, owner: Some(Origin::here()) })
    }

    /// Leaves the file in place when this is dropped.
    pub fn keep(&mut self) {
        self.owner = None;
    }

    /// Whether [`keep`](Self::keep) was called.
    pub fn is_kept(&self) -> bool {
        self.owner.is_none()
    }

    /// The absolute path, which still holds after a change of directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Looks at what is now at the path.
    pub fn status(&self) -> Status {
        match inode(&self.path) {
            Err(Errno::NOENT) => Status::Deleted,
            Ok(found) if found != self.inode => Status::Replaced,
            _ => Status::Present,
        }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.owner.is_some_and(Origin::is_here) && inode(&self.path) == Ok(self.inode) {
            let _ = fs::unlink(&self.path);
        }
    }
}

fn inode(path: &Path) -> Result<(u64, u64), Errno> {
    fs::lstat(path).map(|found| (found.st_dev, found.st_ino))
}

fn absolute(path: &Path) -> Result<PathBuf> {
    let errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::NOENT);
    std::path::absolute(path).map_err(errno).doing("find the path")
}

/// Binds a Unix socket to `path`, and gives the new file the permissions `mode`. A stale socket
/// file at that path, one to which no socket is bound any more, is replaced.
///
/// It fails with `EADDRINUSE` if a live socket has the path, and with `EEXIST` if another kind of
/// file has it. To replace a file it waits up to a second for the directory's lock, or until
/// `stops_waiting` says so.
pub fn bind(
    socket: impl AsFd,
    path: &Path,
    mode: Mode,
    stops_waiting: fn() -> bool,
) -> Result<SocketFile> {
    let bind = || socket::at_path(path, |address| net::bind(&socket, address));
    // The file takes its first mode from the socket, so it is never open to others too early.
    fs::fchmod(&socket, Mode::RUSR | Mode::WUSR).doing("set a socket's mode")?;
    match bind() {
        Err(Errno::ADDRINUSE) => {
            // Without the lock, two processes could both find the file stale, and the slower would
            // remove the file that the faster has just made.
            let directory = lock_directory_of(&absolute(path)?, stops_waiting)?;
            let replaced = remove_stale(path).and_then(|()| bind().doing("bind the path"));
            // Closing would not release the lock while a child that is being started has a copy.
            let _ = directory.map(|directory| fs::flock(directory, FlockOperation::Unlock));
            replaced?;
        }
        bound => bound.doing("bind the path")?,
    }
    let file = SocketFile::new(path)?;
    fs::chmod(file.path(), mode).doing("set the socket's mode")?;
    Ok(file)
}

/// Opens the directory that holds `path`, and locks it if it can. Some programs keep directories
/// locked, some file systems have no locks, and a user may be allowed to write to a directory but
/// not to open it, which gives `None`. None of that should keep a socket from being bound.
fn lock_directory_of(path: &Path, stops_waiting: fn() -> bool) -> Result<Option<OwnedFd>> {
    let parent = path.parent().unwrap_or(path);
    let directory = match fd::open(parent, OFlags::DIRECTORY, Mode::empty()) {
        Err(Errno::ACCESS) => return Ok(None),
        opened => opened.doing("open the directory")?,
    };
    for _ in 0..LOCK_TRIES {
        let locked = fs::flock(&directory, FlockOperation::NonBlockingLockExclusive);
        if locked != Err(Errno::AGAIN) || stops_waiting() {
            break;
        }
        std::thread::sleep(LOCK_PAUSE);
    }
    Ok(Some(directory))
}

fn remove_stale(path: &Path) -> Result<()> {
    if fs::lstat(path).is_ok_and(|found| !FileType::from_raw_mode(found.st_mode).is_socket()) {
        return Err(Error::os("replace a file that is not a socket", Errno::EXIST));
    }
    // The probe is a datagram socket, so that a live listener does not see a connection. If it has
    // another type, the kernel says `EPROTOTYPE`, which shows just as well that it lives.
    let probe = socket::new(SocketType::DGRAM)?;
    match socket::at_path(path, |address| net::connect(&probe, address)) {
        Err(Errno::CONNREFUSED) => fs::unlink(path).doing("remove the stale socket"),
        Err(Errno::NOENT) => Ok(()),
        Ok(()) | Err(Errno::PROTOTYPE | Errno::PERM) => {
            Err(Error::os("bind the path", Errno::ADDRINUSE))
        }
        Err(errno) => Err(Error::os("probe the socket at this path", errno)),
    }
}
