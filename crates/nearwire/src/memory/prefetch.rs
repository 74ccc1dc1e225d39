//! A hint that fetches a cache line before it is needed. On other processors than x86-64 it does nothing.
#![allow(unsafe_code)]

/// The line of `byte` will soon be written. The address need not be valid.
#[inline(always)]
pub fn to_write(#[allow(unused)] byte: *const u8) {
    // SAFETY: a prefetch changes no memory and cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) byte, options(nostack, preserves_flags, readonly))
    }
}
