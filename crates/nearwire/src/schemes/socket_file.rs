//! The names of plain Unix sockets: paths, and abstract names that start with `@`.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{self, FileType, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{SocketAddrUnix, SocketType};

use crate::deadline::{Deadline, await_peer, retry};
use crate::error::Doing;
use crate::sys::fd;
use crate::sys::fork::Origin;
use crate::sys::socket;
use crate::{Address, Error, ErrorKind, Result};

/// A socket or FIFO in the file system. Dropping it removes that file, and no other that has taken
/// its path.
#[derive(Debug)]
pub struct SocketFile {
    path: PathBuf,
    inode: (u64, u64),
    origin: Origin,
}

impl SocketFile {
    /// Takes charge of the file that was just made at `path`.
    pub fn new(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).doing("find the path")?;
        Ok(Self {
            inode: inode(&path).doing("examine the new file")?,
            path,
            origin: Origin::here(),
        })
    }

    /// Leaves the file in place.
    pub fn keep(mut self) {
        self.path.clear();
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.origin.is_here() && inode(&self.path) == Ok(self.inode) {
            let _ = fs::unlink(&self.path);
        }
    }
}

fn inode(path: &Path) -> Result<(u64, u64), Errno> {
    fs::lstat(path).map(|found| (found.st_dev, found.st_ino))
}

fn with_address(
    name: &str,
    call: impl FnOnce(&SocketAddrUnix) -> Result<(), Errno>,
) -> Result<(), Errno> {
    match name.strip_prefix('@') {
        Some(name) => call(&SocketAddrUnix::new_abstract_name(name.as_bytes())?),
        None => socket::at_path(Path::new(name), call),
    }
}

/// Gives `socket` the address's name, in place of a socket file that nobody uses.
pub fn bind(socket: &OwnedFd, address: &Address) -> Result<Option<SocketFile>> {
    let name = address.name();
    if name.starts_with('@') && address.options.mode.is_some() {
        let error = Error::new(ErrorKind::Unsupported, "an abstract name has no permissions");
        return Err(error.remedy("use a path, or drop ?mode"));
    }
    let bind = || with_address(name, |address| rustix::net::bind(socket, address));
    // The file takes its mode from the socket, so it is never open to others too early.
    fs::fchmod(socket, Mode::RUSR | Mode::WUSR).doing("set a socket's mode")?;
    let bound = bind();
    if name.starts_with('@') {
        return bound.map(|()| None).doing("bind the name");
    }
    let path = std::path::absolute(name).doing("find the path")?;
    if bound == Err(Errno::ADDRINUSE) {
        with_directory_locked(&path, || {
            remove_stale(&path)?;
            bind().doing("bind the path")
        })?;
    } else {
        bound.doing("bind the path")?;
    }
    let file = SocketFile::new(&path)?;
    fs::chmod(&path, address.options.permissions()).doing("set the socket's mode")?;
    Ok(Some(file))
}

/// Keeps two processes that both found a stale file from removing each other's new one.
fn with_directory_locked(path: &Path, run: impl FnOnce() -> Result<()>) -> Result<()> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = fd::open(path.parent().unwrap_or(path), flags, Mode::empty())
        .doing("open the directory")?;
    // Some programs keep directories locked, and some file systems have no locks. Neither should
    // keep the name from opening.
    retry(&mut Deadline::In(Duration::from_secs(1)), || {
        Ok((fs::flock(&directory, FlockOperation::NonBlockingLockExclusive) != Err(Errno::AGAIN))
            .then_some(()))
    })?;
    let result = run();
    let _ = fs::flock(&directory, FlockOperation::Unlock);
    result
}

fn remove_stale(path: &Path) -> Result<()> {
    if fs::lstat(path).is_ok_and(|found| !FileType::from_raw_mode(found.st_mode).is_socket()) {
        return Err(Error::new(ErrorKind::InUse, "a file that is not a socket has this path")
            .remedy("move it, or choose another path"));
    }
    // A datagram probe tells live from stale without the owner seeing a connection.
    let probe = socket::new(SocketType::DGRAM)?;
    match socket::at_path(path, |address| rustix::net::connect(&probe, address)) {
        Err(Errno::CONNREFUSED) => fs::unlink(path).doing("remove the stale socket"),
        Err(Errno::NOENT) => Ok(()),
        Ok(()) | Err(Errno::PROTOTYPE | Errno::PERM) => Err(Error::of(ErrorKind::InUse)),
        Err(errno) => Err(Error::os("probe the socket at this path", errno)),
    }
}

/// Waits for the name to have an owner, and gives a blocking socket connected to it.
pub fn connect(kind: SocketType, address: &Address) -> Result<OwnedFd> {
    let socket = socket::new(kind)?;
    let connected = await_peer(&mut Deadline::In(address.options.connect_timeout), || {
        match with_address(address.name(), |address| rustix::net::connect(&socket, address)) {
            Err(Errno::NOENT | Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
            connected => connected.map(Some).doing("connect"),
        }
    });
    connected?.ok_or_else(|| crate::connection::not_found(address))?;
    ioctl_fionbio(&socket, false).doing("make a socket block")?;
    Ok(socket)
}
