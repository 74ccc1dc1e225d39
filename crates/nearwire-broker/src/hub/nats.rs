//! A NATS client's commands, answered as nats-server answers them.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Instant;

use nearwire_net::Outbox;
use nearwire_wire::Parsed;
use nearwire_wire::nats::{Command, is_literal, parse_command};
use serde::Deserialize;
use serde_json::json;

use super::publish::Route;
use super::{Hub, Port, key};
use crate::input::{Source, Step};
use crate::router::PeerId;

/// Clients choose what to use by this. It is the release of nats-server whose core this matches.
const VERSION: &str = "2.9.10";
const MOST_UNANSWERED_PINGS: u8 = 2;

/// What INFO says of the broker.
pub struct Greeting {
    pub id: String,
    pub address: SocketAddr,
    pub is_secure: bool,
}

/// What CONNECT says. The defaults are those of a client that has not sent one.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Connect {
    verbose: Option<bool>,
    pedantic: Option<bool>,
    echo: Option<bool>,
    headers: Option<bool>,
    no_responders: Option<bool>,
    protocol: Option<i64>,
    auth_token: Option<String>,
    user: Option<String>,
    pass: Option<String>,
}

pub struct Session {
    is_allowed: bool,
    has_spoken: bool,
    verbose: bool,
    pedantic: bool,
    takes_updates: bool,
    unanswered_pings: u8,
    pub echo: bool,
    pub headers: bool,
    pub no_responders: bool,
    /// The keys of its subscriptions, and about what those take in bytes.
    pub sids: HashMap<Box<[u8]>, usize>,
    pub subscribed: usize,
    /// Where its last message went.
    pub route: Route,
    pub is_slowed: bool,
    /// When it last took some of its backlog.
    pub took_some: Option<Instant>,
}

impl Session {
    pub fn new(is_allowed: bool) -> Self {
        Self {
            is_allowed,
            has_spoken: false,
            verbose: true,
            pedantic: true,
            takes_updates: false,
            unanswered_pings: 0,
            echo: true,
            headers: false,
            no_responders: false,
            sids: HashMap::new(),
            subscribed: 0,
            route: Route::default(),
            is_slowed: false,
            took_some: None,
        }
    }
}

pub fn complain(outbox: &mut Outbox, text: &str) {
    outbox.write(format!("-ERR '{text}'\r\n").as_bytes());
}

impl<P: Port> Hub<P> {
    pub(super) fn nats(&mut self, id: PeerId) -> Option<(&mut Session, &mut P)> {
        let peer = self.peers.get_mut(key(id))?;
        let super::Session::Nats(session) = &mut peer.session else { return None };
        Some((session, &mut peer.port))
    }

    /// Sends INFO. A `leaving` one has clients move to another server.
    pub(super) fn greet(&mut self, id: PeerId, leaving: bool) {
        let Greeting { id: name, address, is_secure } = &self.greeting;
        let mut info = json!({
            "server_id": name,
            "server_name": concat!("nearwire-", env!("CARGO_PKG_VERSION")),
            "version": VERSION,
            "proto": 1,
            "go": "",
            "host": address.ip(),
            "port": address.port(),
            "headers": true,
            "max_payload": self.limits.max_payload,
            "client_id": id >> 32,
        });
        let flags = [
            ("auth_required", self.credentials.is_some()),
            ("tls_required", *is_secure),
            ("ldm", leaving),
        ];
        flags.into_iter().filter(|flag| flag.1).for_each(|(name, _)| info[name] = true.into());
        if let Some((_, port)) =
            self.nats(id).filter(|(session, _)| !leaving || session.takes_updates)
        {
            port.outbox().write(format!("INFO {info} \r\n").as_bytes());
            self.touch(id);
        }
    }

    /// For a client whose time has come.
    pub(super) fn ping(&mut self, id: PeerId) {
        let (is_secure, interval) = (self.greeting.is_secure, self.limits.ping_interval);
        let Some((session, port)) = self.nats(id) else { return };
        if is_secure && !session.has_spoken {
            return self.refuse_plain(id);
        }
        if !session.is_allowed {
            return self.dismiss(id, "Authentication Timeout");
        }
        if session.unanswered_pings == MOST_UNANSWERED_PINGS {
            return self.dismiss(id, "Stale Connection");
        }
        session.unanswered_pings += 1;
        port.outbox().write(b"PING\r\n");
        self.set_due(id, Some(interval));
        self.touch(id);
    }

    /// For a client that does not get through TLS.
    pub fn refuse_plain(&mut self, id: PeerId) {
        match self.peers[key(id)].protocol {
            super::Protocol::Nats => self.dismiss(id, "Secure Connection - TLS Required"),
            _ => self.dismiss(id, nearwire_wire::work::NEEDS_TLS),
        }
    }

    pub(super) fn take_command(&mut self, id: PeerId, source: Source<'_>) -> Step {
        let parsed = parse_command(source.bytes, self.limits.max_payload);
        let Some((session, port)) = self.nats(id) else { return Step::Stop };
        if !session.is_allowed && (!matches!(source.bytes[0], b'C' | b'c') || parsed.is_err()) {
            self.counts.refused += 1;
            self.dismiss(id, "Authorization Violation");
            return Step::Stop;
        }
        let (command, len) = match parsed {
            Ok(Parsed::Whole(command, len)) => (command, len),
            Ok(Parsed::Needs(len)) => return Step::Needs(len),
            Ok(Parsed::Partial) => return Step::Partial,
            Err(fault) => {
                fault.text().inspect(|text| complain(port.outbox(), text));
                self.close(id);
                return Step::Stop;
            }
        };
        let is_first = !std::mem::replace(&mut session.has_spoken, true);
        let acknowledge = match command {
            Command::PublishWithHeaders(_) if !session.headers => Err(None),
            Command::Publish(message) | Command::PublishWithHeaders(message) => {
                if session.pedantic && !is_literal(message.subject) {
                    complain(port.outbox(), "Invalid Publish Subject");
                }
                if session.verbose {
                    port.outbox().write(b"+OK\r\n");
                }
                self.publish(id, message, source);
                Ok(false)
            }
            Command::Subscribe { subject, group, sid } => {
                Ok(self.subscribe(id, subject, group, sid))
            }
            Command::Unsubscribe { sid, after } => {
                self.limit_subscription(id, sid, after);
                Ok(true)
            }
            Command::Connect(text) => self.connect(id, text).map(|()| true),
            Command::Ping => {
                port.outbox().write(b"PONG\r\n");
                Ok(false)
            }
            Command::Pong => {
                session.unanswered_pings = 0;
                Ok(false)
            }
            Command::Ignored => Ok(false),
        };
        let limit = self.limits.backlog;
        match (acknowledge, self.nats(id)) {
            (Err(Some(reason)), _) => self.dismiss(id, reason),
            (Err(None), _) => self.close(id),
            (Ok(_), Some((_, port))) if port.backlog() > limit => self.overflow(id),
            (Ok(acknowledge), Some((session, port))) => {
                if acknowledge && session.verbose {
                    port.outbox().write(b"+OK\r\n");
                }
                if is_first {
                    self.set_due(id, Some(self.limits.ping_interval));
                }
            }
            (Ok(_), None) => {}
        }
        Step::Took(len as u64)
    }

    /// An error has the text for the client, if there is one.
    fn connect(&mut self, id: PeerId, text: &[u8]) -> Result<(), Option<&'static str>> {
        let said: Connect =
            serde_json::from_slice(text).ok().filter(|_| text.starts_with(b"{")).ok_or(None)?;
        let [token, user, password] = [&said.auth_token, &said.user, &said.pass]
            .map(|text| text.as_deref().unwrap_or_default().as_bytes());
        if self.credentials.as_ref().is_some_and(|wanted| !wanted.allow(token, user, password)) {
            self.counts.refused += 1;
            return Err(Some("Authorization Violation"));
        }
        let (session, _) = self.nats(id).ok_or(None)?;
        session.is_allowed = true;
        for (setting, given) in [
            (&mut session.verbose, said.verbose),
            (&mut session.pedantic, said.pedantic),
            (&mut session.echo, said.echo),
            (&mut session.headers, said.headers),
            (&mut session.no_responders, said.no_responders),
        ] {
            *setting = given.unwrap_or(*setting);
        }
        session.takes_updates = said.protocol == Some(1);
        match said.protocol {
            Some(..0 | 2..) => Err(Some("invalid client protocol")),
            _ if session.no_responders && !session.headers => {
                Err(Some("no responders requires headers support"))
            }
            _ => Ok(()),
        }
    }
}
