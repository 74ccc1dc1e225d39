//! Lets peers in by their credentials, in either protocol.
//!
//! The engine does not compare a secret with a hash itself, since that would hold up every peer. It
//! hands out one check at a time. Meanwhile a new peer's further input waits.

use std::time::Duration;

use nearwire_wire::work::UNAUTHORIZED;

use super::peer::{Protocol, Session, Transport, key};
use super::state::Engine;
use crate::credentials::{HashCheck, Shown, Verdict};
use crate::job::PeerId;

/// How long a new peer waits for its check, behind those of others.
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

impl<T: Transport> Engine<T> {
    pub fn wants_credentials(&self) -> bool {
        self.verifier.wanted.is_some()
    }

    /// Admits or refuses a peer that has shown its credentials, now or after a check.
    pub(super) fn log_in(&mut self, id: PeerId, shown: Shown) {
        self.keep_credentials(id, shown);
        self.judge(id);
        if self.unchecked.contains(&id) {
            self.peers[key(id)].awaits_login = true;
            self.set_timer(id, Some(CHECK_TIMEOUT));
        }
    }

    /// They are judged again when a reload changes what is wanted.
    pub(super) fn keep_credentials(&mut self, id: PeerId, shown: Shown) {
        self.peers[key(id)].shown = (shown != Shown::default()).then(|| Box::new(shown));
    }

    /// Acts on the verdict on a peer, or puts it in line for a check.
    pub(super) fn judge(&mut self, id: PeerId) {
        match self.verdict(id) {
            Verdict::Right => self.accept(id),
            Verdict::Wrong => self.refuse(id),
            Verdict::Needs(_) => _ = self.unchecked.insert(id),
        }
    }

    /// Gives a check to run elsewhere, unless one is running. Its result goes to
    /// [`finish_check`](Self::finish_check).
    #[inline]
    pub fn next_check(&mut self) -> Option<HashCheck> {
        let &id = self.unchecked.first().filter(|_| !self.is_checking)?;
        let Verdict::Needs(check) = self.verdict(id) else { return None };
        self.is_checking = true;
        Some(check)
    }

    /// One result serves all the peers that it says something about.
    pub fn finish_check(&mut self, check: &HashCheck, has_passed: bool) {
        self.is_checking = false;
        if has_passed {
            self.verifier.learn(check);
        }
        for id in self.unchecked.clone() {
            // The input of a peer that was accepted just now can have closed this one.
            if !self.unchecked.contains(&id) {
                continue;
            }
            match self.verdict(id) {
                Verdict::Right => self.accept(id),
                Verdict::Needs(own) if own != *check => {}
                Verdict::Needs(_) | Verdict::Wrong => self.refuse(id),
            }
        }
    }

    pub(super) fn refuse(&mut self, id: PeerId) {
        self.counts.refused += 1;
        match self.peers[key(id)].protocol {
            Protocol::Nats => self.close_with_error(id, "Authorization Violation"),
            _ => self.close_with_error(id, UNAUTHORIZED),
        }
    }

    fn accept(&mut self, id: PeerId) {
        self.unchecked.remove(&id);
        let peer = &mut self.peers[key(id)];
        let has_waited = std::mem::take(&mut peer.awaits_login);
        match &peer.session {
            Session::Nats(session) if !session.is_allowed => self.finish_connect(id),
            Session::Handshake(Some(_)) => self.finish_handshake(id),
            _ => {}
        }
        if has_waited {
            self.resume(id);
        }
    }

    fn verdict(&self, id: PeerId) -> Verdict {
        self.verifier.judge(self.peers[key(id)].shown.as_deref().unwrap_or(&Shown::default()))
    }
}
