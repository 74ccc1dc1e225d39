//! Clients and workers that speak in frames.

use std::collections::VecDeque;

use nearwire_proactor::Bytes;
use nearwire_wire::frame::Header;
use nearwire_wire::units::format_count;
use nearwire_wire::work::{CLIENT, CREDENTIALS, DATA, ERROR, UNAUTHORIZED, WORKER};

use super::peer::{Client, Session, Transport, key};
use super::state::Engine;
use crate::config::Credentials;
use crate::reassembly::{Source, Step};
use crate::router::{Hold, Origin, Outcome, PeerId};

/// The limit on a message from a peer that has not been admitted.
const MAX_HANDSHAKE: u64 = 4096;
/// About how much memory a reply that waits its turn takes beside its bytes.
const OVERHEAD: usize = 64;
const EXPECTED: &str =
    "the first message must have tag 2 for a client or 4 for a worker, and name a queue";

fn reply_size(outcome: &Outcome) -> usize {
    let (Ok(bytes) | Err(bytes)) = outcome;
    OVERHEAD + bytes.len()
}

impl<T: Transport> Engine<T> {
    pub(super) fn take_frame(&mut self, id: PeerId, source: Source<'_>) -> Step {
        if source.is_fresh && !self.may_send(id) {
            return Step::Defer;
        }
        let Some((len, tag, start)) = Header::parse(source.bytes) else { return Step::Partial };
        if len > self.max_message(id) {
            self.handle_frame(id, tag, Err(len));
            return Step::Took(len.saturating_add(start as u64));
        }
        let end = start + len as usize;
        let Some(payload) = source.bytes.get(start..end) else { return Step::Needs(end) };
        self.handle_frame(id, tag, Ok(source.share(payload, &self.pool)));
        Step::Took(end as u64)
    }

    /// Takes a message from a transport that delivers them whole.
    pub fn receive_frame(&mut self, id: PeerId, tag: u8, payload: &[u8]) {
        let len = payload.len() as u64;
        let payload =
            if len > self.max_message(id) { Err(len) } else { Ok(self.pool.copy(payload)) };
        self.handle_frame(id, tag, payload);
        self.enforce_total();
    }

    /// Whether a peer may begin another message. If not, it is marked dirty as soon as it may.
    pub fn may_send(&mut self, id: PeerId) -> bool {
        let Session::Client(client) = &mut self.peers[key(id)].session else { return true };
        let is_full = self.router.is_full(&client.queue);
        if is_full && client.hold.is_none() && !std::mem::replace(&mut client.is_waiting, true) {
            self.waiting.entry(client.queue.clone()).or_default().push_back(id);
        }
        !is_full && client.hold.is_none()
    }

    /// Lets clients go on whose queue has room again, in the order in which they were stopped.
    pub(super) fn resume_waiting(&mut self) {
        while let Some(name) = self.waiting.keys().find(|name| !self.router.is_full(name)).cloned()
        {
            let line = self.waiting.get_mut(&name);
            let Some(id) = line.and_then(VecDeque::pop_front) else {
                self.waiting.remove(&name);
                continue;
            };
            if let Some(Session::Client(client)) = self.peer(id).map(|peer| &mut peer.session) {
                client.is_waiting = false;
                self.resume(id);
            }
        }
    }

    fn resume(&mut self, id: PeerId) {
        match self.peers[key(id)].input.is_deferred() {
            true => self.receive(id, &[]),
            false => self.mark_dirty(id),
        }
    }

    fn max_message(&self, id: PeerId) -> u64 {
        match self.peers[key(id)].session {
            Session::Handshake(_) => MAX_HANDSHAKE,
            _ => self.limits.max_message as u64,
        }
    }

    /// For a frame that is over the limit, `payload` is an error with its length.
    fn handle_frame(&mut self, id: PeerId, tag: u8, payload: Result<Bytes, u64>) {
        let limit = self.limits.max_message as u64;
        let too_long = |what, len| {
            let [len, limit] = [len, limit].map(format_count);
            Bytes::from(format!("a {len}-byte {what} is over the broker's limit of {limit} bytes"))
        };
        let peer = &mut self.peers[key(id)];
        match (&mut peer.session, tag, payload) {
            (Session::Handshake(None), CLIENT | WORKER, Ok(name)) if self.credentials.is_none() => {
                self.admit(id, tag, &name);
            }
            (Session::Handshake(said @ None), CLIENT | WORKER, Ok(name)) => {
                *said = Some((tag, name))
            }
            (Session::Handshake(None), ..) => self.close_with_error(id, EXPECTED),
            (Session::Handshake(Some((role, name))), _, shown) => {
                let (role, name) = (*role, name.clone());
                // It is a token, or a user and a password with a NUL between them.
                let shown = shown.unwrap_or_default();
                let mut parts = shown.splitn(2, |&byte| byte == 0);
                let user = parts.next().unwrap_or_default();
                let password = parts.next().unwrap_or_default();
                let allows = |wanted: &Credentials| wanted.allow(&shown, user, password);
                if tag == CREDENTIALS && self.credentials.as_ref().is_some_and(allows) {
                    peer.transport.send_frame(CREDENTIALS, Bytes::new());
                    self.admit(id, role, &name);
                } else {
                    self.counts.refused += 1;
                    self.close_with_error(id, UNAUTHORIZED);
                }
            }
            (Session::Client(client), DATA, payload) => {
                let number = client.first + client.replies.len() as u64;
                client.replies.push_back(None);
                match payload {
                    Ok(payload) => {
                        let origin = Origin::Client { peer: id, number };
                        self.router.submit(&client.queue, origin, payload, self.now);
                    }
                    Err(len) => self.complete_request(id, number, Err(too_long("request", len))),
                }
            }
            (Session::Worker, DATA | ERROR, payload) => {
                let outcome = payload.map_err(|len| too_long("reply", len));
                let outcome =
                    outcome.and_then(|bytes| if tag == DATA { Ok(bytes) } else { Err(bytes) });
                if !self.router.answer(id, outcome, self.now) {
                    self.close_with_error(id, "a worker replied while it had no request");
                }
            }
            // Credentials that were not needed are accepted, but only once. Otherwise a peer that
            // never reads could make the answers pile up.
            (Session::Client(_) | Session::Worker, CREDENTIALS, _)
                if !peer.has_sent_credentials =>
            {
                peer.has_sent_credentials = true;
                peer.transport.send_frame(CREDENTIALS, Bytes::new());
                self.mark_dirty(id);
            }
            _ => self.close_with_error(id, &format!("tag {tag} means nothing here")),
        }
        self.deliver_events();
    }

    fn admit(&mut self, id: PeerId, role: u8, name: &[u8]) {
        let queue = match self.router.open(name) {
            Ok(queue) => queue,
            Err(reason) => return self.close_with_error(id, reason),
        };
        self.set_timer(id, None);
        self.peers[key(id)].session = if role == WORKER {
            self.router.add_worker(id, &queue, self.now);
            Session::Worker
        } else {
            self.router.add_client(&queue);
            Session::Client(Client { queue, ..Client::default() })
        };
        self.mark_dirty(id);
    }

    /// Records a request's outcome, and sends the client all outcomes that are now next in order.
    pub(super) fn complete_request(&mut self, id: PeerId, number: u64, outcome: Outcome) {
        let Some(peer) = self.peer(id) else { return };
        let Session::Client(client) = &mut peer.session else { return };
        client.parked += reply_size(&outcome);
        client.replies[(number - client.first) as usize] = Some(outcome);
        while let Some(outcome) = client.replies.front_mut().and_then(Option::take) {
            client.replies.pop_front();
            client.first += 1;
            client.parked -= reply_size(&outcome);
            match outcome {
                Ok(reply) => peer.transport.send_frame(DATA, reply),
                Err(reason) => peer.transport.send_frame(ERROR, reason),
            }
        }
        if client.replies.capacity() > 4 * client.replies.len() + 64 {
            client.replies.shrink_to(2 * client.replies.len());
        }
        if client.has_ended && !client.awaits_replies() {
            return self.close(id);
        }
        self.update_hold(id);
        self.mark_dirty(id);
    }

    /// Puts a client on hold if its backlog is at the limit, and lifts the hold if not.
    fn update_hold(&mut self, id: PeerId) {
        let peer = &mut self.peers[key(id)];
        let Session::Client(client) = &mut peer.session else { return };
        let unsent = peer.transport.backlog();
        // With nothing unsent, reading cannot shrink the backlog. Only the oldest request's reply
        // can, so that request must still run.
        let except = (unsent == 0).then_some(client.first);
        let hold = (unsent + client.parked >= self.limits.backlog).then_some(Hold { except });
        if std::mem::replace(&mut client.hold, hold) != hold {
            self.router.hold(id, &client.queue, hold, self.now);
        }
    }

    /// Lets a client go on, if it has taken enough of its backlog.
    pub(super) fn client_has_read(&mut self, id: PeerId) {
        self.update_hold(id);
        self.resume(id);
    }
}
