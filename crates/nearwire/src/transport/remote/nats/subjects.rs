//! The subject in an address, and the subjects that Nearwire makes up.

use nearwire_wire::nats::{is_literal, is_pattern};

use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::remote::servers::{ServerList, decode};

/// The start of the subjects on which publishers and subscribers talk among themselves.
pub const CONTROL_PREFIX: &str = "_NEARWIRE.";

/// Reads an address, and checks its subject. Only an end that receives may have wildcards.
pub fn parse(address: &Address, allows_wildcards: bool) -> Result<ServerList> {
    let servers = ServerList::of(address)?;
    let fault = match servers.subject.as_bytes() {
        subject if !is_pattern(subject) || subject.len() > 2048 => {
            "a subject is up to 2,048 bytes of words with dots between them, and no space"
        }
        subject if !allows_wildcards && !is_literal(subject) => {
            "only a subscriber or a server can have * or > in its subject"
        }
        _ => return Ok(servers),
    };
    Err(Error::new(ErrorKind::InvalidAddress, fault))
}

/// Where a publisher asks who subscribes to `topic`, says that it aborts, and sends the pieces of a
/// long message. Every Nearwire subscriber of the topic listens here, and no other program has a
/// reason to.
pub fn control(topic: &str) -> String {
    format!("{CONTROL_PREFIX}who.{topic}")
}

/// The topic whose [`control`] subject this is.
pub fn topic_of(control_subject: &[u8]) -> &[u8] {
    control_subject.strip_prefix(control("").as_bytes()).unwrap_or(control_subject)
}

/// The start of the subjects on which an end gets its answers: `?inbox`, or else `default`.
pub fn inbox_prefix(address: &Address, default: &str) -> Result<String> {
    let prefix = address.option("inbox").map_or(default.into(), decode);
    if !is_literal(prefix.as_bytes()) || prefix.len() > 1024 {
        let cause =
            "?inbox is a subject of up to 1,024 bytes, with no wildcard and no dot at its end";
        return Err(Error::new(ErrorKind::InvalidAddress, cause));
    }
    Ok(prefix)
}

/// A word for a subject, which no other call gives.
pub fn unique_token() -> String {
    format!("{:016x}", nearwire_sys::random())
}
