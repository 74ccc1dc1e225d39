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

/// Runs a call that sends a batch. `send` gets the messages, and counts those that it has sent.
///
/// # Safety
///
/// `messages` must be null or point to `count` items, each of which is valid for [`bytes`].
pub unsafe fn send_batch(
    messages: *const nw_bytes,
    count: usize,
    sent: Option<&mut MaybeUninit<usize>>,
    send: impl FnOnce(&[&[u8]], &mut usize) -> Outcome,
) -> nw_status {
    guard(|| {
        let mut unwanted = MaybeUninit::uninit();
        let sent = sent.unwrap_or(&mut unwanted).write(0);
        // SAFETY: the caller promises `count` items.
        let messages = unsafe { slice(messages, count, "messages") }?;
        // SAFETY: the caller promises that each item points to its bytes.
        let messages = messages.iter().map(|item| unsafe { bytes(item.data, item.size) });
        let messages = messages.collect::<Outcome<Vec<_>>>()?;
        send(&messages, sent)
    })
}
