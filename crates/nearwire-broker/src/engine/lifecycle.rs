//! A peer from its arrival to its removal.

use std::time::Duration;

use nearwire_wire::work;

use super::nats;
use super::peer::{FIRST_ID, NatsSession, Order, Peer, Protocol, Session, State, Transport, key};
use super::state::Engine;
use crate::job::{Origin, PeerId};
use crate::reassembly::{Input, Step};
use crate::router::Event;

/// How long a peer that is being closed has to take its last bytes.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a worker that cannot be written to is still read.
const LAST_ANSWERS_TIMEOUT: Duration = Duration::from_millis(500);

impl<T: Transport> Engine<T> {
    /// A peer that uses TLS or needs credentials has `handshake_timeout` to be done with those.
    pub fn add(&mut self, transport: T, protocol: Protocol, is_secure: bool) -> PeerId {
        self.serial = self.serial.checked_add(1).unwrap_or(1);
        let id = u64::from(self.serial) * FIRST_ID + self.peers.vacant_key() as u64;
        let session = match protocol {
            Protocol::Frames => Session::Handshake(None),
            Protocol::Nats => {
                let session = NatsSession::new(!self.needs_credentials(), self.limits.max_payload);
                Session::Nats(Box::new(session))
            }
            Protocol::Metrics => Session::Metrics,
        };
        self.peers.insert(Peer {
            transport,
            state: State::Open,
            input: Input::default(),
            id,
            protocol,
            session,
            due: None,
            memory: 0,
            is_dirty: false,
            has_sent_credentials: false,
            shown: None,
            awaits_login: false,
        });
        self.peer_counts[protocol as usize] += 1;
        if is_secure || self.needs_credentials() || protocol == Protocol::Metrics {
            self.set_timer(id, Some(self.limits.handshake_timeout));
        } else if protocol == Protocol::Nats {
            self.set_timer(id, Some(self.limits.ping_interval));
        }
        if protocol == Protocol::Nats {
            self.send_info(id);
        }
        if protocol != Protocol::Metrics && self.connections() > self.limits.connections {
            self.counts.refused += 1;
            self.close_with_error(id, "maximum connections exceeded");
            self.set_timer(id, Some(self.limits.handshake_timeout));
        }
        self.mark_dirty(id);
        id
    }

    /// Takes bytes from a peer. With none, it goes on with the input that was deferred.
    pub fn receive(&mut self, id: PeerId, received: &[u8]) {
        let Some(peer) = self.peer(id) else { return };
        let protocol = peer.protocol;
        if let Session::Nats(session) = &mut peer.session {
            // Even a part of a message counts, since a pong cannot pass it on a slow link.
            session.unanswered_pings = 0;
            session.is_active = true;
        }
        let mut input = std::mem::take(&mut peer.input);
        let fed = input.feed(received, &self.pool.clone(), |source| match protocol {
            _ if self.peers[key(id)].state != State::Open => Step::Stop,
            Protocol::Frames => self.take_frame(id, source),
            Protocol::Nats => self.take_command(id, source),
            Protocol::Metrics => self.take_http(id, source.bytes),
        });
        if fed.is_err() {
            self.close_with_error(id, "the broker has no memory for a message of that size");
        }
        let peer = &mut self.peers[key(id)];
        if peer.state == State::Open {
            peer.input = input;
        }
        self.mark_dirty(id);
        self.enforce_total();
    }

    /// Says that a peer sends no more. A client without ids still gets the replies that it is owed.
    /// One with ids has gone, since on TCP nothing else tells a close from that.
    pub fn end_input(&mut self, id: PeerId) {
        match self.peer(id).map(|peer| &mut peer.session) {
            Some(Session::Client(client)) if client.has_ended => {}
            Some(Session::Client(client))
                if client.open > 0 && matches!(client.order, Order::OfRequests(_)) =>
            {
                client.has_ended = true;
                self.check_departure(id);
            }
            Some(_) => self.close(id),
            None => {}
        }
    }

    /// Says that a peer can be sent no more. `None` if it is to be removed. A worker is read to its
    /// end first: it may have answered several requests before it left, and those must not run again.
    pub fn end_output(&mut self, id: PeerId) -> Option<()> {
        let peer = self.peer(id).filter(|peer| matches!(peer.session, Session::Worker))?;
        peer.transport.discard();
        if peer.due.is_none() {
            self.router.retire_worker(id);
            self.set_timer(id, Some(LAST_ANSWERS_TIMEOUT));
        }
        Some(())
    }

    /// Says that a peer has taken some of its backlog.
    pub fn progress(&mut self, id: PeerId) {
        let now = self.now;
        match self.peer(id).map(|peer| &mut peer.session) {
            Some(Session::Nats(session)) => session.last_read = Some(now),
            Some(Session::Client(_)) => self.client_has_read(id),
            Some(_) => {}
            None => return,
        }
        self.mark_dirty(id);
    }

    pub fn remove(&mut self, id: PeerId) -> Option<T> {
        self.peer(id)?;
        self.leave(id);
        self.set_timer(id, None);
        let peer = self.peers.remove(key(id));
        self.peer_counts[peer.protocol as usize] -= 1;
        self.memory -= peer.memory;
        Some(peer.transport)
    }

    /// Whether a peer's socket should be read.
    pub fn wants_input(&self, id: PeerId) -> bool {
        let peer = &self.peers[key(id)];
        !peer.input.is_deferred() && !matches!(&peer.session, Session::Nats(it) if it.is_slowed)
    }

    /// Gives the next peer whose I/O needs attention. When there is none, it first resumes the
    /// clients whose queue has room again.
    pub fn next_dirty(&mut self) -> Option<PeerId> {
        self.deliver_events();
        if self.dirty.is_empty() {
            if let Some(id) = self.router.largest_held() {
                self.cut_off(id, "limits.total", self.limits.total);
            }
            self.resume_waiting();
        }
        loop {
            let id = self.dirty.pop_front()?;
            if let Some(peer) = self.peer(id) {
                peer.is_dirty = false;
                return Some(id);
            }
        }
    }

    /// Carries out what the router has decided.
    pub(super) fn deliver_events(&mut self) {
        while let Some(event) = self.router.next_event() {
            match event {
                Event::Assign(id, payload) => {
                    if let Some(peer) = self.peer(id).filter(|peer| peer.state == State::Open) {
                        peer.transport.send_frame(work::DATA, payload);
                        self.mark_dirty(id);
                    }
                }
                Event::Finish(
                    Origin::Client { peer, number } | Origin::Call { peer, number },
                    outcome,
                ) => self.complete_request(peer, number, outcome),
                Event::Finish(Origin::Subject(subject), outcome) => {
                    self.answer_subject(&subject, outcome)
                }
            }
        }
        self.plan_expiry();
    }

    /// Tells a peer why, and closes it.
    pub(super) fn close_with_error(&mut self, id: PeerId, reason: &str) {
        let peer = &mut self.peers[key(id)];
        match peer.protocol {
            _ if peer.state != State::Open => return,
            Protocol::Frames => peer.transport.send_frame(work::ERROR, reason.to_owned().into()),
            Protocol::Nats => nats::write_error(peer.transport.outbox(), reason),
            Protocol::Metrics => {}
        }
        self.close(id);
    }

    /// Closes a peer once it has what is in its outbox.
    pub fn close(&mut self, id: PeerId) {
        if self.peers[key(id)].state == State::Open {
            self.peers[key(id)].state = State::Closing;
            self.leave(id);
            self.set_timer(id, Some(CLOSE_TIMEOUT));
        }
        self.mark_dirty(id);
    }

    /// Has a peer removed without waiting for it to take its outbox.
    pub(super) fn abort(&mut self, id: PeerId) {
        self.close(id);
        self.peers[key(id)].state = State::Aborted;
    }

    /// Takes a peer out of the queues and the subjects. The events of that are delivered later.
    fn leave(&mut self, id: PeerId) {
        self.unchecked.remove(&id);
        let peer = &mut self.peers[key(id)];
        peer.input = Input::default();
        peer.awaits_login = false;
        match std::mem::replace(&mut peer.session, Session::Gone) {
            Session::Client(client) => {
                if client.is_waiting
                    && let Some(line) = self.waiting.get_mut(&client.queue)
                {
                    line.retain(|&other| other != id);
                }
                self.router.remove_client(id, &client.queue, client.open > 0)
            }
            Session::Worker => self.router.remove_worker(id, self.now),
            Session::Nats(session) => session.sids.values().for_each(|&key| self.unsubscribe(key)),
            Session::Handshake(_) | Session::Metrics | Session::Gone => {}
        }
    }
}
