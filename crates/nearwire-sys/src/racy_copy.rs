//! Copying shared memory that another process may be writing.
#![allow(unsafe_code)]

use std::ffi::c_void;

use crate::mapping::Mapping;

/// Fills `to` from `offset` in `from`, and panics if that range is not inside the mapping. If
/// another process writes the range meanwhile, the copy is a mix of old and new bytes.
#[inline]
pub fn copy_out(from: &Mapping, offset: usize, to: &mut [u8]) {
    static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        libc::memcpy;
    let source = from.at(offset, to.len());
    // SAFETY: both ranges are mapped, and no reference to the source is made. The volatile read
    // hides which function is called, so the compiler assumes nothing about the bytes. To the
    // processor, a racing write only makes some of them newer.
    unsafe { std::ptr::read_volatile(&MEMCPY)(to.as_mut_ptr().cast(), source.cast(), to.len()) };
}
