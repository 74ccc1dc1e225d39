//! Counts the memory that is held for each peer, and cuts peers off at the limits.

use nearwire_wire::units::format_size;

use super::peer::{Protocol, Session, State, Transport, key};
use super::state::Engine;
use crate::job::PeerId;

impl<T: Transport> Engine<T> {
    /// Marks a peer as needing attention, and counts its memory again.
    #[inline]
    pub fn mark_dirty(&mut self, id: PeerId) {
        let peer = &mut self.peers[key(id)];
        if !std::mem::replace(&mut peer.is_dirty, true) {
            self.dirty.push_back(id);
        }
        let own = match &peer.session {
            Session::Client(client) => client.parked,
            Session::Nats(session) => session.subscribed,
            _ => 0,
        };
        let memory = peer.transport.backlog() + peer.input.len() + own;
        self.memory = self.memory + memory - peer.memory;
        peer.memory = memory;
    }

    /// While the total is over its limit, cuts off the peer for which most is held.
    #[inline]
    pub(super) fn enforce_total(&mut self) {
        while self.memory + self.router.bytes > self.limits.total {
            // Aborted peers are about to free their memory, so no other is cut off for it.
            let staying =
                self.peers.iter().map(|(_, peer)| peer).filter(|peer| peer.state != State::Aborted);
            let held: usize = staying.clone().map(|peer| peer.memory).sum();
            // Requests cannot be dropped, since their clients wait for them. However much they
            // take, the peers may keep half of the total.
            let allowed =
                self.limits.total.saturating_sub(self.router.bytes).max(self.limits.total / 2);
            let largest = staying.max_by_key(|peer| peer.memory).map(|peer| (peer.id, peer.state));
            match largest.filter(|_| held > allowed) {
                Some((id, State::Open)) => self.cut_off(id, "limits.total", self.limits.total),
                Some((id, _)) => self.abort(id),
                None => return,
            }
        }
    }

    pub(super) fn cut_off(&mut self, id: PeerId, setting: &str, limit: usize) {
        let peer = &mut self.peers[key(id)];
        let reason =
            format!("the broker holds too much for it, with {setting} at {}", format_size(limit));
        if let Some(warning) = &mut self.warning {
            warning.print(format_args!("{} is cut off: {reason}", peer.transport.describe()));
        }
        peer.transport.discard();
        self.counts.cut_off += 1;
        match peer.protocol {
            Protocol::Nats => self.close_with_error(id, "Slow Consumer"),
            _ => self.close_with_error(id, &format!("this connection is cut off: {reason}")),
        }
    }
}
