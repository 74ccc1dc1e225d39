//! The broker without I/O. It takes peers, their bytes and the time, and fills their outboxes.

mod clock;
mod frames;
mod nats;
mod probe;
mod publish;
#[cfg(test)]
mod simulation;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use nearwire_net::{Notice, Outbox};
use nearwire_proactor::Bytes;
use nearwire_wire::frame::Header;
use nearwire_wire::units::format_size;
use nearwire_wire::work;
use slab::Slab;

pub use self::nats::Greeting;

use self::publish::Subscription;
use crate::config::{Credentials, Limits};
use crate::input::{Input, Pool, Step};
use crate::router::{Event, Name, Origin, PeerId, Router};
use crate::subjects::Subjects;

/// A peer's id is its serial number above its key, so ids below this are free for other uses.
pub const FIRST_ID: u64 = 1 << 32;
/// How long a peer that is being closed has to take its last bytes.
const FAREWELL: Duration = Duration::from_secs(60);

/// The way to a peer.
pub trait Port {
    fn outbox(&mut self) -> &mut Outbox;

    /// How many bytes the peer has not taken.
    fn backlog(&self) -> usize;

    /// Names the peer in the log.
    fn describe(&self) -> String;

    fn frame(&mut self, tag: u8, payload: Bytes) {
        write_frame(self.outbox(), tag, payload);
    }

    /// Drops the messages of which nothing has been sent.
    fn discard(&mut self) {
        self.outbox().take();
    }
}

pub fn write_frame(outbox: &mut Outbox, tag: u8, payload: Bytes) {
    outbox.reserve(10 + payload.len().min(2048)).extend(Header::new(payload.len(), tag).as_bytes());
    outbox.share(payload);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Frames,
    Nats,
    /// HTTP, for metrics and health.
    Probe,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Open,
    /// Its input is discarded, and it is to be closed once its outbox is sent.
    Closing,
    /// It is to be removed now.
    Over,
}

enum Session {
    /// Frames, with what the peer has said it is, until it has shown its credentials.
    Stranger(Option<(u8, Bytes)>),
    Client(frames::Client),
    Worker,
    Nats(Box<nats::Session>),
    Probe,
    Gone,
}

pub struct Peer<P> {
    pub port: P,
    pub state: State,
    pub input: Input,
    id: PeerId,
    protocol: Protocol,
    session: Session,
    due: Option<Instant>,
    /// Its share of [`Hub::weight`].
    weight: usize,
    is_touched: bool,
    /// Whether it has sent credentials that were not needed.
    has_shown: bool,
}

#[derive(Default)]
struct Counts {
    published: u64,
    published_bytes: u64,
    delivered: u64,
    cut_off: u64,
    refused: u64,
}

pub struct Hub<P> {
    limits: Limits,
    credentials: Option<Credentials>,
    greeting: Greeting,
    pub now: Instant,
    peers: Slab<Peer<P>>,
    /// How many there are of each [`Protocol`].
    census: [usize; 3],
    serial: u32,
    router: Router,
    /// Clients that a full queue holds back, first come first.
    waiting: HashMap<Name, VecDeque<PeerId>>,
    subjects: Subjects,
    subscriptions: Slab<Subscription>,
    pool: Pool,
    /// Peers whose port needs attention.
    touched: VecDeque<PeerId>,
    /// The bytes that are held for all peers, apart from their requests.
    weight: usize,
    times: clock::Times,
    dues: BTreeSet<(Instant, PeerId)>,
    random: fastrand::Rng,
    counts: Counts,
    notice: Option<Notice>,
}

fn key(id: PeerId) -> usize {
    (id % FIRST_ID) as usize
}

impl<P: Port> Hub<P> {
    /// With a `notice`, it tells standard error of peers that it cuts off.
    pub fn new(
        limits: Limits,
        credentials: Option<Credentials>,
        greeting: Greeting,
        notice: Option<Notice>,
        now: Instant,
    ) -> Self {
        Self {
            router: Router::new(limits.clone()),
            limits,
            credentials,
            greeting,
            now,
            peers: Slab::new(),
            census: [0; 3],
            serial: 0,
            waiting: HashMap::new(),
            subjects: Subjects::new(),
            subscriptions: Slab::new(),
            pool: Pool::default(),
            touched: VecDeque::new(),
            weight: 0,
            times: clock::Times::default(),
            dues: BTreeSet::new(),
            random: fastrand::Rng::with_seed(1),
            counts: Counts::default(),
            notice,
        }
    }

    pub fn peer(&mut self, id: PeerId) -> Option<&mut Peer<P>> {
        self.peers.get_mut(key(id)).filter(|peer| peer.id == id)
    }

    /// A peer that uses TLS or needs credentials has `handshake_timeout` to be done with those.
    pub fn add(&mut self, port: P, protocol: Protocol, is_secure: bool) -> PeerId {
        self.serial = self.serial.checked_add(1).unwrap_or(1);
        let id = u64::from(self.serial) * FIRST_ID + self.peers.vacant_key() as u64;
        let session = match protocol {
            Protocol::Frames => Session::Stranger(None),
            Protocol::Nats => {
                Session::Nats(Box::new(nats::Session::new(self.credentials.is_none())))
            }
            Protocol::Probe => Session::Probe,
        };
        let (state, input) = (State::Open, Input::default());
        self.peers.insert(Peer {
            port,
            state,
            input,
            id,
            protocol,
            session,
            due: None,
            weight: 0,
            is_touched: false,
            has_shown: false,
        });
        self.census[protocol as usize] += 1;
        if is_secure || self.credentials.is_some() || protocol == Protocol::Probe {
            self.set_due(id, Some(self.limits.handshake_timeout));
        } else if protocol == Protocol::Nats {
            self.set_due(id, Some(self.limits.ping_interval));
        }
        if protocol == Protocol::Nats {
            self.greet(id, false);
        }
        if protocol != Protocol::Probe && self.census[0] + self.census[1] > self.limits.connections
        {
            self.counts.refused += 1;
            self.dismiss(id, "maximum connections exceeded");
            self.set_due(id, Some(self.limits.handshake_timeout));
        }
        self.touch(id);
        id
    }

    /// Takes bytes from a peer, or with none, goes on with what it has.
    pub fn receive(&mut self, id: PeerId, received: &[u8]) {
        let Some(peer) = self.peer(id) else { return };
        let (mut input, protocol) = (std::mem::take(&mut peer.input), peer.protocol);
        let fed = input.feed(received, &self.pool.clone(), |source| match protocol {
            _ if self.peers[key(id)].state != State::Open => Step::Stop,
            Protocol::Frames => self.take_frame(id, source),
            Protocol::Nats => self.take_command(id, source),
            Protocol::Probe => self.take_probe(id, source.bytes),
        });
        if fed.is_err() {
            self.dismiss(id, "the broker has no memory for a message of that size");
        }
        let peer = &mut self.peers[key(id)];
        if peer.state == State::Open {
            peer.input = input;
        }
        self.touch(id);
        self.relieve();
    }

    /// Says that a peer sends no more. A client still gets the replies that it is owed.
    pub fn end_input(&mut self, id: PeerId) {
        match self.peer(id).map(|peer| &mut peer.session) {
            Some(Session::Client(client)) if client.is_owed() => client.has_ended = true,
            Some(_) => self.close(id),
            None => {}
        }
    }

    /// Says that a peer has taken some of its backlog.
    pub fn progress(&mut self, id: PeerId) {
        let now = self.now;
        match self.peer(id).map(|peer| &mut peer.session) {
            Some(Session::Nats(session)) => session.took_some = Some(now),
            Some(Session::Client(_)) => self.review(id),
            Some(_) => {}
            None => return,
        }
        self.touch(id);
    }

    pub fn remove(&mut self, id: PeerId) -> Option<P> {
        self.peer(id)?;
        self.leave(id);
        self.set_due(id, None);
        let peer = self.peers.remove(key(id));
        self.census[peer.protocol as usize] -= 1;
        self.weight -= peer.weight;
        Some(peer.port)
    }

    /// Whether a peer's socket should be read.
    pub fn wants_input(&self, id: PeerId) -> bool {
        let peer = &self.peers[key(id)];
        !peer.input.is_put_off() && !matches!(&peer.session, Session::Nats(it) if it.is_slowed)
    }

    /// Lets clients go on that a full queue had held back, and gives a peer that needs attention.
    pub fn next_touched(&mut self) -> Option<PeerId> {
        self.deliver_events();
        if self.touched.is_empty() {
            if let Some(id) = self.router.hoarder() {
                self.cut_off(id, "limits.total", self.limits.total);
            }
            self.resume_waiting();
        }
        loop {
            let id = self.touched.pop_front()?;
            if let Some(peer) = self.peer(id) {
                peer.is_touched = false;
                return Some(id);
            }
        }
    }

    /// Notes that a peer needs attention, and weighs it anew.
    #[inline]
    pub fn touch(&mut self, id: PeerId) {
        let peer = &mut self.peers[key(id)];
        if !std::mem::replace(&mut peer.is_touched, true) {
            self.touched.push_back(id);
        }
        let own = match &peer.session {
            Session::Client(client) => client.parked,
            Session::Nats(session) => session.subscribed,
            _ => 0,
        };
        let weight = peer.port.backlog() + peer.input.len() + own;
        self.weight = self.weight + weight - std::mem::replace(&mut peer.weight, weight);
    }

    fn deliver_events(&mut self) {
        while let Some(event) = self.router.next_event() {
            match event {
                Event::Assign(id, payload) => {
                    if let Some(peer) = self.peer(id).filter(|peer| peer.state == State::Open) {
                        peer.port.frame(work::DATA, payload);
                        self.touch(id);
                    }
                }
                Event::Finish(Origin::Client { peer, number }, outcome) => {
                    self.settle(peer, number, outcome)
                }
                Event::Finish(Origin::Subject(subject), outcome) => {
                    self.answer_subject(&subject, outcome)
                }
            }
        }
        self.plan_expiry();
    }

    /// While the total is over its limit, cuts off the peer for which most is held.
    #[inline]
    fn relieve(&mut self) {
        while self.weight + self.router.bytes > self.limits.total {
            let left =
                self.peers.iter().map(|(_, peer)| peer).filter(|peer| peer.state != State::Over);
            // What it cannot free is on its way out, or is requests, which their clients wait for.
            let leaving = self.weight - left.clone().map(|peer| peer.weight).sum::<usize>();
            let heaviest = left.max_by_key(|peer| peer.weight).map(|peer| (peer.id, peer.state));
            let spare =
                self.limits.total.saturating_sub(self.router.bytes).max(self.limits.total / 2);
            match heaviest.filter(|_| self.weight - leaving > spare) {
                Some((id, State::Open)) => self.cut_off(id, "limits.total", self.limits.total),
                Some((id, _)) => self.abort(id),
                None => return,
            }
        }
    }

    fn cut_off(&mut self, id: PeerId, setting: &str, limit: usize) {
        let peer = &mut self.peers[key(id)];
        let reason =
            format!("the broker holds too much for it, with {setting} at {}", format_size(limit));
        if let Some(notice) = &mut self.notice {
            notice.give(format_args!("{} is cut off: {reason}", peer.port.describe()));
        }
        peer.port.discard();
        self.counts.cut_off += 1;
        match peer.protocol {
            Protocol::Nats => self.dismiss(id, "Slow Consumer"),
            _ => self.dismiss(id, &format!("this connection is cut off: {reason}")),
        }
    }

    /// Tells a peer why, and closes it.
    fn dismiss(&mut self, id: PeerId, reason: &str) {
        let peer = &mut self.peers[key(id)];
        match peer.protocol {
            _ if peer.state != State::Open => return,
            Protocol::Frames => peer.port.frame(work::ERROR, reason.to_owned().into()),
            Protocol::Nats => nats::complain(peer.port.outbox(), reason),
            Protocol::Probe => {}
        }
        self.close(id);
    }

    /// Closes a peer once it has what is in its outbox.
    pub fn close(&mut self, id: PeerId) {
        if self.peers[key(id)].state == State::Open {
            self.peers[key(id)].state = State::Closing;
            self.leave(id);
            self.set_due(id, Some(FAREWELL));
        }
        self.touch(id);
    }

    fn abort(&mut self, id: PeerId) {
        self.close(id);
        self.peers[key(id)].state = State::Over;
    }

    /// Takes a peer out of the queues and the subjects. The events of that are delivered later.
    fn leave(&mut self, id: PeerId) {
        let peer = &mut self.peers[key(id)];
        peer.input = Input::default();
        match std::mem::replace(&mut peer.session, Session::Gone) {
            Session::Client(client) => {
                self.router.remove_client(id, &client.queue, client.is_owed())
            }
            Session::Worker => self.router.remove_worker(id, self.now),
            Session::Nats(session) => session.sids.values().for_each(|&key| self.unsubscribe(key)),
            Session::Stranger(_) | Session::Probe | Session::Gone => {}
        }
    }
}
