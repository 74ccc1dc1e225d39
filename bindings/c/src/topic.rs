//! Publish and subscribe.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::null;

use nearwire::embed::Source;

use crate::arguments::{bytes, required, timeout};
use crate::batch::{CheckedBytes, checked, nw_bytes, send_batch};
use crate::loan::{consume_if_sent, nw_loan};
use crate::message::{nw_message, return_message};
use crate::pool;
use crate::results::{handle_from_end, return_opened, return_pooled, return_value};
use crate::status::{abort, close, free, guard, nw_status};

/// Sends each message to every subscriber of a topic.
pub struct nw_publisher {
    pub end: nearwire::Publisher,
    address: CString,
}

handle_from_end!(nw_publisher, nearwire::Publisher, nw_loan);

/// Receives from every publisher of a topic.
pub struct nw_subscriber {
    pub end: nearwire::Subscriber,
    address: CString,
}

handle_from_end!(nw_subscriber, nearwire::Subscriber);

/// Joins a topic on shm:// or nats://, with or without subscribers.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_publisher_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_publisher>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { return_opened(address, out, |address| nearwire::Publisher::open(address)) }
}

/// Publishes a message to all or to none. It waits only for subscribers with ?overflow=block.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_publisher_send(
    publisher: Option<&mut nw_publisher>,
    data: *const c_void,
    size: usize,
    tag: u8,
    timeout_ns: i64,
) -> nw_status {
    guard(|| {
        // SAFETY: the caller passes that many bytes.
        let message = unsafe { bytes(data, size) }?;
        let publisher = required(publisher, "publisher")?;
        Ok(publisher.end.send_within(tag, message, timeout(timeout_ns))?)
    })
}

/// Publishes several messages in order. If one is over ?max_message or null, none is published.
/// `timeout_ns` and `sent` are as for nw_sender_send_batch.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_publisher_send_batch(
    publisher: Option<&mut nw_publisher>,
    messages: *const nw_bytes,
    count: usize,
    timeout_ns: i64,
    sent: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    let send = |messages: &[CheckedBytes], sent: &mut usize| {
        let end = &mut required(publisher, "publisher")?.end;
        Ok(end.send_batch_within(messages, sent, timeout(timeout_ns))?)
    };
    // SAFETY: the caller passes that many messages, each with its bytes.
    unsafe { send_batch(messages, count, sent, send) }
}

/// Publishes one message of up to NW_MAX_PARTS parts, for nw_parts_read.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_publisher_send_parts(
    publisher: Option<&mut nw_publisher>,
    parts: *const nw_bytes,
    count: usize,
    tag: u8,
    timeout_ns: i64,
) -> nw_status {
    guard(|| {
        // SAFETY: the caller passes that many parts, each with its bytes.
        let parts = unsafe { checked(parts, count, "parts") }?;
        let publisher = required(publisher, "publisher")?;
        Ok(publisher.end.send_parts_within(tag, parts, timeout(timeout_ns))?)
    })
}

/// Lends `size` bytes to fill in place. It never waits.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_loan(
    publisher: Option<&mut nw_publisher>,
    size: usize,
    out: Option<&mut MaybeUninit<Option<pool::Box<nw_loan>>>>,
) -> nw_status {
    return_pooled(out, || Ok(nw_loan(required(publisher, "publisher")?.end.loan(size)?)))
}

/// Publishes a loan, and makes `*loan` null. After a failure the caller still has it.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_send_loan(
    publisher: Option<&mut nw_publisher>,
    loan: Option<&mut Option<pool::Box<nw_loan>>>,
    tag: u8,
    timeout_ns: i64,
) -> nw_status {
    guard(|| {
        let end = &mut required(publisher, "publisher")?.end;
        consume_if_sent(loan, |loan| {
            loan.set_tag(tag);
            end.send_loan_within(loan, timeout(timeout_ns))
        })
    })
}

/// On nats://, waits until a server has all that was sent.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_flush(
    publisher: Option<&mut nw_publisher>,
    timeout_ns: i64,
) -> nw_status {
    guard(|| {
        let publisher = required(publisher, "publisher")?;
        Ok(publisher.end.flush_within(timeout(timeout_ns))?)
    })
}

/// How many subscribers there are now. On nats:// it asks them, which takes 200 ms.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_subscribers(
    publisher: Option<&mut nw_publisher>,
    out: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    return_value(out, || Ok(required(publisher, "publisher")?.end.subscribers()?))
}

/// Waits until there are at least `count` subscribers.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_wait_for_subscribers(
    publisher: Option<&mut nw_publisher>,
    count: usize,
    timeout_ns: i64,
) -> nw_status {
    guard(|| {
        let end = &mut required(publisher, "publisher")?.end;
        Ok(match timeout(timeout_ns) {
            Some(timeout) => end.wait_for_subscribers_timeout(count, timeout),
            None => end.wait_for_subscribers(count),
        }?)
    })
}

/// The publisher's address, until it is closed. Null for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_address(publisher: Option<&nw_publisher>) -> *const c_char {
    publisher.map_or(null(), |publisher| publisher.address.as_ptr())
}

/// Closes cleanly. On nats:// it fails unless a server has confirmed all that was sent. Either way
/// the handle is freed.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_close(publisher: Option<Box<nw_publisher>>) -> nw_status {
    close(publisher, |publisher| publisher.end.close())
}

/// Frees a publisher that has failed. Subscribers get all that was sent, and then NW_PEER_LOST.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_abort(publisher: Option<Box<nw_publisher>>) {
    abort(publisher, |publisher| publisher.end.abort());
}

/// Joins a topic, and gets all that is published after this returns.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_subscriber_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_subscriber>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { return_opened(address, out, |address| nearwire::Subscriber::open(address)) }
}

/// Waits for the next message. NW_PEER_LOST comes after the last message of a publisher that died,
/// and NW_CLOSED when no publisher is left. NW_LAGGED comes once before the message that follows a
/// gap, unless either end chose ?depth or ?overflow=drop.
#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_recv(
    subscriber: Option<&mut nw_subscriber>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<*mut nw_message>>,
) -> nw_status {
    return_message(out, || {
        let subscriber = required(subscriber, "subscriber")?;
        Ok(subscriber.end.take(timeout(timeout_ns))?)
    })
}

/// How many messages were lost before the last receive, from all publishers. 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_missed(subscriber: Option<&nw_subscriber>) -> u64 {
    subscriber.map_or(0, |subscriber| subscriber.end.missed())
}

/// How many publishers were connected during the last call. 0 on nats://, and for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_publishers(subscriber: Option<&nw_subscriber>) -> usize {
    subscriber.map_or(0, |subscriber| subscriber.end.publishers())
}

/// The subscriber's address, until it is closed. Null for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_address(subscriber: Option<&nw_subscriber>) -> *const c_char {
    subscriber.map_or(null(), |subscriber| subscriber.address.as_ptr())
}

/// A descriptor for an event loop. It is readable until a receive with a timeout of 0 gives
/// NW_TIMED_OUT, and again when that may have changed. The subscriber closes it.
#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_descriptor(
    subscriber: Option<&mut nw_subscriber>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> nw_status {
    return_value(out, || Ok(required(subscriber, "subscriber")?.end.descriptor()?.as_raw_fd()))
}

/// Leaves the topic, and frees the handle.
#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_close(subscriber: Option<Box<nw_subscriber>>) {
    free(subscriber);
}
