//! Batches, which senders and publishers share.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use crate::arguments::{bytes, slice};
use crate::status::{Outcome, guard, nw_status};

/// One message of a batch.
#[repr(C)]
pub struct nw_bytes {
    data: *const c_void,
    size: usize,
}

/// A message of a batch that [`bytes`] has accepted. Only [`send_batch`] makes these.
#[repr(transparent)]
pub struct CheckedBytes(nw_bytes);

impl AsRef<[u8]> for CheckedBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the caller of `send_batch` promises these bytes for as long as the batch is lent.
        unsafe { bytes(self.0.data, self.0.size) }.unwrap_or_default()
    }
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
        // SAFETY: the caller promises `count` items, and `CheckedBytes` has their layout.
        let messages = unsafe { slice(messages.cast::<CheckedBytes>(), count, "messages") }?;
        for CheckedBytes(item) in messages {
            // SAFETY: the caller promises that each item points to its bytes.
            unsafe { bytes(item.data, item.size) }?;
        }
        send(messages, sent)
    })
}
