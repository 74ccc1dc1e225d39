//! What the tags of [frames](crate::frame) mean between a broker and its peers.

/// A request or a reply.
pub const DATA: u8 = 0;
/// An error, with its reason as text.
pub const ERROR: u8 = 1;
/// A client's first message, which names its queue.
pub const CLIENT: u8 = 2;
/// A worker's first message, which names its queue.
pub const WORKER: u8 = 4;
/// A peer's second message may be a token, or a user, a NUL and a password. The broker accepts it
/// with an empty message of this tag.
pub const CREDENTIALS: u8 = 8;

/// The error for a peer whose credentials are wrong or missing.
pub const UNAUTHORIZED: &str = "the broker needs the right token, or user and password";
/// The error for a peer that does not start with TLS where it must.
pub const NEEDS_TLS: &str = "the broker needs TLS here";

/// Checks a queue's name, and gives it as text. An empty name means `default`.
pub fn queue_name(name: &[u8]) -> Result<&str, &'static str> {
    let name = str::from_utf8(if name.is_empty() { b"default" } else { name }).ok();
    name.filter(|name| name.len() <= 255 && !name.contains(char::is_control))
        .ok_or("a queue's name is up to 255 bytes of UTF-8, with no control character")
}
