//! Batches, which senders and publishers share.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use nearwire::embed::Sink;

use crate::arguments::{bytes, slice, timeout};
use crate::status::{Outcome, guard, nw_status};

/// One message of a batch.
#[repr(C)]
pub struct nw_bytes {
    data: *const c_void,
    size: usize,
}

/// Runs a call that sends a batch. `end` is an error if the handle was null.
///
/// # Safety
///
/// `messages` must be null or point to `count` items, each of which is valid for [`bytes`].
pub unsafe fn send_batch(
    end: Outcome<&mut impl Sink>,
    messages: *const nw_bytes,
    count: usize,
    timeout_ns: i64,
    sent: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    guard(|| {
        let mut unwanted = MaybeUninit::uninit();
        let sent = sent.unwrap_or(&mut unwanted).write(0);
        // SAFETY: the caller promises `count` items.
        let messages = unsafe { slice(messages, count, "messages") }?;
        // SAFETY: the caller promises that each item points to its bytes.
        let messages = messages.iter().map(|item| unsafe { bytes(item.data, item.size) });
        let messages = messages.collect::<Outcome<Vec<_>>>()?;
        Ok(end?.put_batch(&messages, timeout(timeout_ns), sent)?)
    })
}
