//! Buffers whose size a peer or a user chose, so that running out of memory must be an error.

use nearwire_wire::units::format_size;

use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::LINE;

/// Makes room for `len` more bytes.
pub fn reserve(bytes: &mut Vec<u8>, len: usize) -> Result<()> {
    let failed =
        |_| Error::new(ErrorKind::Exhausted, format!("cannot allocate {}", format_size(len)));
    bytes.try_reserve_exact(len).map_err(failed)
}

/// How far from its start a buffer is first aligned to a cache line. That holds until it grows.
#[inline(always)]
pub fn padding(buffer: &[u8]) -> usize {
    buffer.as_ptr().addr().wrapping_neg() % LINE
}

/// A buffer that ends in `len` zeroes, and the aligned place where those start.
pub fn zeroed_aligned(len: usize) -> Result<(Vec<u8>, usize)> {
    let mut buffer = Vec::new();
    reserve(&mut buffer, len.saturating_add(LINE))?;
    let start = padding(&buffer);
    buffer.resize(start + len, 0);
    Ok((buffer, start))
}

pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reserve(&mut bytes, len)?;
    bytes.resize(len, 0);
    Ok(bytes)
}
