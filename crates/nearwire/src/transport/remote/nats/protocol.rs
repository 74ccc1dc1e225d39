//! What a server's lines mean to a client, above the codec and without I/O.

use nearwire_wire::Parsed;
use nearwire_wire::nats::{Notice, parse_notice};
use serde_json::Value;

use super::subjects::CONTROL_PREFIX;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::remote::servers::Host;

pub const PING: &[u8] = b"PING\r\n";
pub const PONG: &[u8] = b"PONG\r\n";

/// No server can be configured to send more.
pub const LARGEST_MESSAGE: usize = 128 << 20;

/// The notice that `bytes` begin with, and its length. `None` until all of it has come.
pub fn next_notice(bytes: &[u8]) -> Result<Option<(Notice<'_>, usize)>> {
    let parsed = parse_notice(bytes, LARGEST_MESSAGE)
        .map_err(|_| Error::new(ErrorKind::Corrupt, "the server does not speak NATS"))?;
    Ok(if let Parsed::Whole(notice, len) = parsed { Some((notice, len)) } else { None })
}

/// What undoes these SUB lines, whose ids count up from 1.
pub fn unsubscribe_lines(subscriptions: &str) -> String {
    (1..=subscriptions.lines().count()).map(|sid| format!("UNSUB {sid}\r\n")).collect()
}

/// What a server says of itself in an INFO line: first of all, and again when something changes.
pub struct ServerInfo(Value);

impl ServerInfo {
    pub fn parse(json: &[u8]) -> Self {
        Self(serde_json::from_slice(json).unwrap_or_default())
    }

    /// The servers of its cluster.
    pub fn cluster(&self) -> impl Iterator<Item = Host> {
        let urls = self.0["connect_urls"].as_array().into_iter().flatten();
        urls.filter_map(|url| Host::parse(url.as_str()?, None))
    }

    pub fn max_payload(&self) -> Option<usize> {
        self.0["max_payload"].as_u64().map(|most| most as usize)
    }

    pub fn server_id(&self) -> Option<&str> {
        self.0["server_id"].as_str()
    }

    /// What a client signs, to prove that it has its NKey.
    pub fn nonce(&self) -> Option<&str> {
        self.0["nonce"].as_str()
    }

    pub fn has_headers(&self) -> bool {
        self.0["headers"] == true
    }

    pub fn requires_tls(&self) -> bool {
        self.0["tls_required"] == true
    }

    pub fn offers_tls(&self) -> bool {
        self.requires_tls() || self.0["tls_available"] == true
    }

    pub fn requires_certificate(&self) -> bool {
        self.0["tls_verify"] == true
    }

    /// Whether it is in "lame duck mode": it is shutting down, and will soon close its connections.
    pub fn is_leaving(&self) -> bool {
        self.0["ldm"] == true
    }
}

/// Something that the server did not allow. The connection goes on.
pub struct Refusal {
    /// Whether it was a subscription. Otherwise it was a message.
    pub is_subscription: bool,
    /// Whether its subject is one that Nearwire makes up for a topic.
    pub is_control: bool,
    pub error: Error,
}

/// Interprets the text of an -ERR line. It fails if the connection is over.
pub fn interpret_error(text: &[u8]) -> Result<Refusal> {
    const NOT_FATAL: [&str; 3] =
        ["permissions violation", "invalid subject", "maximum subscriptions"];
    let cause = format!("the server says: {}", text.escape_ascii()).replace("\\\"", "\"");
    let text = String::from_utf8_lossy(text);
    let (words, subject) = text.split_once('"').unwrap_or((&text, ""));
    let words = words.to_lowercase();
    if words.starts_with("authorization violation") {
        return Err(Error::new(ErrorKind::PermissionDenied, cause).remedy(
            "log in with nats://TOKEN@…, nats://USER:PASSWORD@…, ?creds=PATH or ?nkey=PATH",
        ));
    }
    if !NOT_FATAL.iter().any(|start| words.starts_with(start)) {
        return Err(Error::new(ErrorKind::PeerLost, cause));
    }
    let is_subscription = !words.contains("for publish");
    let remedy = if is_subscription && subject.starts_with("_INBOX.") {
        "have the server allow it, or name a prefix that it allows with ?inbox=PREFIX"
    } else {
        "have the server allow it"
    };
    let error = Error::new(ErrorKind::PermissionDenied, cause).remedy(remedy);
    Ok(Refusal { is_subscription, is_control: subject.starts_with(CONTROL_PREFIX), error })
}
