//! Publish and subscribe.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use nearwire::embed::{Sink, Source};

use crate::arguments::{bytes, descriptor, give, given, open, tell, timeout};
use crate::channel::put_loan;
use crate::message::{deliver, nw_loan, nw_message};
use crate::status::{abort, close, free, guard, nw_status};

/// Sends each message to every subscriber of a topic.
pub struct nw_publisher(nearwire::Publisher);

/// Receives from every publisher of a topic.
pub struct nw_subscriber(nearwire::Subscriber);

/// Joins a topic on shm:// or nats://, with or without subscribers.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_publisher_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_publisher>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { open(address, out, |address| nearwire::Publisher::open(address).map(nw_publisher)) }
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
        Ok(given(publisher, "publisher")?.0.put(tag, message, timeout(timeout_ns))?)
    })
}

/// As nw_sender_loan.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_loan(
    publisher: Option<&mut nw_publisher>,
    size: usize,
    out: Option<&mut MaybeUninit<Option<Box<nw_loan>>>>,
) -> nw_status {
    give(out, || Ok(nw_loan(given(publisher, "publisher")?.0.loan(size)?)))
}

/// As nw_sender_send_loan.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_send_loan(
    publisher: Option<&mut nw_publisher>,
    loan: Option<&mut Option<Box<nw_loan>>>,
    tag: u8,
    timeout_ns: i64,
) -> nw_status {
    guard(|| put_loan(&mut given(publisher, "publisher")?.0, loan, tag, timeout_ns))
}

/// On nats://, waits until a server has all that was sent.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_flush(
    publisher: Option<&mut nw_publisher>,
    timeout_ns: i64,
) -> nw_status {
    guard(|| Ok(given(publisher, "publisher")?.0.flush_within(timeout(timeout_ns))?))
}

/// How many subscribers there are now. On nats:// it asks them, which takes 200 ms.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_subscribers(
    publisher: Option<&mut nw_publisher>,
    out: Option<&mut MaybeUninit<usize>>,
) -> nw_status {
    tell(out, || Ok(given(publisher, "publisher")?.0.subscribers()?))
}

/// Waits until there are at least `count` subscribers.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_wait_for_subscribers(
    publisher: Option<&mut nw_publisher>,
    count: usize,
    timeout_ns: i64,
) -> nw_status {
    guard(|| {
        let end = &mut given(publisher, "publisher")?.0;
        Ok(match timeout(timeout_ns) {
            Some(timeout) => end.wait_for_subscribers_timeout(count, timeout),
            None => end.wait_for_subscribers(count),
        }?)
    })
}

/// As nw_sender_close.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_close(publisher: Option<Box<nw_publisher>>) -> nw_status {
    close(publisher, |publisher| publisher.0.close())
}

/// As nw_sender_abort.
#[unsafe(no_mangle)]
extern "C" fn nw_publisher_abort(publisher: Option<Box<nw_publisher>>) {
    abort(publisher, |publisher| publisher.0.abort());
}

/// Joins a topic, and gets all that is published after this returns.
#[unsafe(no_mangle)]
unsafe extern "C" fn nw_subscriber_open(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<nw_subscriber>>>>,
) -> nw_status {
    // SAFETY: the caller passes a string.
    unsafe { open(address, out, |address| nearwire::Subscriber::open(address).map(nw_subscriber)) }
}

/// As nw_receiver_recv. NW_LAGGED comes once before the message that follows a gap, unless either
/// end chose ?depth or ?overflow=drop.
#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_recv(
    subscriber: Option<&mut nw_subscriber>,
    timeout_ns: i64,
    out: Option<&mut MaybeUninit<*mut nw_message>>,
) -> nw_status {
    deliver(out, || Ok(given(subscriber, "subscriber")?.0.take(timeout(timeout_ns))?))
}

/// How many messages were lost before the last receive, from all publishers. 0 for a null handle.
#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_missed(subscriber: Option<&nw_subscriber>) -> u64 {
    subscriber.map_or(0, |subscriber| subscriber.0.missed())
}

/// As nw_receiver_descriptor.
#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_descriptor(
    subscriber: Option<&mut nw_subscriber>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> nw_status {
    tell(out, || descriptor(&mut given(subscriber, "subscriber")?.0))
}

#[unsafe(no_mangle)]
extern "C" fn nw_subscriber_close(subscriber: Option<Box<nw_subscriber>>) {
    free(subscriber);
}
