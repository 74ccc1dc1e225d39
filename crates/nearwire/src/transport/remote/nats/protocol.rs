//! A client's part in the NATS protocol, above the codec and without I/O: the handshake's contents,
//! what a server's errors mean, and when a silent server counts as lost.

use std::ops::Range;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::subjects::CONTROL_PREFIX;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::remote::servers::{Credentials, Host};

pub const PING: &[u8] = b"PING\r\n";
pub const PONG: &[u8] = b"PONG\r\n";

/// A server that has been silent for this long is pinged, and is given as long again to answer.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

/// What a server says of itself in an INFO line.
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

    pub fn max_payload(&self) -> usize {
        self.0["max_payload"].as_u64().map_or(1 << 20, |most| most as usize)
    }

    pub fn server_id(&self) -> Option<String> {
        self.0["server_id"].as_str().map(Into::into)
    }

    pub fn requires_tls(&self) -> bool {
        self.0["tls_required"] == true
    }

    /// The CONNECT line that answers it, unless the server lacks something that this end needs.
    pub fn connect_line(&self, credentials: Option<Credentials>, tls: bool) -> Result<String> {
        if tls && !self.requires_tls() && self.0["tls_available"] != true {
            let error = Error::new(ErrorKind::PermissionDenied, "the server does not offer TLS");
            return Err(error.remedy("set it up there, or drop ?tls and ?ca"));
        }
        if self.0["headers"] != true {
            let error = Error::new(ErrorKind::Incompatible, "the server has no message headers");
            return Err(error.remedy("use nats-server 2.2 or later"));
        }
        let mut connect = json!({
            "verbose": false,
            "pedantic": false,
            "tls_required": tls,
            "name": "nearwire",
            "lang": "rust",
            "version": env!("CARGO_PKG_VERSION"),
            "protocol": 1,
            "headers": true,
            "no_responders": true,
        });
        match credentials {
            Some(Credentials::Token(token)) => connect["auth_token"] = token.into(),
            Some(Credentials::Password(user, password)) => {
                connect["user"] = user.into();
                connect["pass"] = password.into();
            }
            None => {}
        }
        Ok(format!("CONNECT {connect}\r\n"))
    }
}

/// Interprets the text of an -ERR line. It fails if the connection is over, and otherwise gives what
/// to tell the program, if anything.
pub fn interpret_error(text: &[u8]) -> Result<Option<Error>> {
    const NOT_FATAL: [&str; 3] =
        ["permissions violation", "invalid subject", "maximum subscriptions"];
    let cause = format!("the server says: {}", text.escape_ascii());
    let text = String::from_utf8_lossy(text).to_lowercase();
    if text.starts_with("authorization violation") {
        let error = Error::new(ErrorKind::PermissionDenied, cause);
        return Err(error.remedy("write nats://TOKEN@… or nats://USER:PASSWORD@…"));
    }
    if !NOT_FATAL.iter().any(|start| text.starts_with(start)) {
        return Err(Error::new(ErrorKind::PeerLost, cause));
    }
    // A user whose permissions name only the topic's own subject can still publish and subscribe.
    if text.contains(&CONTROL_PREFIX.to_lowercase()) {
        return Ok(None);
    }
    Ok(Some(Error::new(ErrorKind::PermissionDenied, cause).remedy("have the server allow it")))
}

/// Notices a server that has stopped answering. A new one replaces it whenever anything is read.
pub struct KeepAlive {
    /// When to call [`expire`](Self::expire).
    pub due: Instant,
    /// While a ping is unanswered, the bytes before it that had not been delivered at the last check.
    before_ping: Option<Range<u64>>,
}

impl KeepAlive {
    pub fn new(now: Instant) -> Self {
        Self { due: now + LONGEST_SILENCE, before_ping: None }
    }

    /// Gives the line to send, if any, or fails if the server is lost. `undelivered` is the part of
    /// the outgoing stream that has not reached the server's machine.
    pub fn expire(
        &mut self,
        now: Instant,
        is_reading: bool,
        undelivered: Range<u64>,
    ) -> Result<Option<&'static [u8]>> {
        self.due = now + LONGEST_SILENCE;
        match &mut self.before_ping {
            // An end that reads nothing would see neither a pong nor the server's own pings. So it
            // answers those unseen, to keep the server from dropping it.
            None if !is_reading => Ok(Some(PONG)),
            None => {
                self.before_ping = Some(undelivered);
                Ok(Some(PING))
            }
            // A server that is still taking what was sent before the ping cannot have answered.
            Some(before) if before.start < before.end && undelivered.start > before.start => {
                before.start = undelivered.start;
                Ok(None)
            }
            Some(_) => Err(Error::new(ErrorKind::PeerLost, "the server stopped answering")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_server_is_lost_once_it_has_the_ping_or_takes_no_more() {
        let now = Instant::now();
        for last_delivered in [40, 100] {
            let mut keep_alive = KeepAlive::new(now);
            assert_eq!(keep_alive.expire(now, false, 0..0).unwrap(), Some(PONG));
            assert_eq!(keep_alive.expire(now, true, 10..100).unwrap(), Some(PING));
            assert_eq!(keep_alive.expire(now, true, last_delivered..106).unwrap(), None);
            let delivered = if last_delivered == 100 { 106 } else { last_delivered };
            assert!(keep_alive.expire(now, true, delivered..106).is_err());
        }
    }
}
