//! Shared memory without Nearwire, for floors and baselines.
#![allow(unsafe_code)]

use std::fs::File;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

/// A mapping that forks share. It lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Shared {
    base: *mut u8,
    len: usize,
}

// SAFETY: it gives out only raw pointers and atomics.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Shared {
    /// Maps `len` bytes of a file, or of zeroes.
    pub fn new(file: Option<&File>, len: usize) -> Result<Self> {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: with a null hint the kernel picks addresses that nothing else uses.
        let base = unsafe {
            match file {
                Some(file) => mmap(std::ptr::null_mut(), len, access, flags, file, 0),
                None => mmap_anonymous(std::ptr::null_mut(), len, access, flags),
            }
        };
        Ok(Self { base: base.context("cannot map shared memory")?.cast(), len })
    }

    /// A new counter that forks share.
    pub fn counter() -> Result<&'static AtomicU64> {
        // SAFETY: the word starts a page that is never unmapped, and nothing else points to it.
        Ok(unsafe { AtomicU64::from_ptr(Self::new(None, 8)?.base.cast()) })
    }

    #[inline]
    pub fn at(&self, offset: usize) -> *mut u8 {
        assert!(offset < self.len);
        self.base.wrapping_add(offset)
    }
}
