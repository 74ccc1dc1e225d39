//! A NATS client's commands, answered as nats-server answers them.

use nearwire_net::Outbox;
use nearwire_wire::Parsed;
use nearwire_wire::nats::{Command, is_literal, parse_command};
use serde_json::json;

use super::peer::{NatsSession, Protocol, Session, Transport, key};
use super::state::{Engine, ServerInfo};
use crate::connect::Connect;
use crate::credentials::Shown;
use crate::job::PeerId;
use crate::reassembly::{Source, Step};

/// The release of nats-server whose core protocol this matches. Clients choose features by it.
const VERSION: &str = "2.9.10";
const MAX_UNANSWERED_PINGS: u8 = 2;

pub fn write_error(outbox: &mut Outbox, text: &str) {
    outbox.write(format!("-ERR '{text}'\r\n").as_bytes());
}

impl<T: Transport> Engine<T> {
    pub(super) fn nats(&mut self, id: PeerId) -> Option<(&mut NatsSession, &mut T)> {
        let peer = self.peers.get_mut(key(id))?;
        let Session::Nats(session) = &mut peer.session else { return None };
        Some((session, &mut peer.transport))
    }

    /// Sends INFO. During a drain it announces lame duck mode, so that clients move to another
    /// server.
    pub(super) fn send_info(&mut self, id: PeerId) {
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
            ("auth_required", self.needs_credentials()),
            ("tls_required", *is_secure),
            ("ldm", self.is_draining()),
        ];
        for (name, is_set) in flags {
            if is_set {
                info[name] = true.into();
            }
        }
        let Some((_, transport)) = self.nats(id) else { return };
        if let Some(address) = transport.address() {
            info["client_ip"] = json!(address.ip());
        }
        transport.outbox().write(format!("INFO {info} \r\n").as_bytes());
        self.mark_dirty(id);
    }

    /// Runs when a client's timer ends. It pings a silent client, and closes one that is late with
    /// its handshake or has stayed silent.
    pub(super) fn ping(&mut self, id: PeerId) {
        let (is_secure, interval) = (self.info.is_secure, self.limits.ping_interval);
        let now = self.now;
        let Some((session, transport)) = self.nats(id) else { return };
        if is_secure && !session.has_sent_command {
            return self.refuse_plain(id);
        }
        if !session.is_allowed {
            return self.close_with_error(id, "Authentication Timeout");
        }
        // A ping cannot pass a backlog, so a client that is working through one cannot answer.
        // The kernel holds megabytes of that backlog, and takes more only in large steps.
        let before = std::mem::replace(&mut session.undelivered, transport.undelivered());
        let is_reading = (!before.is_empty() && session.undelivered.start > before.start)
            || (transport.backlog() > 0
                && session.last_read.is_some_and(|then| now < then + interval));
        if std::mem::take(&mut session.is_active) || is_reading {
            session.unanswered_pings = 0;
            return self.set_timer(id, Some(interval));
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
        let Some((session, transport)) = self.nats(id) else { return Step::Stop };
        let parsed = parse_command(source.bytes, session.max_payload);
        if !session.is_allowed && session.has_sent_command {
            // Its CONNECT is being checked.
            return Step::Defer;
        }
        if !session.is_allowed && (!matches!(source.bytes[0], b'C' | b'c') || parsed.is_err()) {
            self.refuse(id);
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
        // Whether a verbose client gets `+OK` afterwards.
        let acknowledge = match command {
            Command::PublishWithHeaders(_) if !session.headers => {
                self.close(id);
                false
            }
            Command::Publish(message) | Command::PublishWithHeaders(message) => {
                if session.pedantic && !is_literal(message.subject) {
                    write_error(transport.outbox(), "Invalid Publish Subject");
                }
                if session.verbose {
                    transport.outbox().write(b"+OK\r\n");
                }
                self.publish(id, message, source);
                false
            }
            Command::Subscribe { subject, group, sid } => self.subscribe(id, subject, group, sid),
            Command::Unsubscribe { sid, after } => {
                self.limit_subscription(id, sid, after);
                true
            }
            Command::Connect(text) => {
                self.connect(id, text);
                false
            }
            Command::Ping => {
                transport.outbox().write(b"PONG\r\n");
                false
            }
            Command::Pong => {
                session.is_active = false;
                false
            }
            Command::Ignored => false,
        };
        let limit = self.limits.backlog;
        match self.nats(id) {
            Some((_, transport)) if transport.backlog() > limit => self.overflow(id),
            Some((session, transport)) => {
                if acknowledge && session.verbose {
                    transport.outbox().write(b"+OK\r\n");
                }
                if is_first && session.is_allowed {
                    self.set_timer(id, Some(self.limits.ping_interval));
                }
            }
            None => {}
        }
        Step::Took(len as u64)
    }

    fn connect(&mut self, id: PeerId, text: &[u8]) {
        let said = Connect::parse(text);
        let (Some(said), Some((session, _))) = (said, self.nats(id)) else { return self.close(id) };
        for (setting, given) in [
            (&mut session.verbose, said.verbose),
            (&mut session.pedantic, said.pedantic),
            (&mut session.echo, said.echo),
            (&mut session.headers, said.headers),
            (&mut session.no_responders, said.no_responders),
        ] {
            *setting = given.unwrap_or(*setting);
        }
        session.protocol = said.protocol.unwrap_or(session.protocol);
        session.is_allowed = false;
        session.is_active = false;
        let [token, user, password] = [said.auth_token, said.user, said.pass]
            .map(|text| text.unwrap_or_default().into_bytes().into());
        self.log_in(id, Shown { token, user, password });
    }

    /// Answers a CONNECT whose credentials are right.
    pub(super) fn finish_connect(&mut self, id: PeerId) {
        let Some((session, transport)) = self.nats(id) else { return };
        if !matches!(session.protocol, 0 | 1) {
            return self.close_with_error(id, "invalid client protocol");
        }
        if session.no_responders && !session.headers {
            return self.close_with_error(id, "no responders requires headers support");
        }
        session.is_allowed = true;
        if session.verbose {
            transport.outbox().write(b"+OK\r\n");
        }
        self.set_timer(id, Some(self.limits.ping_interval));
    }
}
