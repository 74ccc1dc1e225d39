//! The two ends of a channel.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::null;

use nearwire::embed::Source;

use crate::arguments::{bytes, open_fd, required, slice, timeout};
use crate::batch::{nw_bytes, send_batch};
use crate::loan::{consume_if_sent, nw_loan};
use crate::message::{nw_message, return_message};
use crate::results::{clear, handle_from_end, return_handle, return_opened, return_value};
use crate::status::{Outcome, abort, close, guard, nw_status};

/// The sending end of a channel.
pub struct nw_sender {
    pub end: nearwire::Sender,
    address: CString,
}

handle_from_end!(nw_sender, nearwire::Sender);

/// The receiving end of a channel.
pub struct nw_receiver {
    pub end: nearwire::Receiver,
    address: CString,
}

handle_from_end!(nw_receiver, nearwire::Receiver);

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
        // SAFETY: the caller keeps its descriptors open during the call.
        let fds = numbers.iter().map(|&fd| unsafe { open_fd(fd, "fds") });
        let fds = fds.collect::<Outcome<Vec<_>>>()?;
        let sender = required(sender, "sender")?;
        Ok(sender.end.send_with_fds_within(tag, message, &fds, timeout(timeout_ns))?)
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
    let send = |messages: &[&[u8]], sent: &mut usize| {
        let end = &mut required(sender, "sender")?.end;
        Ok(end.send_batch_within(messages, sent, timeout(timeout_ns))?)
    };
    // SAFETY: the caller passes that many messages, each with its bytes.
    unsafe { send_batch(messages, count, sent, send) }
}

/// Lends `size` bytes to fill in place. It never waits.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_loan(
    sender: Option<&mut nw_sender>,
    size: usize,
    out: Option<&mut MaybeUninit<Option<Box<nw_loan>>>>,
) -> nw_status {
    return_handle(out, || Ok(nw_loan(required(sender, "sender")?.end.loan(size)?)))
}

/// Queues a loan, and makes `*loan` null. After a failure the caller still has it.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_send_loan(
    sender: Option<&mut nw_sender>,
    loan: Option<&mut Option<Box<nw_loan>>>,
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
        Ok(receiver.end.take(timeout(timeout_ns))?)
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
    close(receiver, |receiver| receiver.end.close())
}
