//! Applies new limits and credentials to the peers that are connected.

use super::peer::{Protocol, Session, Transport, key};
use super::state::Engine;
use crate::config::Limits;
use crate::credentials::{Credentials, Verifier};
use crate::job::PeerId;

impl<T: Transport> Engine<T> {
    pub fn reload(&mut self, limits: Limits, credentials: Option<Credentials>) {
        let peers = self.ids(|protocol| protocol != Protocol::Metrics);
        let old = std::mem::replace(&mut self.limits, limits.clone());
        if credentials != self.verifier.wanted {
            self.verifier = Verifier::new(credentials);
            peers.iter().for_each(|&id| self.apply_credentials(id));
        }
        self.router.set_limits(limits, self.now);
        peers.iter().for_each(|&id| self.apply_limits(id, &old));
        self.enforce_total();
        self.deliver_events();
    }

    /// A peer stays if what it showed when it came is right by the new credentials too.
    fn apply_credentials(&mut self, id: PeerId) {
        let is_needed = self.verifier.wanted.is_some();
        let peer = &mut self.peers[key(id)];
        match &mut peer.session {
            _ if peer.awaits_login => self.judge(id),
            // These have yet to say who they are.
            Session::Nats(session) if !session.has_sent_command => {
                session.is_allowed = !is_needed;
                if is_needed {
                    self.set_timer(id, Some(self.limits.handshake_timeout));
                }
            }
            Session::Handshake(_) if is_needed && peer.due.is_none() => {
                self.set_timer(id, Some(self.limits.handshake_timeout))
            }
            Session::Nats(_) | Session::Client(_) | Session::Worker => self.judge(id),
            Session::Handshake(_) | Session::Metrics | Session::Gone => {}
        }
    }

    fn apply_limits(&mut self, id: PeerId, old: &Limits) {
        let Limits { max_payload, ping_interval, backlog, .. } = self.limits;
        let peer = &mut self.peers[key(id)];
        match &mut peer.session {
            Session::Nats(_) if peer.transport.backlog() > backlog => self.overflow(id),
            Session::Nats(session) => {
                // A client may go on by what it was told before, so its own limit never falls.
                session.max_payload = session.max_payload.max(max_payload);
                let is_pinged = session.is_allowed && session.has_sent_command;
                if max_payload != old.max_payload && session.takes_updates() {
                    self.send_info(id);
                }
                if ping_interval != old.ping_interval && is_pinged {
                    self.set_timer(id, Some(ping_interval));
                }
            }
            Session::Client(_) if backlog != old.backlog => self.client_has_read(id),
            _ => {}
        }
    }
}
