//! Clients and workers that speak in frames.

use std::collections::VecDeque;

use nearwire_proactor::Bytes;
use nearwire_wire::frame::Header;
use nearwire_wire::units::format_count;
use nearwire_wire::work::{CLIENT, CREDENTIALS, DATA, ERROR, UNAUTHORIZED, WORKER};

use super::{Hub, Port, Session, key};
use crate::input::{Source, Step};
use crate::router::{Hold, Name, Origin, Outcome, PeerId};

/// No message is longer until its peer has been let in.
const LONGEST_GREETING: u64 = 4096;
/// About what a reply that waits its turn takes beside its bytes.
const OVERHEAD: usize = 64;
const EXPECTED: &str =
    "the first message must have tag 2 for a client or 4 for a worker, and name a queue";

pub struct Client {
    pub queue: Name,
    /// A place for each request that has not been answered, in order.
    replies: VecDeque<Option<Outcome>>,
    /// The number of the first of those.
    first: u64,
    /// The bytes of the replies that wait there.
    pub parked: usize,
    /// While its backlog is at the limit.
    hold: Option<Hold>,
    /// Whether it is in [`Hub::waiting`].
    is_waiting: bool,
    pub has_ended: bool,
}

impl Client {
    pub fn is_owed(&self) -> bool {
        !self.replies.is_empty()
    }
}

fn weight(outcome: &Outcome) -> usize {
    let (Ok(bytes) | Err(bytes)) = outcome;
    OVERHEAD + bytes.len()
}

impl<P: Port> Hub<P> {
    pub(super) fn take_frame(&mut self, id: PeerId, source: Source<'_>) -> Step {
        if source.is_fresh && !self.admits(id) {
            return Step::Later;
        }
        let Some((len, tag, start)) = Header::parse(source.bytes) else { return Step::Partial };
        if len > self.longest(id) {
            self.frame(id, tag, Err(len));
            return Step::Took(len.saturating_add(start as u64));
        }
        let end = start + len as usize;
        let Some(payload) = source.bytes.get(start..end) else { return Step::Needs(end) };
        self.frame(id, tag, Ok(source.share(payload, &self.pool)));
        Step::Took(end as u64)
    }

    /// Takes a message from a port that has them whole.
    pub fn receive_frame(&mut self, id: PeerId, tag: u8, payload: &[u8]) {
        let len = payload.len() as u64;
        self.frame(
            id,
            tag,
            if len > self.longest(id) { Err(len) } else { Ok(self.pool.copy(payload)) },
        );
        self.relieve();
    }

    /// Whether a peer may begin another message. If not, it is touched when it may.
    pub fn admits(&mut self, id: PeerId) -> bool {
        let Session::Client(client) = &mut self.peers[key(id)].session else { return true };
        let is_full = self.router.is_full(&client.queue);
        if is_full && client.hold.is_none() && !std::mem::replace(&mut client.is_waiting, true) {
            self.waiting.entry(client.queue.clone()).or_default().push_back(id);
        }
        !is_full && client.hold.is_none()
    }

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
        match self.peers[key(id)].input.is_put_off() {
            true => self.receive(id, &[]),
            false => self.touch(id),
        }
    }

    fn longest(&self, id: PeerId) -> u64 {
        match self.peers[key(id)].session {
            Session::Stranger(_) => LONGEST_GREETING,
            _ => self.limits.max_message as u64,
        }
    }

    /// `payload` has the length of one that is too long.
    fn frame(&mut self, id: PeerId, tag: u8, payload: Result<Bytes, u64>) {
        let limit = self.limits.max_message as u64;
        let too_long = |what, len| {
            let [len, limit] = [len, limit].map(format_count);
            Bytes::from(format!("a {len}-byte {what} is over the broker's limit of {limit} bytes"))
        };
        let peer = &mut self.peers[key(id)];
        match (&mut peer.session, tag, payload) {
            (Session::Stranger(None), CLIENT | WORKER, Ok(name)) if self.credentials.is_none() => {
                self.admit(id, tag, &name);
            }
            (Session::Stranger(said @ None), CLIENT | WORKER, Ok(name)) => {
                *said = Some((tag, name))
            }
            (Session::Stranger(None), ..) => self.dismiss(id, EXPECTED),
            (Session::Stranger(Some((role, name))), _, shown) => {
                let (role, name, shown) = (*role, name.clone(), shown.unwrap_or_default());
                let mut parts = shown.splitn(2, |&byte| byte == 0);
                let [user, password] = [0; 2].map(|_| parts.next().unwrap_or_default());
                if tag == CREDENTIALS
                    && self.credentials.as_ref().is_some_and(|it| it.allow(&shown, user, password))
                {
                    peer.port.frame(CREDENTIALS, Bytes::new());
                    self.admit(id, role, &name);
                } else {
                    self.counts.refused += 1;
                    self.dismiss(id, UNAUTHORIZED);
                }
            }
            (Session::Client(client), DATA, payload) => {
                let number = client.first + client.replies.len() as u64;
                client.replies.push_back(None);
                match payload {
                    Ok(payload) => {
                        self.router.submit(
                            &client.queue,
                            Origin::Client { peer: id, number },
                            payload,
                            self.now,
                        );
                    }
                    Err(len) => self.settle(id, number, Err(too_long("request", len))),
                }
            }
            (Session::Worker, DATA | ERROR, payload) => {
                let outcome = payload.map_err(|len| too_long("reply", len));
                let outcome =
                    outcome.and_then(|bytes| if tag == DATA { Ok(bytes) } else { Err(bytes) });
                if !self.router.answer(id, outcome, self.now) {
                    self.dismiss(id, "a worker replied while it had no request");
                }
            }
            // None are needed. They are answered once, so that answers cannot pile up.
            (Session::Client(_) | Session::Worker, CREDENTIALS, _) if !peer.has_shown => {
                peer.has_shown = true;
                peer.port.frame(CREDENTIALS, Bytes::new());
                self.touch(id);
            }
            _ => self.dismiss(id, &format!("tag {tag} means nothing here")),
        }
        self.deliver_events();
    }

    fn admit(&mut self, id: PeerId, role: u8, name: &[u8]) {
        let queue = match self.router.open(name) {
            Ok(queue) => queue,
            Err(reason) => return self.dismiss(id, reason),
        };
        self.set_due(id, None);
        self.peers[key(id)].session = if role == WORKER {
            self.router.add_worker(id, &queue, self.now);
            Session::Worker
        } else {
            self.router.add_client(&queue);
            let (replies, first, parked, hold, is_waiting, has_ended) = Default::default();
            Session::Client(Client { queue, replies, first, parked, hold, is_waiting, has_ended })
        };
        self.touch(id);
    }

    /// Gives a client an outcome, once it has had those of its earlier requests.
    pub(super) fn settle(&mut self, id: PeerId, number: u64, outcome: Outcome) {
        let Some(peer) = self.peer(id) else { return };
        let Session::Client(client) = &mut peer.session else { return };
        client.parked += weight(&outcome);
        client.replies[(number - client.first) as usize] = Some(outcome);
        while let Some(outcome) = client.replies.front_mut().and_then(Option::take) {
            client.replies.pop_front();
            (client.first, client.parked) = (client.first + 1, client.parked - weight(&outcome));
            match outcome {
                Ok(reply) => peer.port.frame(DATA, reply),
                Err(reason) => peer.port.frame(ERROR, reason),
            }
        }
        if client.replies.capacity() > 4 * client.replies.len() + 64 {
            client.replies.shrink_to(2 * client.replies.len());
        }
        if client.has_ended && !client.is_owed() {
            return self.close(id);
        }
        self.weigh(id);
        self.touch(id);
    }

    /// Holds a client whose backlog is at the limit, or lets it go.
    fn weigh(&mut self, id: PeerId) {
        let peer = &mut self.peers[key(id)];
        let Session::Client(client) = &mut peer.session else { return };
        let unsent = peer.port.backlog();
        let except = (unsent == 0).then_some(client.first);
        let hold = (unsent + client.parked >= self.limits.backlog).then_some(Hold { except });
        if std::mem::replace(&mut client.hold, hold) != hold {
            self.router.hold(id, &client.queue, hold, self.now);
        }
    }

    /// For a client that has taken some of its backlog.
    pub(super) fn review(&mut self, id: PeerId) {
        self.weigh(id);
        self.resume(id);
    }
}
