//! Which file an address means.
//!
//! A path is percent-decoded. But a user may have a queue stored under the undecoded name, such as
//! `jobs%20old`. That one is then opened, since a new, empty queue would hide its jobs.

use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::address::Address;
use crate::error::{Doing, Error, ErrorKind, Result};

/// The path is absolute, so that it means the same after a change of directory.
pub fn path(address: &Address) -> Result<PathBuf> {
    let (decoded, literal) = (address.path(), PathBuf::from(address.name()));
    let chosen =
        if decoded != literal && is_literal(&decoded, &literal)? { literal } else { decoded };
    std::path::absolute(chosen).doing("find the path")
}

fn is_literal(decoded: &Path, literal: &Path) -> Result<bool> {
    match (inode(decoded)?, inode(literal)?) {
        (Some(one), Some(other)) if one != other => {
            let cause =
                format!("the address could mean {decoded:?} or {literal:?}, and both exist");
            Err(Error::new(ErrorKind::InvalidAddress, cause)
                .remedy("move one of them away; in an address, %25 stands for a % in the name"))
        }
        (Some(_), _) => Ok(false),
        (None, Some(_)) => Ok(true),
        (None, None) => Ok(!has_directory(decoded) && has_directory(literal)),
    }
}

fn has_directory(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.as_os_str().is_empty() || parent.is_dir())
}

/// `None` only if it is certain that there is no such file.
fn inode(path: &Path) -> Result<Option<(u64, u64)>> {
    match rustix::fs::stat(path) {
        Ok(found) => Ok(Some((found.st_dev, found.st_ino))),
        // `INVAL` is for a path in which `%00` became a NUL.
        Err(Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG | Errno::INVAL) => Ok(None),
        Err(errno) => Err(Error::os(format_args!("look for {path:?}"), errno)),
    }
}
