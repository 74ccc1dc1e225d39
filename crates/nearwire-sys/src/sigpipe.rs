//! Writes to a pipe without ever raising SIGPIPE.
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::{Errno, ReadWriteFlags, pwritev2, writev};

/// The flag with which a write raises no SIGPIPE, since Linux 6.18.
const RWF_NOSIGNAL: ReadWriteFlags = ReadWriteFlags::from_bits_retain(0x100);

static FLAG_REFUSED: AtomicBool = AtomicBool::new(false);

/// Like `writev`, but a pipe without a reader only gives `EPIPE`.
pub fn write(pipe: BorrowedFd<'_>, parts: &[IoSlice<'_>]) -> Result<usize, Errno> {
    if !FLAG_REFUSED.load(Ordering::Relaxed) {
        // An offset of all ones stands for the current position, which is all that a pipe has.
        match pwritev2(pipe, parts, u64::MAX, RWF_NOSIGNAL) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::PERM) => {
                FLAG_REFUSED.store(true, Ordering::Relaxed);
            }
            written => return written,
        }
    }
    write_masked(pipe, parts)
}

/// Blocks the signal in this thread, writes, and takes back the signal that the write raised.
fn write_masked(pipe: BorrowedFd<'_>, parts: &[IoSlice<'_>]) -> Result<usize, Errno> {
    let mut sets = [MaybeUninit::<libc::sigset_t>::zeroed(); 3];
    let [only, before, pending] = sets.each_mut().map(MaybeUninit::as_mut_ptr);
    // SAFETY: the three sets are zeroed locals, and the thread's mask is put back before leaving.
    unsafe {
        libc::sigemptyset(only);
        libc::sigaddset(only, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, only, before);
        // A signal that was already pending is the program's own, and must stay.
        let was_pending = libc::sigismember(before, libc::SIGPIPE) == 1
            && libc::sigpending(pending) == 0
            && libc::sigismember(pending, libc::SIGPIPE) == 1;
        let written = writev(pipe, parts);
        // A reader that leaves in mid-write raises the signal too, and the count comes back short.
        if !was_pending && written != Ok(parts.iter().map(|part| part.len()).sum()) {
            let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            while libc::sigtimedwait(only, ptr::null_mut(), &at_once) < 0
                && crate::error::last_errno() == Errno::INTR
            {}
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, before, ptr::null_mut());
        written
    }
}
