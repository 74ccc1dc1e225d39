//! Where in a page to put a buffer that a socket is read into.
//!
//! A socket's data lies at the start of the kernel's pages, and a large allocation starts 16 bytes
//! into one. AMD's Zen 3 copies four times slower to a place that is 1 to 31 bytes further into its
//! page than the source is. So such a buffer is padded, to start in the middle of a page.

/// The padding is always less than this.
pub const MAX_PADDING: usize = 4096;

/// The bytes from `start` to the next middle of a page.
#[inline]
pub fn padding(start: *const u8) -> usize {
    (MAX_PADDING / 2).wrapping_sub(start.addr()) % MAX_PADDING
}

/// Fills an empty buffer up to the middle of a page, and gives the length of that padding. The
/// buffer must have its capacity already, or it will move.
pub fn pad(buffer: &mut Vec<u8>) -> usize {
    buffer.resize(padding(buffer.as_ptr()), 0);
    buffer.len()
}
