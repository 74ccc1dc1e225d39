//! An owned memory mapping.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering};

use nearwire_wire::units::format_size;
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{
    Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags, madvise, mmap, mmap_anonymous,
    mprotect, mremap_fixed, munmap,
};
use rustix::param::page_size;

use crate::error::{Error, Result};

/// A range of mapped memory, which is unmapped when this is dropped.
#[derive(Debug)]
pub struct Mapping {
    base: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type gives out only a raw pointer to it.
unsafe impl Send for Mapping {}
// SAFETY: the fields never change, and whoever uses the raw pointer answers for that access.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `len` bytes of `file`, or without one, zeroed memory that forks share.
    pub fn new(file: Option<BorrowedFd<'_>>, len: usize, writable: bool) -> Result<Self> {
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: with a null hint the kernel picks addresses that nothing else uses.
        let base = unsafe {
            match file {
                Some(file) => mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0),
                None => mmap_anonymous(ptr::null_mut(), len, access, MapFlags::SHARED),
            }
        };
        let base = base.map_err(|errno| Error::os(format!("map {}", format_size(len)), errno))?;
        Ok(Self { base: base.cast(), len })
    }

    /// Zeroed memory of this process alone. A page costs nothing until it is written.
    pub fn private(len: usize) -> Result<Self, Errno> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: with a null hint the kernel picks addresses that nothing else uses.
        let base = unsafe { mmap_anonymous(ptr::null_mut(), len, access, flags) }?;
        // SAFETY: the advice changes no byte. Without it, one byte could cost 2 MiB.
        let _ = unsafe { madvise(base, len, Advice::LinuxNoHugepage) };
        Ok(Self { base: base.cast(), len })
    }

    /// A writable view of `range` of a file, and where the range starts in it. A page becomes this
    /// process's own copy when it is first written, and until then shows the file.
    pub fn copy_on_write(
        file: BorrowedFd<'_>,
        range: Range<usize>,
    ) -> Result<(Self, usize), Errno> {
        let start = range.start % page_size();
        let (offset, len) = ((range.start - start) as u64, start + range.len());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: with a null hint the kernel picks addresses that nothing else uses.
        let base = unsafe { mmap(ptr::null_mut(), len, access, flags, file, offset) }?;
        Ok((Self { base: base.cast(), len }, start))
    }

    /// Copies each page of a [`copy_on_write`](Self::copy_on_write) mapping, so that it no longer
    /// changes with its file.
    pub fn copy_pages(&self) {
        if self.populate(0..self.len) != Err(Errno::INVAL) {
            return;
        }
        // Before Linux 5.14 it takes a write, which must not undo one by another thread.
        for offset in (0..self.len).step_by(page_size()) {
            // SAFETY: the byte is mapped, and keeps its value.
            let byte = unsafe { AtomicU8::from_ptr(self.at(offset, 1)) };
            byte.fetch_add(std::hint::black_box(0), Ordering::Relaxed);
        }
    }

    /// Its length in bytes, which is never 0.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes at `offset`. Like indexing a slice, it panics if they do not lie
    /// inside the mapping.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.base.wrapping_add(offset)
    }

    /// Frees the whole pages inside `range` of a shared mapping, in every process that maps them.
    ///
    /// # Safety
    ///
    /// They turn to zeroes, so no reference may point into the range.
    pub unsafe fn free_shared(&self, range: Range<usize>) {
        // SAFETY: the caller promises that no reference points into the range.
        unsafe { self.advise_inside(range, Advice::LinuxRemove) }
    }

    /// Like [`free_shared`](Self::free_shared), for a private mapping.
    ///
    /// # Safety
    ///
    /// The pages turn to zeroes, so no reference may point into the range.
    pub unsafe fn free_private(&self, range: Range<usize>) {
        // SAFETY: the caller promises that no reference points into the range.
        unsafe { self.advise_inside(range, Advice::LinuxDontNeed) }
    }

    /// # Safety
    ///
    /// `advice` may discard the pages, so no reference may point into the range.
    unsafe fn advise_inside(&self, range: Range<usize>, advice: Advice) {
        let start = range.start.next_multiple_of(page_size());
        let end = range.end - range.end % page_size();
        if start < end {
            // SAFETY: the pages are this mapping's own, and the caller has no use for their bytes.
            let _ = unsafe { madvise(self.at(start, end - start).cast(), end - start, advice) };
        }
    }

    /// Gives `range` real pages now, so that a lack of memory is an error and not a SIGBUS later.
    /// Before Linux 5.14 it always fails, even for an empty range.
    pub fn populate(&self, range: Range<usize>) -> Result<(), Errno> {
        let start = range.start - range.start % page_size();
        let len = range.end.saturating_sub(start);
        let first = self.at(start, len);
        // SAFETY: the pages are this mapping's own, and the advice changes no byte.
        retry_on_intr(|| unsafe { madvise(first.cast(), len, Advice::LinuxPopulateWrite) })
    }

    /// Takes the page faults of the first `len` bytes now, or of all if there are fewer.
    pub fn touch(&self, len: usize) {
        let len = len.min(self.len);
        // That fails on a read-only mapping and on an old kernel. There a read maps each page.
        if self.populate(0..len).is_err() {
            // SAFETY: the byte is mapped, and its value is not used.
            let read = |offset| _ = unsafe { self.at(offset, 1).read_volatile() };
            (0..len).step_by(page_size()).for_each(read);
        }
    }

    /// Puts the pages of `other` in the place of this mapping's, read-only and in one step. It gives
    /// `other` back if the kernel refuses.
    ///
    /// # Safety
    ///
    /// Wherever a reference points into this mapping, `other` must have the same bytes.
    pub unsafe fn replace(&self, other: Self) -> Result<(), Self> {
        assert_eq!(self.len, other.len);
        let (from, to) = (other.base.cast(), self.base.cast());
        // SAFETY: both ranges are whole mappings of ours, and `other` is not used again.
        unsafe {
            if mremap_fixed(from, self.len, self.len, MremapFlags::MAYMOVE, to).is_err() {
                return Err(other);
            }
            std::mem::forget(other);
            let _ = mprotect(to, self.len, MprotectFlags::READ);
        }
        Ok(())
    }

    /// Makes every access fault.
    ///
    /// # Safety
    ///
    /// A fault must be the right outcome for whatever still points into the mapping.
    pub unsafe fn forbid(&self) {
        // SAFETY: the range is this mapping's own.
        let _ = unsafe { mprotect(self.base.cast(), self.len, MprotectFlags::empty()) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own, and whatever points into it keeps it alive.
        let _ = unsafe { munmap(self.base.cast(), self.len) };
    }
}
