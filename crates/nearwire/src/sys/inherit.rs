//! Hands descriptors to a new program, and takes them up there.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::fstat;
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

use crate::error::Doing;
use crate::{Error, ErrorKind, Result};

/// Holds `NUMBER:INODE,NUMBER:INODE ADDRESS`. The inodes unmask a variable that was passed down to
/// a grandchild without its descriptors.
pub const VARIABLE: &str = "NEARWIRE_PARENT";

static TAKEN: AtomicBool = AtomicBool::new(false);

/// Gives the value of [`VARIABLE`] for a new program, and the descriptors that it must inherit.
pub fn bequeath(address: &str, fds: Vec<OwnedFd>) -> Result<(String, Vec<OwnedFd>)> {
    // Numbers below 3 would be overwritten when the child's standard streams are set up.
    let fds = fds.into_iter().map(|fd| match fd.as_raw_fd() {
        0..3 => fcntl_dupfd_cloexec(&fd, 3).doing("duplicate a descriptor"),
        _ => Ok(fd),
    });
    let fds = fds.collect::<Result<Vec<_>>>()?;
    let mut list = Vec::new();
    for fd in &fds {
        list.push(format!(
            "{}:{}",
            fd.as_raw_fd(),
            fstat(fd).doing("examine a descriptor")?.st_ino
        ));
    }
    Ok((format!("{} {address}", list.join(",")), fds))
}

/// Starts `command` so that it alone inherits what [`bequeath`] gave.
pub fn spawn(mut command: Command, value: String, fds: Vec<OwnedFd>) -> Result<Child> {
    command.env(VARIABLE, value);
    let keep_open = move || fds.iter().try_for_each(|fd| Ok(fcntl_setfd(fd, FdFlags::empty())?));
    // SAFETY: between fork and exec the closure only calls fcntl, and allocates nothing.
    unsafe { command.pre_exec(keep_open) };
    let started = command.spawn();
    started.doing(format_args!("start {:?}", command.get_program()))
}

/// Takes the address and descriptors that [`spawn`] passed to this process. It works once.
pub fn take() -> Result<(String, Vec<OwnedFd>)> {
    let missing = || {
        Error::new(ErrorKind::NotFound, "this process has no channel from its parent")
            .remedy("start it with nearwire::spawn, through no program that closes descriptors")
    };
    let value = std::env::var(VARIABLE).map_err(|_| missing())?;
    let (list, address) = value.split_once(' ').ok_or_else(missing)?;
    if TAKEN.swap(true, Ordering::AcqRel) {
        return Err(Error::new(ErrorKind::InUse, "the channel to the parent was already taken")
            .remedy("call parent once, and keep its ends"));
    }
    let numbers: Option<Vec<RawFd>> = list.split(',').map(inherited).collect();
    let distinct =
        |numbers: &Vec<RawFd>| (1..numbers.len()).all(|i| !numbers[..i].contains(&numbers[i]));
    let Some(numbers) = numbers.filter(distinct) else {
        TAKEN.store(false, Ordering::Release);
        return Err(missing());
    };
    // SAFETY: each is open, is the very object that the parent left for this call, and is taken
    // only this once.
    let own = |number| unsafe { OwnedFd::from_raw_fd(number) };
    let fds: Vec<_> = numbers.into_iter().map(own).collect();
    for fd in &fds {
        fcntl_setfd(fd, FdFlags::CLOEXEC).doing("keep a descriptor from children")?;
    }
    Ok((address.into(), fds))
}

fn inherited(entry: &str) -> Option<RawFd> {
    let (number, inode) = entry.split_once(':')?;
    let number = number.parse().ok().filter(|&number: &RawFd| number > 2)?;
    // SAFETY: the number is used for one fstat, which at worst fails.
    let found = fstat(unsafe { BorrowedFd::borrow_raw(number) }).ok()?;
    (found.st_ino.to_string() == inode).then_some(number)
}
