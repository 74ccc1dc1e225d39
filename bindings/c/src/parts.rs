//! Reads the parts of a message. The ends have the calls that send them.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use nearwire::parts::Parts;

use crate::arguments::bytes;
use crate::batch::nw_bytes;
use crate::results::return_handle;
use crate::status::{free, nw_status};

/// The most parts in one message.
pub const NW_MAX_PARTS: usize = 65536;

const _: () = assert!(NW_MAX_PARTS == nearwire::parts::MOST_PARTS);

/// Says where the parts of a message lie. Once that message is freed, it can only be freed too.
pub struct nw_parts(Parts<'static>);

/// Finds the parts in the bytes of a message or a request, and copies none. Bytes that were not sent
/// as parts, or whose header is damaged, are NW_INVALID_DATA. Free the result with nw_parts_free.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_parts_read(
    data: *const c_void,
    size: usize,
    out: Option<&mut MaybeUninit<Option<Box<nw_parts>>>>,
) -> nw_status {
    return_handle(out, || {
        // SAFETY: the caller passes that many bytes, and keeps them while it uses the result.
        let message = unsafe { bytes(data, size) }?;
        Ok(nw_parts(Parts::read(message)?))
    })
}

/// How many parts there are. 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_parts_count(parts: Option<&nw_parts>) -> usize {
    parts.map_or(0, |parts| parts.0.len())
}

/// A part, which is aligned to 64 bytes and lasts as long as its message. Its data is null past the
/// last part, and for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_parts_get(parts: Option<&nw_parts>, index: usize) -> nw_bytes {
    nw_bytes::or_null(parts.and_then(|parts| parts.0.get(index)))
}

/// Frees what nw_parts_read gave. The parts themselves stay with their message.
#[unsafe(no_mangle)]
extern "C" fn nw_parts_free(parts: Option<Box<nw_parts>>) {
    free(parts);
}
