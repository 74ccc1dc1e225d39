//! A client's requests and their answers, and when it is held back.

use std::collections::VecDeque;
use std::time::Duration;

use nearwire_proactor::Bytes;
use nearwire_wire::work::{DATA, ERROR};

use super::peer::{Order, Session, Transport, key};
use super::state::Engine;
use crate::job::{Origin, PeerId};
use crate::router::{Hold, Outcome};

/// About how much memory a reply that waits its turn takes beside its bytes.
const OVERHEAD: usize = 64;
/// How often a client that is not being read is checked for having gone.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

fn reply_size(outcome: &Outcome) -> usize {
    let (Ok(bytes) | Err(bytes)) = outcome;
    OVERHEAD + bytes.len()
}

fn send_outcome(transport: &mut impl Transport, outcome: Outcome) {
    match outcome {
        Ok(reply) => transport.send_frame(DATA, reply),
        Err(reason) => transport.send_frame(ERROR, reason),
    }
}

impl<T: Transport> Engine<T> {
    /// Whether a peer may begin a message with `tag`. If not, it is marked dirty as soon as it may.
    /// Once it is logged in, only a request has to wait, so that a cancel can make room in a full queue.
    pub fn may_send(&mut self, id: PeerId, tag: u8) -> bool {
        let peer = &mut self.peers[key(id)];
        let (Session::Client(client), DATA) = (&mut peer.session, tag) else {
            return !peer.awaits_login;
        };
        let is_full = self.router.is_full(&client.queue);
        if is_full && client.hold.is_none() && !std::mem::replace(&mut client.is_waiting, true) {
            self.waiting.entry(client.queue.clone()).or_default().push_back(id);
        }
        let may_send = !is_full && client.hold.is_none();
        if !may_send && self.peers[key(id)].due.is_none() {
            self.set_timer(id, Some(CHECK_INTERVAL));
        }
        may_send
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

    pub(super) fn resume(&mut self, id: PeerId) {
        match self.peers[key(id)].input.is_deferred() {
            true => self.receive(id, &[]),
            false => self.mark_dirty(id),
        }
    }

    /// Numbers a client's request, and queues it. One that is an error fails with that reason.
    pub(super) fn take_request(&mut self, id: PeerId, request: Result<Bytes, Bytes>) {
        let Session::Client(client) = &mut self.peers[key(id)].session else { return };
        let number = client.requests;
        client.requests += 1;
        client.open += 1;
        let origin = match &mut client.order {
            Order::OfRequests(replies) => {
                replies.push_back(None);
                Origin::Client { peer: id, number }
            }
            Order::AsReady => Origin::Call { peer: id, number },
        };
        match request {
            Ok(payload) => self.router.submit(&client.queue, origin, payload, self.now),
            Err(reason) => self.complete_request(id, number, Err(reason)),
        }
    }

    /// Ends a request without an answer. It is no fault if it has ended already, since the client
    /// cannot know of an answer that is on its way.
    pub(super) fn cancel_request(&mut self, id: PeerId, number: u64) {
        if let Session::Client(client) = &mut self.peers[key(id)].session
            && self.router.cancel(id, number, &client.queue)
        {
            client.open -= 1;
            self.mark_dirty(id);
        }
    }

    /// Records a request's outcome, and sends the client all outcomes that are now due.
    pub(super) fn complete_request(&mut self, id: PeerId, number: u64, outcome: Outcome) {
        let Some(peer) = self.peer(id) else { return };
        let Session::Client(client) = &mut peer.session else { return };
        match &mut client.order {
            Order::AsReady => {
                // An error always has its id, which tells it from the reason for a close.
                if number != client.answers_next || outcome.is_err() {
                    peer.transport.send_id(number);
                }
                send_outcome(&mut peer.transport, outcome);
                client.answers_next = number + 1;
                client.open -= 1;
            }
            Order::OfRequests(replies) => {
                client.parked += reply_size(&outcome);
                replies[(number - client.answers_next) as usize] = Some(outcome);
                while let Some(outcome) = replies.front_mut().and_then(Option::take) {
                    replies.pop_front();
                    client.answers_next += 1;
                    client.open -= 1;
                    client.parked -= reply_size(&outcome);
                    send_outcome(&mut peer.transport, outcome);
                }
                if replies.capacity() > 4 * replies.len() + 64 {
                    replies.shrink_to(2 * replies.len());
                }
            }
        }
        if client.has_ended && client.open == 0 {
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
        let except = (unsent == 0).then_some(client.answers_next);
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

    /// Drops a client that is not being read, if it has gone. No read would show that, so it is
    /// checked again later.
    pub(super) fn check_departure(&mut self, id: PeerId) {
        let peer = &mut self.peers[key(id)];
        let Session::Client(client) = &peer.session else { return };
        let is_unread = client.has_ended || client.is_waiting || client.hold.is_some();
        if is_unread && peer.transport.has_gone(matches!(client.order, Order::AsReady)) {
            self.abort(id);
        } else if is_unread {
            self.set_timer(id, Some(CHECK_INTERVAL));
        }
    }
}
