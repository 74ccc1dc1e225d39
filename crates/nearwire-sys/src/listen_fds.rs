//! The descriptors that a service manager passed to this process, as sd_listen_fds(3) describes.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, PoisonError};
use std::{env, io};

use rustix::io::{FdFlags, fcntl_setfd};

/// `SD_LISTEN_FDS_START`: the others follow it without a gap.
const FIRST: RawFd = 3;

/// The numbers that have yet to be taken, or what is wrong with `LISTEN_FDS`.
static PASSED: Mutex<Result<Range<RawFd>, String>> = Mutex::new(Ok(0..0));

/// The variable may count a descriptor that was not passed, and the program may then open one of
/// that number for itself. Before `main` it has opened none, which is why the loader runs this.
#[used]
// SAFETY: the section holds pointers to C functions, and this one needs nothing set up but libc.
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = note_passed;

extern "C" fn note_passed() {
    // With another process's id, the variables were meant for an ancestor.
    let meant_for = env::var("LISTEN_PID").ok().and_then(|pid| pid.parse().ok());
    if meant_for == Some(std::process::id())
        && let Some(count) = env::var_os("LISTEN_FDS")
    {
        *PASSED.lock().unwrap_or_else(PoisonError::into_inner) = numbers(&count.to_string_lossy());
    }
}

fn numbers(count: &str) -> Result<Range<RawFd>, String> {
    let parsed: u16 = count.parse().map_err(|_| format!("LISTEN_FDS is {count:?}, not a count"))?;
    let numbers = FIRST..FIRST + RawFd::from(parsed);
    match numbers.clone().find(|&number| !is_inherited(number)) {
        Some(missing) => {
            Err(format!("LISTEN_FDS is {count}, but descriptor {missing} is not open"))
        }
        None => Ok(numbers),
    }
}

/// A descriptor that closes on exec cannot have come through one.
fn is_inherited(number: RawFd) -> bool {
    // SAFETY: the call touches no memory, and fails for a number that is not open.
    unsafe { libc::fcntl(number, libc::F_GETFD) == 0 }
}

/// Takes the descriptors, in their order. No new program inherits them, and a second call gets none.
pub fn take() -> io::Result<Vec<OwnedFd>> {
    // A linker leaves out the parts of a static library that nothing refers to.
    std::hint::black_box(&AT_LOAD);
    let mut passed = PASSED.lock().unwrap_or_else(PoisonError::into_inner);
    let numbers = std::mem::replace(&mut *passed, Ok(0..0)).map_err(io::Error::other)?;
    // Code in another language may have closed one since, or taken it and marked it.
    let own = numbers.filter(|&number| is_inherited(number)).map(|number| {
        // SAFETY: it has been open since before any Rust code could own it, and is taken only once.
        let fd = unsafe { OwnedFd::from_raw_fd(number) };
        fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
        Ok(fd)
    });
    own.collect()
}
