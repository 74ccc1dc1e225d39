//! Bits of a file's mode that mean nothing to the kernel, used as flags between processes.

use std::os::fd::AsFd;

use rustix::fs::{Mode, fchmod, fstat};

/// The file's mode, or no bits if it cannot be read.
pub fn of(file: impl AsFd) -> Mode {
    fstat(file).map_or(Mode::empty(), |found| Mode::from_raw_mode(found.st_mode))
}

/// Whether all of `bits` are set.
pub fn has(file: impl AsFd, bits: Mode) -> bool {
    of(file).contains(bits)
}

/// Sets or clears `bits`, and says whether it could. Only the file's owner can.
pub fn set(file: impl AsFd, bits: Mode, on: bool) -> bool {
    let before = of(&file);
    let after = if on { before | bits } else { before - bits };
    before == after || fchmod(file, after).is_ok()
}
