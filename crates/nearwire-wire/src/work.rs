//! What the tags of [frames](crate::frame) mean between a broker and its peers.
//!
//! A request's id is not sent with it: both sides count a connection's requests from 0. An answer is
//! for the request after the one that was answered last, unless an [`ID`] comes before it. So a
//! payload is always passed on as it is, and answers that come in order cost no more bytes.

/// A request or a reply.
pub const DATA: u8 = 0;
/// An error, with its reason as text.
pub const ERROR: u8 = 1;
/// The first message of a client that gets its answers in the order of its requests. It names the
/// queue.
pub const CLIENT: u8 = 2;
/// Like [`CLIENT`], for one that gets each answer as it is ready, and may [`CANCEL`].
pub const CLIENT_WITH_IDS: u8 = 3;
/// The first message of a worker that has one request at a time. It names the queue.
pub const WORKER: u8 = 4;
/// Like [`WORKER`], for one that takes several at once. See [`prefetch_greeting`].
pub const WORKER_WITH_PREFETCH: u8 = 5;
/// Has the id of the request that the next answer is for.
pub const ID: u8 = 6;
/// Has the id of a request whose answer the client no longer wants.
pub const CANCEL: u8 = 7;
/// A peer's second message may be a token, or a user, a NUL and a password. The broker accepts it
/// with an empty message of this tag.
pub const CREDENTIALS: u8 = 8;

/// The error for a peer whose credentials are wrong or missing.
pub const UNAUTHORIZED: &str = "the broker needs the right token, or user and password";
/// The error for a peer that does not start with TLS where it must.
pub const NEEDS_TLS: &str = "the broker needs TLS here";

/// The error with which a broker that knows only [`CLIENT`] and [`WORKER`] refuses the other roles.
pub const NO_IDS: &str =
    "the first message must have tag 2 for a client or 4 for a worker, and name a queue";

/// The most requests that a worker can take at once.
pub const MAX_PREFETCH: u16 = 1024;

/// The payload of an [`ID`] or a [`CANCEL`].
#[inline]
pub fn encode_id(id: u64) -> [u8; 8] {
    id.to_be_bytes()
}

/// Reads what [`encode_id`] made.
#[inline]
pub fn parse_id(payload: &[u8]) -> Option<u64> {
    payload.try_into().ok().map(u64::from_be_bytes)
}

/// The payload of a [`WORKER_WITH_PREFETCH`]: two bytes of count, big-endian, and the queue's name.
pub fn prefetch_greeting(prefetch: u16, queue: &[u8]) -> Vec<u8> {
    [&prefetch.to_be_bytes(), queue].concat()
}

/// Reads what [`prefetch_greeting`] made.
pub fn parse_prefetch_greeting(payload: &[u8]) -> Result<(u16, &[u8]), &'static str> {
    let parts = payload.split_first_chunk().map(|(count, name)| (u16::from_be_bytes(*count), name));
    parts
        .filter(|(count, _)| (1..=MAX_PREFETCH).contains(count))
        .ok_or("tag 5 starts with a count of two bytes, from 1 to 1,024")
}

/// Checks a queue's name, and gives it as text. An empty name means `default`.
pub fn queue_name(name: &[u8]) -> Result<&str, &'static str> {
    let name = str::from_utf8(if name.is_empty() { b"default" } else { name }).ok();
    name.filter(|name| name.len() <= 255 && !name.contains(char::is_control))
        .ok_or("a queue's name is up to 255 bytes of UTF-8, with no control character")
}
