//! The names of plain Unix sockets: paths, and abstract names that start with `@`.

use nearwire_sys::socket;
use nearwire_sys::socket_file::{self, Status};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{SocketAddrUnix, SocketType};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::schemes::after_handover;
use crate::address::Address;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::wait::deadline::Deadline;
use crate::wait::retry::await_peer;

const NOT_IN_NAMES: &AsciiSet = &CONTROLS.add(b'%').add(b'?').add(b' ');

/// A socket or FIFO in the file system. Dropping it removes that file, and no other that has taken
/// its path.
#[derive(Debug)]
pub struct SocketFile {
    file: socket_file::SocketFile,
    is_owned: bool,
    /// Its name is the absolute path, which still holds after a change of directory.
    address: Address,
}

impl SocketFile {
    /// Takes charge of the file that was just made at the address's path.
    pub fn new(address: &Address) -> Result<Self> {
        Self::of(socket_file::SocketFile::new(&address.path())?, address)
    }

    fn of(file: socket_file::SocketFile, address: &Address) -> Result<Self> {
        let name = percent_encode(file.path().as_os_str().as_bytes(), NOT_IN_NAMES);
        Ok(Self { address: address.renamed(name)?, file, is_owned: true })
    }

    /// Watches a file that is left in place.
    pub fn borrowed(address: &Address) -> Result<Self> {
        let mut file = socket_file::SocketFile::new(&address.path())?;
        file.keep();
        Ok(Self { is_owned: false, ..Self::of(file, address)? })
    }

    pub fn is_owned(&self) -> bool {
        self.is_owned
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// The address with which to make the file again.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Whether the file was deleted. It fails if another has taken its place.
    pub fn is_missing(&self) -> Result<bool> {
        match self.file.status() {
            Status::Replaced => {
                Err(Error::new(ErrorKind::InUse, "this name's file was replaced by another")
                    .remedy("new senders reach that one; remove it, or choose another path"))
            }
            status => Ok(status == Status::Deleted),
        }
    }

    /// Leaves the file in place.
    pub fn keep(mut self) {
        self.file.keep();
    }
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
    let file = after_handover(|| {
        let bound = socket_file::bind(socket, &path, address.options.permissions());
        bound.map_err(|error| match error.errno {
            Errno::ADDRINUSE => Error::of(ErrorKind::InUse),
            Errno::EXIST => {
                Error::new(ErrorKind::InUse, "a file that is not a socket has this path")
                    .remedy("move it, or choose another path")
            }
            _ => error.into(),
        })
    })?;
    SocketFile::of(file, address).map(Some)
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
