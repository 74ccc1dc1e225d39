//! Descriptors that a forked child does not keep.
//!
//! A child's copy of a socket would hold its parent's name, and keep the connection open after the
//! parent has closed it or died. So the child's fork handler puts a placeholder under each such
//! number. The number stays taken, because the child's copy of the handle will close it one day.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use crate::fork::install_handler;

/// The kernel's default ceiling (`fs.nr_open`). A child keeps descriptors with higher numbers.
const NUMBERS: usize = 1 << 20;
const PRIVATE: u8 = 1;

/// For each number: 0, or [`PRIVATE`] plus its count of passes. It takes no lock, since a fork can
/// come at any moment, and its pages cost nothing until they are written.
static STATES: [AtomicU8; NUMBERS] = [const { AtomicU8::new(0) }; NUMBERS];
/// One more than the highest number that was ever private.
static USED: AtomicUsize = AtomicUsize::new(0);
static HAS_HANDLER: AtomicBool = AtomicBool::new(false);

fn state(number: RawFd) -> Option<&'static AtomicU8> {
    STATES.get(usize::try_from(number).ok()?)
}

/// A descriptor that leads nowhere in a forked child, unless it has a [`Pass`].
#[derive(Debug)]
pub struct Private(OwnedFd);

impl From<OwnedFd> for Private {
    fn from(fd: OwnedFd) -> Self {
        // SAFETY: the handler uses only atomics and async-signal-safe calls, and a second run finds
        // nothing left to replace.
        unsafe { install_handler(&HAS_HANDLER, replace_all) };
        if let Some(state) = state(fd.as_raw_fd()) {
            USED.fetch_max(fd.as_raw_fd() as usize + 1, SeqCst);
            state.store(PRIVATE, SeqCst);
        }
        Self(fd)
    }
}

impl AsFd for Private {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        // Clear the state before the descriptor closes. Otherwise another file could get the number
        // while it still counts as private, and a forked child would lose that file.
        if let Some(state) = state(self.0.as_raw_fd()) {
            state.store(0, SeqCst);
        }
    }
}

/// While this exists, forked children keep a [`Private`] descriptor. Drop it before the descriptor,
/// or it may cancel a pass for the next descriptor that gets the same number.
#[derive(Debug)]
pub struct Pass(&'static AtomicU8);

impl Pass {
    /// `None` if the descriptor is not private, and so needs no pass.
    pub fn new(fd: BorrowedFd<'_>) -> Option<Self> {
        let state = state(fd.as_raw_fd())?;
        let add = |count: u8| count.checked_add(1).filter(|_| count >= PRIVATE);
        state.fetch_update(SeqCst, SeqCst, add).ok().map(|_| Self(state))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let _ = self.0.fetch_update(SeqCst, SeqCst, |count| (count > PRIVATE).then(|| count - 1));
    }
}

/// Puts a placeholder under every private number.
///
/// # Safety
///
/// The process must be a child that was just forked, and so has one thread.
unsafe extern "C" fn replace_all() {
    let is_private = |&number: &usize| STATES[number].load(SeqCst) == PRIVATE;
    let mut placeholder = None;
    for number in (0..USED.load(SeqCst)).filter(is_private).map(|number| number as RawFd) {
        // The child may later get this number for a file of its own, which its forks must keep.
        STATES[number as usize].store(0, SeqCst);
        // SAFETY: these calls are async-signal-safe, and take no memory but a constant path. The
        // number belongs to a `Private`, whose end refuses every call in a child, and it is open
        // again before any other code runs.
        unsafe {
            if let Some(placeholder) = placeholder {
                libc::dup3(placeholder, number, libc::O_CLOEXEC);
                continue;
            }
            let open = || libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
            let mut opened = open();
            if opened < 0 && crate::error::last_errno() == rustix::io::Errno::MFILE {
                // At the descriptor limit, free this number so that the placeholder can have it.
                libc::close(number);
                opened = open();
            }
            if opened < 0 {
                return;
            }
            if opened != number {
                libc::dup3(opened, number, libc::O_CLOEXEC);
                libc::close(opened);
            }
            placeholder = Some(number);
        }
    }
}
