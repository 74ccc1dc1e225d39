//! The two ends of a channel.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null;

use nearwire::embed::Source;

use crate::arguments::{bytes, open_fd, required, slice, timeout, writable};
use crate::batch::{CheckedBytes, checked, nw_bytes, send_batch};
use crate::loan::{consume_if_sent, nw_loan};
use crate::message::{nw_message, return_message};
use crate::pool;
use crate::results::{clear, handle_from_end, return_opened, return_pooled, return_value, to_c};
use crate::status::{Outcome, abort, close, guard, nw_status};

/// The sending end of a channel.
pub struct nw_sender {
    pub end: nearwire::Sender,
    address: CString,
}

handle_from_end!(nw_sender, nearwire::Sender, nw_loan);

/// The receiving end of a channel.
pub struct nw_receiver {
    /// The job that nw_receiver_recv_into last copied. It is kept here and not in `end`, so that
    /// nw_receiver_abort can leave it in its queue. Dropping it marks it done.
    copied_job: Option<nearwire::Message>,
    end: nearwire::Receiver,
    address: CString,
}

impl From<nearwire::Receiver> for nw_receiver {
    fn from(end: nearwire::Receiver) -> Self {
        Self { copied_job: None, address: to_c(end.address()), end }
    }
}

impl nw_receiver {
    /// The end, for a receive or a wait. The program has then finished with the last copied job.
    #[inline(always)]
    pub fn for_next(&mut self) -> &mut nearwire::Receiver {
        if self.copied_job.is_some() {
            self.copied_job = None;
        }
        &mut self.end
    }

    /// Like `for_next`, for a new owner.
    pub fn into_end(self) -> nearwire::Receiver {
        drop(self.copied_job);
        self.end
    }
}

/// Runs a call whose result is a sender and a receiver.
pub fn return_ends(
    sender: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
    receiver: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
    make: impl FnOnce() -> Outcome<(nearwire::Sender, nearwire::Receiver)>,
) -> nw_status {
    guard(|| {
        // Both are cleared before either is refused, so that neither is left unset after a failure.
        let sender = clear(sender, "sender");
        let receiver = clear(receiver, "receiver");
        let (sender, receiver) = (sender?, receiver?);
        let (tx, rx) = make()?;
        *sender = Some(Box::new(tx.into()));
        *receiver = Some(Box::new(rx.into()));
        Ok(())
    })
}

/// Opens a name that a receiver owns, or will own within 5 seconds (?connect_timeout).
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_sender_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { return_opened(address, out, |address| nearwire::Sender::open(address)) }
}

/// Queues a message, and waits while the channel is full. The tag is 0 if there is none.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_sender_send(
    sender: Option<&mut nw_sender>,
    data: *const c_void,
    size: usize,
    tag: u8,
    timeout_ns: i64,
) -> nw_status {
    guard(|| {
        // SAFETY: the caller passes that many bytes.
        let message = unsafe { bytes(data, size) }?;
        let sender = required(sender, "sender")?;
        Ok(sender.end.send_within(tag, message, timeout(timeout_ns))?)
    })
}

/// Queues a message with copies of up to NW_MAX_FDS open descriptors, for nw_message_take_fds. It
/// waits without a limit while the channel is full.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_sender_send_with_fds(
    sender: Option<&mut nw_sender>,
    data: *const c_void,
    size: usize,
    fds: *const c_int,
    count: usize,
) -> nw_status {
    const FOREVER: i64 = -1;
    // SAFETY: both calls ask the same of their caller.
    unsafe { nw_sender_send_with_fds_timeout(sender, data, size, fds, count, 0, FOREVER) }
}

/// Like nw_sender_send_with_fds, with a tag and a timeout.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_sender_send_with_fds_timeout(
    sender: Option<&mut nw_sender>,
    data: *const c_void,
    size: usize,
    fds: *const c_int,
    count: usize,
    tag: u8,
    timeout_ns: i64,
) -> nw_status {
    guard(|| {
        // SAFETY: the caller passes that many bytes.
        let message = unsafe { bytes(data, size) }?;
        // SAFETY: the caller passes that many descriptors.
        let numbers = unsafe { slice(fds, count, "fds") }?;
        for &number in numbers {
            // SAFETY: the caller keeps its descriptors open during the call.
            unsafe { open_fd(number, "fds") }?;
        }
        // SAFETY: a `BorrowedFd` has the layout of its number, and each of these is open.
        let fds = unsafe { slice(fds.cast::<BorrowedFd<'_>>(), count, "fds") }?;
        let sender = required(sender, "sender")?;
        Ok(sender.end.send_with_fds_within(tag, message, fds, timeout(timeout_ns))?)
    })
}

/// Queues several messages in order. If one is too large or null, none is sent.
///
/// With NW_FOREVER they go with as few system calls as the scheme allows. After a failure `*sent` is
/// then 0, although some may have gone. With a timeout they go one by one, and `*sent` says exactly
/// how many went. `sent` may be null.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_sender_send_batch(
    sender: Option<&mut nw_sender>,
    messages: *const nw_bytes,
    count: usize,
    timeout_ns: i64,
    sent: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    let send = |messages: &[CheckedBytes], sent: &mut usize| {
        let end = &mut required(sender, "sender")?.end;
        Ok(end.send_batch_within(messages, sent, timeout(timeout_ns))?)
    };
    // SAFETY: the caller passes that many messages, each with its bytes.
    unsafe { send_batch(messages, count, sent, send) }
}

/// Queues one message of up to NW_MAX_PARTS parts, for nw_parts_read. On shm:// each byte is copied
/// once, straight into shared memory.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_sender_send_parts(
    sender: Option<&mut nw_sender>,
    parts: *const nw_bytes,
    count: usize,
    tag: u8,
    timeout_ns: i64,
) -> nw_status {
    guard(|| {
        // SAFETY: the caller passes that many parts, each with its bytes.
        let parts = unsafe { checked(parts, count, "parts") }?;
        let sender = required(sender, "sender")?;
        Ok(sender.end.send_parts_within(tag, parts, timeout(timeout_ns))?)
    })
}

/// Lends `size` bytes to fill in place. It never waits.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_loan(
    sender: Option<&mut nw_sender>,
    size: usize,
    out: Option<&mut MaybeUninit<Option<pool::Box<nw_loan>>>>,
) -> nw_status {
    return_pooled(out, || Ok(nw_loan(required(sender, "sender")?.end.loan(size)?)))
}

/// Queues a loan, and makes `*loan` null. After a failure the caller still has it.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_send_loan(
    sender: Option<&mut nw_sender>,
    loan: Option<&mut Option<pool::Box<nw_loan>>>,
    tag: u8,
    timeout_ns: i64,
) -> nw_status {
    guard(|| {
        let end = &mut required(sender, "sender")?.end;
        consume_if_sent(loan, |loan| {
            loan.set_tag(tag);
            end.send_loan_within(loan, timeout(timeout_ns))
        })
    })
}

/// On a byte stream or with ?chunk, finishes the message that a timed send queued only in part.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_flush(sender: Option<&mut nw_sender>, timeout_ns: i64) -> nw_status {
    guard(|| {
        let sender = required(sender, "sender")?;
        Ok(sender.end.flush_within(timeout(timeout_ns))?)
    })
}

/// Waits until the receiver has taken every message.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_drain(sender: Option<&mut nw_sender>, timeout_ns: i64) -> nw_status {
    guard(|| {
        let tx = &mut required(sender, "sender")?.end;
        Ok(match timeout(timeout_ns) {
            Some(timeout) => tx.drain_timeout(timeout),
            None => tx.drain(),
        }?)
    })
}

/// The longest message that a sender can send. 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_max_message(sender: Option<&nw_sender>) -> usize {
    sender.map_or(0, |sender| sender.end.max_message())
}

/// The sender's address, until it is closed. Null for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_address(sender: Option<&nw_sender>) -> *const c_char {
    sender.map_or(null(), |sender| sender.address.as_ptr())
}

/// Closes cleanly, without waiting for the receiver to take the messages. It fails if one is known
/// to be lost and no earlier call said so. Either way the handle is freed.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_close(sender: Option<Box<nw_sender>>) -> nw_status {
    close(sender, |sender| sender.end.close())
}

/// Frees a sender that has failed. The receiver gets all that was sent, and then NW_PEER_LOST.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_abort(sender: Option<Box<nw_sender>>) {
    abort(sender, |sender| sender.end.abort());
}

/// Becomes the owner of a name, which any number of senders may open.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_receiver_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { return_opened(address, out, |address| nearwire::Receiver::open(address)) }
}

/// Waits for the next message. NW_PEER_LOST comes after the last message of a sender that died, and
/// NW_CLOSED when no sender is left.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_recv(
    receiver: Option<&mut nw_receiver>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<*mut nw_message>>,
) -> nw_status {
    return_message(out, || {
        let receiver = required(receiver, "receiver")?;
        Ok(receiver.for_next().take(timeout(timeout_ns))?)
    })
}

/// Like nw_receiver_recv, but copies the message to the start of `buffer`, which has `size` bytes,
/// and gives its length. Its tag is not shown, and descriptors that came with it are closed. A
/// message that does not fit is NW_TOO_LARGE, and stays for the next receive.
///
/// On shm:// this is the quickest way to a copy of a large message, because it starts while the
/// sender is still writing. So it may also overwrite the rest of `buffer`, even if it fails.
///
/// A job from file:// is done at the next receive, wait or close. After nw_receiver_abort it stays.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_receiver_recv_into(
    receiver: Option<&mut nw_receiver>,
    buffer: *mut c_void,
    size: usize,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    return_value(out, || {
        // SAFETY: the caller passes that many writable bytes.
        let buffer = unsafe { writable(buffer, size) }?;
        let receiver = required(receiver, "receiver")?;
        let message = receiver.for_next().take_into(buffer, timeout(timeout_ns))?;
        let len = message.len();
        if message.awaits_ack() {
            receiver.copied_job = Some(message);
        }
        Ok(len)
    })
}

/// Whether a receive with a timeout of 0 is worth trying, for a loop that polls. It makes no system
/// call, and only on shm:// can it say no. For a null handle it says yes, so that the receive
/// reports the mistake.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_may_be_ready(receiver: Option<&mut nw_receiver>) -> bool {
    receiver.is_none_or(|receiver| receiver.end.may_be_ready())
}

/// How many senders were connected during the last call. It is 0 on a scheme without connections,
/// and for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_senders(receiver: Option<&nw_receiver>) -> usize {
    receiver.map_or(0, |receiver| receiver.end.senders())
}

/// A descriptor for an event loop. It is readable until a receive with a timeout of 0 gives
/// NW_TIMED_OUT, and again when that may have changed. The receiver closes it.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_descriptor(
    receiver: Option<&mut nw_receiver>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> nw_status {
    return_value(out, || Ok(required(receiver, "receiver")?.end.descriptor()?.as_raw_fd()))
}

/// The receiver's address, until it is closed. For port 0, it has the real port. Null for a null
/// handle.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_address(receiver: Option<&nw_receiver>) -> *const c_char {
    receiver.map_or(null(), |receiver| receiver.address.as_ptr())
}

/// Closes a receiver. It fails if that loses messages whose sender cannot be told. Either way the
/// handle is freed.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_close(receiver: Option<Box<nw_receiver>>) -> nw_status {
    close(receiver, |receiver| {
        // The job is acknowledged before the close lets the next receiver in.
        let acked = receiver.copied_job.map_or(Ok(()), |job| job.ack());
        match acked {
            // In a forked child the job is the parent's to settle.
            Err(error) if error.kind() == nearwire::ErrorKind::Forked => receiver.end.close(),
            acked => acked.and(receiver.end.close()),
        }
    })
}

/// Frees a receiver whose work has failed. A job from file:// that its last nw_receiver_recv_into
/// copied stays in the queue. Otherwise it is a close that reports nothing.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_abort(receiver: Option<Box<nw_receiver>>) {
    abort(receiver, |receiver| {
        if let Some(job) = &receiver.copied_job {
            // A job that cannot be settled stays in its queue all the same.
            let _ = job.nack();
        }
    });
}
