//! Hands descriptors to a new program, and takes them up there.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::fstat;
use rustix::io::{FdFlags, fcntl_setfd};

use crate::error::{Doing, Result};
use crate::fd;

/// The environment variable that holds `NUMBER:INODE,NUMBER:INODE ADDRESS`. The inodes show when it
/// was passed on to a grandchild without its descriptors.
pub const VARIABLE: &str = "NEARWIRE_PARENT";

/// The value of [`VARIABLE`], if its descriptors were there when the program was loaded.
static INHERITED: OnceLock<String> = OnceLock::new();
static TAKEN: AtomicBool = AtomicBool::new(false);

/// Anyone can write the variable, so it may name a descriptor that the program opens for itself.
/// Before `main` there is no such descriptor, which is why the loader runs this.
#[used]
// SAFETY: the section holds pointers to C functions, and this one needs nothing set up but libc.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = note_inherited;

extern "C" fn note_inherited() {
    if let Some(value) = std::env::var(VARIABLE).ok().filter(|value| parse(value).is_some()) {
        let _ = INHERITED.set(value);
    }
}

/// Gives the value of [`VARIABLE`] for a new program, and the descriptors that it must inherit.
pub fn pass_to_child(address: &str, fds: Vec<OwnedFd>) -> Result<(String, Vec<OwnedFd>)> {
    let (mut entries, mut raised) = (Vec::new(), Vec::new());
    for fd in fds {
        // A standard stream's number would be overwritten when the child's streams are set up.
        let fd = fd::raise(fd).doing("duplicate a descriptor")?;
        let inode = fstat(&fd).doing("examine a descriptor")?.st_ino;
        entries.push(format!("{}:{inode}", fd.as_raw_fd()));
        raised.push(fd);
    }
    Ok((format!("{} {address}", entries.join(",")), raised))
}

/// Starts `command` so that it alone inherits what [`pass_to_child`] gave.
pub fn spawn(mut command: Command, value: String, fds: Vec<OwnedFd>) -> io::Result<Child> {
    command.env(VARIABLE, value);
    let keep_open = move || fds.iter().try_for_each(|fd| Ok(fcntl_setfd(fd, FdFlags::empty())?));
    // SAFETY: between fork and exec the closure only calls fcntl, and allocates nothing.
    unsafe { command.pre_exec(keep_open) };
    command.spawn()
}

/// Why [`take`] gave no descriptors.
#[derive(Debug)]
pub enum NotInherited {
    /// This process was not given any, or they have been closed since.
    Missing,
    /// An earlier call took them.
    Taken,
}

/// Takes the address and descriptors that [`spawn`] passed to this process. It works once.
pub fn take() -> Result<(String, Vec<OwnedFd>), NotInherited> {
    // A linker leaves out the parts of a static library that nothing refers to.
    std::hint::black_box(&AT_LOAD);
    let value = INHERITED.get().ok_or(NotInherited::Missing)?;
    if TAKEN.swap(true, Ordering::AcqRel) {
        return Err(NotInherited::Taken);
    }
    // Code in another language may have closed them since, or another copy of this library taken them.
    let Some((numbers, address)) = parse(value) else {
        TAKEN.store(false, Ordering::Release);
        return Err(NotInherited::Missing);
    };
    // SAFETY: each has been open since before any Rust code could own it, was left for this call,
    // and is taken only this once.
    let own = |number| unsafe { OwnedFd::from_raw_fd(number) };
    let fds: Vec<_> = numbers.into_iter().map(own).collect();
    for fd in &fds {
        // This fails only for a descriptor that is not open.
        fcntl_setfd(fd, FdFlags::CLOEXEC).map_err(|_| NotInherited::Missing)?;
    }
    Ok((address.into(), fds))
}

/// The descriptors and the address in a value of [`VARIABLE`], if each descriptor is as it says.
fn parse(value: &str) -> Option<(Vec<RawFd>, &str)> {
    let (list, address) = value.split_once(' ')?;
    let numbers: Vec<_> = list.split(',').map(inherited).collect::<Option<_>>()?;
    let is_valid = match numbers[..] {
        [_] => true,
        [first, second] => first != second,
        _ => false,
    };
    is_valid.then_some((numbers, address))
}

/// The number in `NUMBER:INODE`, if this process inherited that inode under that number.
fn inherited(entry: &str) -> Option<RawFd> {
    let (number, inode) = entry.split_once(':')?;
    let number = number.parse().ok().filter(|&number: &RawFd| number >= fd::LOWEST)?;
    // SAFETY: zeroes are a valid `stat`, the calls write no more than one, and both only fail for a
    // number that is not open.
    let (flags, found) = unsafe {
        let mut found: libc::stat = std::mem::zeroed();
        let is_open = libc::fstat(number, &raw mut found) == 0;
        (libc::fcntl(number, libc::F_GETFD), is_open.then_some(found)?)
    };
    // A descriptor that closes on exec cannot have come through one.
    (flags == 0 && found.st_ino.to_string() == inode).then_some(number)
}
