//! A NATS client's commands, answered as nats-server answers them.

use nearwire_net::Outbox;
use nearwire_wire::Parsed;
use nearwire_wire::nats::{Command, is_literal, parse_command};
use serde::Deserialize;
use serde_json::json;

use super::peer::{NatsSession, Protocol, Session, Transport, key};
use super::state::{Engine, ServerInfo};
use crate::job::PeerId;
use crate::reassembly::{Source, Step};

/// The release of nats-server whose core protocol this matches. Clients choose features by it.
const VERSION: &str = "2.9.10";
const MAX_UNANSWERED_PINGS: u8 = 2;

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

pub fn write_error(outbox: &mut Outbox, text: &str) {
    outbox.write(format!("-ERR '{text}'\r\n").as_bytes());
}

impl<T: Transport> Engine<T> {
    pub(super) fn nats(&mut self, id: PeerId) -> Option<(&mut NatsSession, &mut T)> {
        let peer = self.peers.get_mut(key(id))?;
        let Session::Nats(session) = &mut peer.session else { return None };
        Some((session, &mut peer.transport))
    }

    /// Sends INFO. With `leaving`, it announces lame duck mode, so that clients move to another
    /// server.
    pub(super) fn send_info(&mut self, id: PeerId, leaving: bool) {
        let ServerInfo { id: name, address, is_secure } = &self.info;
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
        for (name, is_set) in flags {
            if is_set {
                info[name] = true.into();
            }
        }
        if let Some((session, transport)) = self.nats(id)
            && (!leaving || session.takes_updates)
        {
            transport.outbox().write(format!("INFO {info} \r\n").as_bytes());
            self.mark_dirty(id);
        }
    }

    /// Runs when a client's timer ends. It pings, or closes a client that is late with its
    /// handshake or its pongs.
    pub(super) fn ping(&mut self, id: PeerId) {
        let (is_secure, interval) = (self.info.is_secure, self.limits.ping_interval);
        let Some((session, transport)) = self.nats(id) else { return };
        if is_secure && !session.has_sent_command {
            return self.refuse_plain(id);
        }
        if !session.is_allowed {
            return self.close_with_error(id, "Authentication Timeout");
        }
        if session.unanswered_pings == MAX_UNANSWERED_PINGS {
            return self.close_with_error(id, "Stale Connection");
        }
        session.unanswered_pings += 1;
        transport.outbox().write(b"PING\r\n");
        self.set_timer(id, Some(interval));
        self.mark_dirty(id);
    }

    /// Closes a peer that should have used TLS, and tells it so.
    pub fn refuse_plain(&mut self, id: PeerId) {
        match self.peers[key(id)].protocol {
            Protocol::Nats => self.close_with_error(id, "Secure Connection - TLS Required"),
            _ => self.close_with_error(id, nearwire_wire::work::NEEDS_TLS),
        }
    }

    pub(super) fn take_command(&mut self, id: PeerId, source: Source<'_>) -> Step {
        let parsed = parse_command(source.bytes, self.limits.max_payload);
        let Some((session, transport)) = self.nats(id) else { return Step::Stop };
        if !session.is_allowed && (!matches!(source.bytes[0], b'C' | b'c') || parsed.is_err()) {
            self.counts.refused += 1;
            self.close_with_error(id, "Authorization Violation");
            return Step::Stop;
        }
        let (command, len) = match parsed {
            Ok(Parsed::Whole(command, len)) => (command, len),
            Ok(Parsed::Needs(len)) => return Step::Needs(len),
            Ok(Parsed::Partial) => return Step::Partial,
            Err(fault) => {
                fault.text().inspect(|text| write_error(transport.outbox(), text));
                self.close(id);
                return Step::Stop;
            }
        };
        let is_first = !std::mem::replace(&mut session.has_sent_command, true);
        // `Ok` says whether a verbose client gets `+OK`. `Err` closes it, with that text if any.
        let acknowledge = match command {
            Command::PublishWithHeaders(_) if !session.headers => Err(None),
            Command::Publish(message) | Command::PublishWithHeaders(message) => {
                if session.pedantic && !is_literal(message.subject) {
                    write_error(transport.outbox(), "Invalid Publish Subject");
                }
                if session.verbose {
                    transport.outbox().write(b"+OK\r\n");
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
                transport.outbox().write(b"PONG\r\n");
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
            (Err(Some(reason)), _) => self.close_with_error(id, reason),
            (Err(None), _) => self.close(id),
            (Ok(_), Some((_, transport))) if transport.backlog() > limit => self.overflow(id),
            (Ok(acknowledge), Some((session, transport))) => {
                if acknowledge && session.verbose {
                    transport.outbox().write(b"+OK\r\n");
                }
                if is_first {
                    self.set_timer(id, Some(self.limits.ping_interval));
                }
            }
            (Ok(_), None) => {}
        }
        Step::Took(len as u64)
    }

    /// Handles CONNECT. An error has the text to send before the close, if there is one.
    fn connect(&mut self, id: PeerId, text: &[u8]) -> Result<(), Option<&'static str>> {
        // Serde would also take an array for a struct.
        if !text.starts_with(b"{") {
            return Err(None);
        }
        let said: Connect = serde_json::from_slice(text).map_err(|_| None)?;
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
