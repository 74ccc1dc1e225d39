//! A file's pages in memory: reading only those, having the next write to them noticed, and making
//! them huge.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::error::last_errno;
use crate::mapping::Mapping;

/// Replaces `bytes` with up to `len` from `offset`, without waiting for a disk. It gets fewer, or
/// `EAGAIN`, if some are not in memory, and `EOPNOTSUPP` on a file system that cannot tell.
pub fn read(file: impl AsFd, offset: u64, len: usize, bytes: &mut Vec<u8>) -> Result<(), Errno> {
    bytes.clear();
    bytes.reserve_exact(len);
    let space = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: len };
    // The kernel takes the offset as two words, of which a 64-bit one ignores the second.
    let (low, high) = (offset as libc::c_ulong, (offset >> 32) as libc::c_ulong);
    let (fd, count) = (file.as_fd().as_raw_fd(), 1 as libc::c_ulong);
    // SAFETY: the one `iovec` is the vector's spare room.
    let filled = unsafe {
        libc::syscall(libc::SYS_preadv2, fd, &raw const space, count, low, high, libc::RWF_NOWAIT)
    };
    let filled = usize::try_from(filled).map_err(|_| last_errno())?;
    // SAFETY: the kernel has filled that many bytes, and no more than `len`.
    unsafe { bytes.set_len(filled) };
    Ok(())
}

/// Starts to write the file's changed pages to its disk. That makes them read-only in every
/// mapping, so the next write through one faults, and sets the file's times.
pub fn start_writeback(file: impl AsFd) -> Result<(), Errno> {
    // A page that is on its way to the disk already would be skipped, so wait for those first.
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: the call takes no pointer. A length of 0 stands for the whole file.
    match unsafe { libc::sync_file_range(file.as_fd().as_raw_fd(), 0, 0, flags) } {
        0 => Ok(()),
        _ => Err(last_errno()),
    }
}

/// Moves each whole 2 MiB of the first `len` bytes of a memory file into a huge page. It needs Linux
/// 6.1, but not that huge pages are switched on for such files.
pub fn use_huge_pages(file: impl AsFd, len: usize) -> Result<(), Errno> {
    const HUGE: usize = 2 << 20;
    const MADV_COLLAPSE: libc::c_int = 25;
    let len = len - len % HUGE;
    if len == 0 {
        return Ok(());
    }
    // The advice works on a mapping, which must start at a multiple of the size.
    let room = Mapping::private(len + HUGE)?;
    let start = room.at(room.at(0, 0).addr().wrapping_neg() % HUGE, len).cast();
    // SAFETY: the range lies within `room`, which nothing else uses, and which unmaps it.
    unsafe { mmap(start, len, ProtFlags::READ, MapFlags::SHARED | MapFlags::FIXED, file, 0) }?;
    // SAFETY: the advice changes no byte.
    match unsafe { libc::madvise(start, len, MADV_COLLAPSE) } {
        0 => Ok(()),
        _ => Err(last_errno()),
    }
}
