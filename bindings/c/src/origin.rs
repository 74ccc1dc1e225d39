//! Where a message or a request came from.

use std::ffi::c_int;
use std::time::SystemTime;

use nearwire::Message;

use crate::batch::nw_bytes;

/// Where a message or a request came from. What its scheme cannot know is 0 or null.
#[repr(C)]
pub struct nw_origin {
    /// Tells the sender from the receiver's others, past and future. On a scheme without
    /// connections it is 0, unless the sender has ?stamp.
    sender: u64,
    /// How many messages the sender had sent before this one. It means nothing if `sender` is 0.
    sequence: u64,
    /// When it was sent, in nanoseconds since 1970 by the sender's clock, if that has ?stamp.
    time_ns: u64,
    /// On nats://, the subject that it was sent to. It has no NUL after it, and lasts as long as
    /// the message.
    subject: nw_bytes,
    /// The process that opened the sender, where the kernel vouches for that.
    pid: c_int,
    /// False if it may have come from the network or from another user, unless the receiver's
    /// address has ?trust.
    is_trusted: bool,
}

impl From<&Message> for nw_origin {
    fn from(message: &Message) -> Self {
        let sender = message.sender();
        let time = message.time().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Self {
            sender: sender.map_or(0, |sender| sender.id()),
            sequence: message.sequence().unwrap_or(0),
            time_ns: time.map_or(0, |time| time.as_nanos() as u64),
            subject: nw_bytes::or_null(message.subject().map(str::as_bytes)),
            pid: sender.and_then(|sender| sender.pid()).map_or(0, |pid| pid as c_int),
            is_trusted: message.is_trusted(),
        }
    }
}
