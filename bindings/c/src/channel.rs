//! Channels with a name: one way, or both.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null;

use nearwire::embed::{Sink, Source};

use crate::arguments::{
    bytes, descriptor, give, given, items, open, place, tell, text, timeout, to_c,
};
use crate::message::{deliver, nw_loan, nw_message, spend};
use crate::status::{Failure, Outcome, abort, close, guard, nw_status};

/// The sending end of a channel.
pub struct nw_sender(pub nearwire::Sender);

/// The receiving end of a channel.
pub struct nw_receiver(pub nearwire::Receiver, CString);

/// The owner of a name that others connect to.
pub struct nw_listener(nearwire::Listener, CString);

impl From<nearwire::Receiver> for nw_receiver {
    fn from(rx: nearwire::Receiver) -> Self {
        let address = to_c(rx.address());
        Self(rx, address)
    }
}

pub fn give_pair(
    sender: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
    receiver: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
    make: impl FnOnce() -> Outcome<(nearwire::Sender, nearwire::Receiver)>,
) -> nw_status {
    guard(|| {
        let (sender, receiver) = (place(sender, "sender"), place(receiver, "receiver"));
        let (sender, receiver, (tx, rx)) = (sender?, receiver?, make()?);
        (*sender, *receiver) = (Some(Box::new(nw_sender(tx))), Some(Box::new(rx.into())));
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
    unsafe { open(address, out, |address| nearwire::Sender::open(address).map(nw_sender)) }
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
        Ok(given(sender, "sender")?.0.put(tag, message, timeout(timeout_ns))?)
    })
}

/// Queues a message with copies of up to NW_MAX_FDS open descriptors.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_sender_send_with_fds(
    sender: Option<&mut nw_sender>,
    data: *const c_void,
    size: usize,
    fds: *const c_int,
    count: usize,
) -> nw_status {
    guard(|| {
        // SAFETY: the caller passes that many bytes and descriptors.
        let (message, fds) = unsafe { (bytes(data, size)?, items(fds, count, "fds")?) };
        // SAFETY: the call only looks, and what is open stays so while this one lasts.
        let borrow = |&fd| unsafe {
            (libc::fcntl(fd, libc::F_GETFD) >= 0).then(|| BorrowedFd::borrow_raw(fd))
        };
        let fds: Option<Vec<_>> = fds.iter().map(borrow).collect();
        let fds = fds.ok_or(Failure::Argument("fds", "has a descriptor that is not open"))?;
        Ok(given(sender, "sender")?.0.send_with_fds(message, &fds)?)
    })
}

/// Lends `size` bytes to fill in place. It never waits.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_loan(
    sender: Option<&mut nw_sender>,
    size: usize,
    out: Option<&mut MaybeUninit<Option<Box<nw_loan>>>>,
) -> nw_status {
    give(out, || Ok(nw_loan(given(sender, "sender")?.0.loan(size)?)))
}

/// Queues a loan, and makes `*loan` null. After a failure the caller still has it.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_send_loan(
    sender: Option<&mut nw_sender>,
    loan: Option<&mut Option<Box<nw_loan>>>,
    tag: u8,
    timeout_ns: i64,
) -> nw_status {
    guard(|| put_loan(&mut given(sender, "sender")?.0, loan, tag, timeout_ns))
}

pub fn put_loan(
    end: &mut impl Sink,
    loan: Option<&mut Option<Box<nw_loan>>>,
    tag: u8,
    timeout_ns: i64,
) -> Outcome {
    spend(loan, |loan| {
        loan.set_tag(tag);
        Ok(end.put_loan(loan, timeout(timeout_ns))?)
    })
}

/// On a byte stream or with ?chunk, finishes the message that a timed send queued only in part.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_flush(sender: Option<&mut nw_sender>, timeout_ns: i64) -> nw_status {
    guard(|| Ok(given(sender, "sender")?.0.flush_within(timeout(timeout_ns))?))
}

/// Waits until the receiver has taken every message.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_drain(sender: Option<&mut nw_sender>, timeout_ns: i64) -> nw_status {
    guard(|| {
        let tx = &mut given(sender, "sender")?.0;
        Ok(match timeout(timeout_ns) {
            Some(timeout) => tx.drain_timeout(timeout),
            None => tx.drain(),
        }?)
    })
}

/// The longest message that a sender can send. 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_max_message(sender: Option<&nw_sender>) -> usize {
    sender.map_or(0, |sender| sender.0.max_message())
}

/// Closes cleanly, without waiting for the receiver to take the messages. It fails if one is known
/// to be lost and no earlier call said so. Either way the handle is freed.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_close(sender: Option<Box<nw_sender>>) -> nw_status {
    close(sender, |sender| sender.0.close())
}

/// Frees a sender that has failed. The receiver gets all that was sent, and then NW_PEER_LOST.
#[unsafe(no_mangle)]
extern "C" fn nw_sender_abort(sender: Option<Box<nw_sender>>) {
    abort(sender, |sender| sender.0.abort());
}

/// Becomes the owner of a name, which any number of senders may open.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_receiver_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { open(address, out, |address| nearwire::Receiver::open(address).map(Into::into)) }
}

/// Waits for the next message. NW_PEER_LOST comes after the last message of a sender that died, and
/// NW_CLOSED when no sender is left.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_recv(
    receiver: Option<&mut nw_receiver>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<*mut nw_message>>,
) -> nw_status {
    deliver(out, || Ok(given(receiver, "receiver")?.0.take(timeout(timeout_ns))?))
}

/// A descriptor for an event loop. It is readable until a receive with a timeout of 0 gives
/// NW_TIMED_OUT, and again when that may have changed. The receiver closes it.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_descriptor(
    receiver: Option<&mut nw_receiver>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> nw_status {
    tell(out, || descriptor(&mut given(receiver, "receiver")?.0))
}

/// The receiver's address. For port 0, it has the real port. Null for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_address(receiver: Option<&nw_receiver>) -> *const c_char {
    receiver.map_or(null(), |receiver| receiver.1.as_ptr())
}

/// It fails if that loses messages whose sender cannot be told. Either way the handle is freed.
#[unsafe(no_mangle)]
extern "C" fn nw_receiver_close(receiver: Option<Box<nw_receiver>>) -> nw_status {
    close(receiver, |receiver| receiver.0.close())
}

/// Becomes the owner of a name that others connect to, on shm, unix, seqpacket or tcp.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_listen(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_listener>>>>,
) -> nw_status {
    let listen = |address: &str| {
        let listener = nearwire::listen(address)?;
        let address = to_c(listener.address());
        Ok(nw_listener(listener, address))
    };
    // SAFETY: the caller passes a string.
    unsafe { open(address, out, listen) }
}

/// Waits for the next connection.
#[unsafe(no_mangle)]
extern "C" fn nw_listener_accept(
    listener: Option<&mut nw_listener>,
    timeout_ns: i64,
    sender: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
    receiver: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    give_pair(sender, receiver, || Ok(given(listener, "listener")?.0.take(timeout(timeout_ns))?))
}

/// As nw_receiver_descriptor.
#[unsafe(no_mangle)]
extern "C" fn nw_listener_descriptor(
    listener: Option<&mut nw_listener>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> nw_status {
    tell(out, || descriptor(&mut given(listener, "listener")?.0))
}

/// As nw_receiver_address.
#[unsafe(no_mangle)]
extern "C" fn nw_listener_address(listener: Option<&nw_listener>) -> *const c_char {
    listener.map_or(null(), |listener| listener.1.as_ptr())
}

/// Frees the name. Accepted ends live on. It fails as nw_receiver_close does.
#[unsafe(no_mangle)]
extern "C" fn nw_listener_close(listener: Option<Box<nw_listener>>) -> nw_status {
    close(listener, |listener| listener.0.close())
}

/// Connects both ways to a name on which someone listens, or will within 5 seconds.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_connect(
    address: *const c_char,
    sender: Option<&mut MaybeUninit<Option<Box<nw_sender>>>>,
    receiver: Option<&mut MaybeUninit<Option<Box<nw_receiver>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    give_pair(sender, receiver, || Ok(nearwire::connect(unsafe { text(address, "address") }?)?))
}
