//! Says that a stream of bytes was aborted, when its queue was too full for a message that says so.
//!
//! The flag is a bit of the queue's mode, which needs no room and outlives the writer. A reader that
//! finds the queue empty and the flag set reports the abort. The next writer first sends the message
//! that did not fit, and clears the flag. Only the queue's owner can change it.

use std::ffi::c_int;
use std::os::fd::AsFd;
use std::path::PathBuf;

use nearwire_sys::sysv;
use rustix::fs::{Mode, chmod, stat};

/// Others may execute, but not the owner or the group. It has no effect on any kind of queue, and
/// nobody asks for such a mode.
const FLAG: u32 = 0o001;
const EXECUTE: u32 = 0o111;

/// Where the flag is: in the mode of a file, or in that of a System V queue.
#[derive(Debug)]
pub enum AbortFlag {
    File(PathBuf),
    Sysv(c_int),
}

impl AbortFlag {
    /// It works for as long as `file` is open.
    pub fn on(file: impl AsFd) -> Self {
        Self::File(nearwire_sys::file::path_of(file))
    }

    pub fn is_set(&self) -> bool {
        let mode = match self {
            Self::File(path) => stat(path).map(|found| found.st_mode),
            Self::Sysv(id) => sysv::status(*id).map(|status| status.mode),
        };
        mode.is_ok_and(|mode| mode & EXECUTE == FLAG)
    }

    /// Sets or clears the flag, and says whether it could.
    pub fn set(&self, on: bool) -> bool {
        let change = |mode: u32| if on { mode | FLAG } else { mode & !FLAG };
        let changed = match self {
            Self::File(path) => {
                stat(path).and_then(|found| chmod(path, Mode::from_raw_mode(change(found.st_mode))))
            }
            Self::Sysv(id) => sysv::change(*id, |status| status.mode = change(status.mode)),
        };
        changed.is_ok() && self.is_set() == on
    }
}
