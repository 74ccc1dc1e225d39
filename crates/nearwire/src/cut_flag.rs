//! Says that a stream of bytes was aborted, when its queue was too full for the mark.
//!
//! The flag is a bit of the queue's mode, which needs no room and outlives the writer. A reader that
//! finds the queue empty takes it for the mark, and the next writer sends the mark before its own
//! bytes. Only the queue's owner can change it.

use std::os::fd::AsFd;
use std::path::PathBuf;

use libc::c_int;
use rustix::fs::{Mode, chmod, stat};

use crate::sys::{self, sysv};

/// A System V queue keeps nine bits, and ignores those for execution.
const SYSV_BIT: u32 = 0o100;

#[derive(Debug)]
pub enum CutFlag {
    /// The sticky bit of this file.
    File(PathBuf),
    Sysv(c_int),
}

impl CutFlag {
    /// It works for as long as `file` is open.
    pub fn on(file: impl AsFd) -> Self {
        Self::File(sys::path_of(file))
    }

    pub fn is_set(&self) -> bool {
        match self {
            Self::File(path) => {
                stat(path).is_ok_and(|found| found.st_mode & Mode::SVTX.bits() != 0)
            }
            // Other programs often ask for mode 777, in which the bit means nothing.
            Self::Sysv(id) => sysv::status(*id).is_ok_and(|found| found.mode & 0o111 == SYSV_BIT),
        }
    }

    /// Says whether it could.
    pub fn set(&self, on: bool) -> bool {
        let change = |mode: u32, bit: u32| if on { mode | bit } else { mode & !bit };
        let changed = match self {
            Self::File(path) => stat(path).and_then(|found| {
                chmod(path, Mode::from_raw_mode(change(found.st_mode, Mode::SVTX.bits())))
            }),
            Self::Sysv(id) => {
                sysv::change(*id, |status| status.mode = change(status.mode, SYSV_BIT))
            }
        };
        changed.is_ok() && self.is_set() == on
    }
}
