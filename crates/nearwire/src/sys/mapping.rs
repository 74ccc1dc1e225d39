//! An owned, shared memory mapping.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::ptr;

use nearwire_wire::units::format_size;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::{Error, Result};

#[derive(Debug)]
pub struct Mapping {
    base: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type gives out only a raw pointer to it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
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

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of `len` bytes at `offset`, which must lie inside the mapping.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.base.wrapping_add(offset)
    }

    /// Frees the pages in every process that maps them. Nothing may point into the mapping.
    pub fn discard(&self) {
        // SAFETY: the range is this mapping's own, and stays mapped; it only reads as zeroes.
        let _ = unsafe { madvise(self.base.cast(), self.len, Advice::LinuxRemove) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own, and whatever points into it keeps it alive.
        let _ = unsafe { munmap(self.base.cast(), self.len) };
    }
}
