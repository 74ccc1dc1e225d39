//! The names of plain Unix sockets: paths, and abstract names that start with `@`.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nearwire_sys::fork::Origin;
use nearwire_sys::{fd, socket};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use rustix::fs::{self, FileType, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{SocketAddrUnix, SocketType};

use super::schemes::after_handover;
use crate::address::Address;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::wait::deadline::{Deadline, await_peer, retry};

const NOT_IN_NAMES: &AsciiSet = &CONTROLS.add(b'%').add(b'?').add(b' ');

/// A socket or FIFO in the file system. Dropping it removes that file, and no other that has taken
/// its path.
#[derive(Debug)]
pub struct SocketFile {
    path: PathBuf,
    inode: (u64, u64),
    /// The process that removes it, if any does.
    owner: Option<Origin>,
    /// Its name is the absolute path, which still holds after a change of directory.
    address: Address,
}

impl SocketFile {
    /// Takes charge of the file that was just made at the address's path.
    pub fn new(address: &Address) -> Result<Self> {
        let mut file = Self::borrowed(address)?;
        file.owner = Some(Origin::here());
        Ok(file)
    }

    /// Watches a file that is left in place.
    pub fn borrowed(address: &Address) -> Result<Self> {
        let path = std::path::absolute(address.path()).doing("find the path")?;
        let name = percent_encode(path.as_os_str().as_bytes(), NOT_IN_NAMES);
        let inode = inode(&path).doing("examine the new file")?;
        Ok(Self { inode, address: address.renamed(name)?, path, owner: None })
    }

    pub fn is_owned(&self) -> bool {
        self.owner.is_some()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The address with which to make the file again.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Whether the file was deleted. It fails if another has taken its place.
    pub fn is_missing(&self) -> Result<bool> {
        match inode(&self.path) {
            Ok(found) if found != self.inode => {
                Err(Error::new(ErrorKind::InUse, "this name's file was replaced by another")
                    .remedy("new senders reach that one; remove it, or choose another path"))
            }
            found => Ok(found == Err(Errno::NOENT)),
        }
    }

    /// Leaves the file in place.
    pub fn keep(mut self) {
        self.owner = None;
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

/// `None` for an abstract name.
pub fn path(address: &Address) -> Option<PathBuf> {
    (!address.name().starts_with('@')).then(|| address.path())
}

fn with_address(
    address: &Address,
    call: impl FnOnce(&SocketAddrUnix) -> Result<(), Errno>,
) -> Result<(), Errno> {
    match path(address) {
        Some(path) => socket::at_path(&path, call),
        None => call(&SocketAddrUnix::new_abstract_name(&address.name().as_bytes()[1..])?),
    }
}

/// Gives `socket` the address's name, in place of a socket file that nobody uses.
pub fn bind(socket: &OwnedFd, address: &Address) -> Result<Option<SocketFile>> {
    let bind = || with_address(address, |address| rustix::net::bind(socket, address));
    let Some(path) = path(address) else {
        return after_handover(|| bind().doing("bind the name")).map(|()| None);
    };
    // The file takes its mode from the socket, so it is never open to others too early.
    fs::fchmod(socket, Mode::RUSR | Mode::WUSR).doing("set a socket's mode")?;
    let bound = bind();
    let path = std::path::absolute(path).doing("find the path")?;
    if bound == Err(Errno::ADDRINUSE) {
        let replace = || remove_stale(&path).and_then(|()| bind().doing("bind the path"));
        after_handover(|| with_directory_locked(&path, replace))?;
    } else {
        bound.doing("bind the path")?;
    }
    let file = SocketFile::new(address)?;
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
        match with_address(address, |address| rustix::net::connect(&socket, address)) {
            Err(Errno::NOENT | Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
            connected => connected.map(Some).doing("connect"),
        }
    });
    connected?.ok_or_else(|| Error::not_found(address.options.connect_timeout))?;
    ioctl_fionbio(&socket, false).doing("make a socket block")?;
    Ok(socket)
}
