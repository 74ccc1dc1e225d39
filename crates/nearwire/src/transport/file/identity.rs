//! Asks the kernel whether an open queue still has its name and its length.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{Stat, fstat, stat};
use rustix::io::Errno;

use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::peer::Source;

/// The file as it was opened.
#[derive(Debug)]
pub struct FileIdentity {
    /// An unnamed queue has none.
    pub path: Option<PathBuf>,
    pub stat: Stat,
    /// Whether only this user could write to the file, at every check so far.
    is_private: AtomicBool,
}

fn is_private(file: &Stat) -> bool {
    Source::writers_of(file.st_uid, file.st_mode).is_trusted
}

impl FileIdentity {
    pub fn new(path: Option<PathBuf>, stat: Stat) -> Self {
        Self { path, is_private: is_private(&stat).into(), stat }
    }

    /// Whoever can have sent the jobs in the file.
    #[inline]
    pub fn writers(&self) -> Source {
        Source { is_trusted: self.is_private.load(Relaxed), ..Source::default() }
    }
    /// Says whether the path still leads to the file, usually with one system call. It fails with
    /// `Corrupt` if the file has become shorter, so that its mapping must not be touched.
    pub fn check(&self, file: &OwnedFd) -> Result<bool> {
        let inode = |file: &Stat| (file.st_dev, file.st_ino);
        let (found, has_name) = match self.path.as_ref().map(stat) {
            Some(Ok(found)) if inode(&found) == inode(&self.stat) => (Ok(found), true),
            Some(Ok(_) | Err(Errno::NOENT | Errno::NOTDIR)) => (fstat(file), false),
            // A process that has given up its rights may be unable to follow the path.
            Some(Err(_)) => {
                let found = fstat(file);
                (found, found.is_ok_and(|found| found.st_nlink > 0))
            }
            None => (fstat(file), true),
        };
        let found = found.doing("examine the queue")?;
        if (found.st_uid, found.st_mode) != (self.stat.st_uid, self.stat.st_mode) {
            self.is_private.fetch_and(is_private(&found), Relaxed);
        }
        let len = found.st_size;
        if len < self.stat.st_size {
            let how = format!("truncated from {} to {len} bytes", self.stat.st_size);
            return Err(lost(ErrorKind::Corrupt, &how));
        }
        Ok(has_name)
    }

    /// Says what became of the name.
    #[cold]
    pub fn lost_name_error(&self, file: &OwnedFd) -> Error {
        let is_linked = fstat(file).is_ok_and(|found| found.st_nlink > 0);
        let has_successor = self.path.as_ref().is_some_and(|path| path.exists());
        let how = match (is_linked, has_successor) {
            (true, _) => "moved away",
            (false, true) => "replaced",
            (false, false) => "deleted",
        };
        lost(ErrorKind::NotFound, how)
    }
}

#[cold]
pub fn overwritten() -> Error {
    lost(ErrorKind::Corrupt, "overwritten")
}

fn lost(kind: ErrorKind, how: &str) -> Error {
    Error::new(kind, format!("the queue's file was {how} while it was open"))
        .remedy("open the address again; the jobs that were in that file may have to be sent again")
}
