//! Buffers whose size a peer or a user chose, so that running out of memory must be an error.

use nearwire_wire::units::format_size;

use crate::error::{Error, ErrorKind, Result};

/// Makes room for `len` more bytes.
pub fn reserve(bytes: &mut Vec<u8>, len: usize) -> Result<()> {
    let failed =
        |_| Error::new(ErrorKind::Exhausted, format!("cannot allocate {}", format_size(len)));
    bytes.try_reserve_exact(len).map_err(failed)
}

pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reserve(&mut bytes, len)?;
    bytes.resize(len, 0);
    Ok(bytes)
}
