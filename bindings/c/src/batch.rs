//! Lists of bytes: the messages of a batch, and the parts of a message.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null;

use crate::arguments::{bytes, slice};
use crate::status::{Outcome, guard, nw_status};

/// Some bytes, such as one message of a batch or one part of a message.
#[repr(C)]
pub struct nw_bytes {
    data: *const c_void,
    size: usize,
}

impl nw_bytes {
    /// Points to `bytes`, or is null if there are none.
    pub fn or_null(bytes: Option<&[u8]>) -> Self {
        let to_c = |bytes: &[u8]| Self { data: bytes.as_ptr().cast(), size: bytes.len() };
        bytes.map_or(Self { data: null(), size: 0 }, to_c)
    }
}

/// An item of a list that [`bytes`] has accepted. Only [`checked`] makes these.
#[repr(transparent)]
pub struct CheckedBytes(nw_bytes);

impl AsRef<[u8]> for CheckedBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the caller of `checked` promises these bytes for as long as the list is lent.
        unsafe { bytes(self.0.data, self.0.size) }.unwrap_or_default()
    }
}

/// Refuses a list that is null, or that has a null item.
///
/// # Safety
///
/// `items` must be null or point to `count` items, each of which is valid for [`bytes`].
#[inline]
pub unsafe fn checked<'a>(
    items: *const nw_bytes,
    count: usize,
    name: &'static str,
) -> Outcome<&'a [CheckedBytes]> {
    // SAFETY: the caller promises `count` items, and `CheckedBytes` has their layout.
    let items = unsafe { slice(items.cast::<CheckedBytes>(), count, name) }?;
    for CheckedBytes(item) in items {
        // SAFETY: the caller promises that each item points to its bytes.
        unsafe { bytes(item.data, item.size) }?;
    }
    Ok(items)
}

/// Runs a call that sends a batch. `send` gets the messages, and counts those that it has sent.
///
/// # Safety
///
/// `messages` must be null or point to `count` items, each of which is valid for [`bytes`].
pub unsafe fn send_batch(
    messages: *const nw_bytes,
    count: usize,
    sent: Option<&mut MaybeUninit<usize>>,
    send: impl FnOnce(&[CheckedBytes], &mut usize) -> Outcome,
) -> nw_status {
    guard(|| {
        let mut unwanted = MaybeUninit::uninit();
        let sent = sent.unwrap_or(&mut unwanted).write(0);
        // SAFETY: this function asks of its caller what `checked` does.
        let messages = unsafe { checked(messages, count, "messages") }?;
        send(messages, sent)
    })
}
