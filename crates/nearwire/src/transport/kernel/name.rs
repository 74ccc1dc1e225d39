//! Claiming a name, waiting for its owner, and noticing that its file was deleted.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use nearwire_sys::lease::HANDOVER;
use nearwire_sys::socket_file::{SocketFile, Status};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::wait::deadline::Deadline;
use crate::wait::retry::{await_peer, retry};

/// How long the owner of a path sleeps before it looks whether its file is still there.
pub const NAME_CHECK: Duration = Duration::from_millis(500);
/// The bytes of a path that an address must escape.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b'?').add(b' ');

/// Repeats for a moment an attempt that gives `InUse`. The name's last owner may have closed, but a
/// child that it has just forked holds its names until that child first runs.
pub fn claim<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let mut refusal = Error::of(ErrorKind::InUse);
    let claimed = retry(&mut Deadline::In(HANDOVER), || match attempt() {
        Err(error) if error.kind() == ErrorKind::InUse => {
            refusal = error;
            Ok(None)
        }
        claimed => claimed.map(Some),
    });
    claimed?.ok_or(refusal)
}

/// Repeats `attempt` until it finds the name's owner, for up to `?connect_timeout`.
pub fn await_owner<T>(options: &Options, attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let found = await_peer(&mut Deadline::In(options.connect_timeout), attempt)?;
    found.ok_or_else(|| Error::not_found(options.connect_timeout))
}

/// The path of a Unix socket's name, or `None` for an abstract name, which starts with `@`.
pub fn socket_path(address: &Address) -> Option<PathBuf> {
    (!address.name().starts_with('@')).then(|| address.path())
}

pub fn path_is_taken_by_other_than(kind_of_file: &str) -> Error {
    Error::new(ErrorKind::InUse, format!("a file that is not a {kind_of_file} has this path"))
        .remedy("move it, or choose another path")
}

/// The file of a socket or a FIFO, with what it takes to create it again.
#[derive(Debug)]
pub struct NameFile {
    pub file: SocketFile,
    /// Its name is the absolute path, which still holds after a change of directory.
    address: Address,
    /// Whether the last attempt to create the file again failed.
    restore_failed: bool,
}

impl NameFile {
    pub fn new(file: SocketFile, address: &Address) -> Result<Self> {
        let name = percent_encode(file.path().as_os_str().as_bytes(), ESCAPED);
        Ok(Self { address: address.renamed(name)?, file, restore_failed: false })
    }

    /// If the file was deleted, gives what `open` makes of its address. It fails if another file has
    /// taken the path. Of several failures in a row, only the first is reported.
    pub fn restore<T>(
        &mut self,
        open: impl FnOnce(&mut Address) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let restored = match self.file.status() {
            Status::Present => Ok(None),
            Status::Deleted => open(&mut self.address.clone()),
            Status::Replaced => {
                Err(Error::new(ErrorKind::InUse, "this name's file was replaced by another")
                    .remedy("new senders reach that one; remove it, or choose another path"))
            }
        };
        let is_repeat = std::mem::replace(&mut self.restore_failed, restored.is_err());
        restored.or_else(|error| if is_repeat { Ok(None) } else { Err(error) })
    }
}
