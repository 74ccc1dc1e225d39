//! What the engine knows of one connection.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Instant;

use nearwire_net::Outbox;
use nearwire_proactor::Bytes;
use nearwire_wire::frame::Header;
use nearwire_wire::work::{ID, encode_id};

use crate::credentials::Shown;
use crate::job::PeerId;
use crate::reassembly::Input;
use crate::router::{Hold, Name, Outcome};

/// A peer's id is `serial * FIRST_ID + key`, so that ids differ when a key is used again. Numbers
/// below this are never ids.
pub const FIRST_ID: u64 = 1 << 32;

/// A peer's place in the engine's slab.
pub fn key(id: PeerId) -> usize {
    (id % FIRST_ID) as usize
}

pub struct Peer<T> {
    pub transport: T,
    pub state: State,
    pub input: Input,
    pub(super) id: PeerId,
    pub protocol: Protocol,
    pub(super) session: Session,
    /// When its timer runs out: for the handshake, the next ping, a check or the close.
    pub(super) due: Option<Instant>,
    /// Its share of the engine's `memory`.
    pub(super) memory: usize,
    /// Whether it is in the engine's `dirty`.
    pub(super) is_dirty: bool,
    /// Whether it has sent credentials although the broker needs none.
    pub(super) has_sent_credentials: bool,
    pub(super) shown: Option<Box<Shown>>,
    /// Whether its input is deferred until its credentials have been checked.
    pub(super) awaits_login: bool,
}

/// How the engine writes to a peer.
pub trait Transport {
    fn outbox(&mut self) -> &mut Outbox;

    /// How many bytes the peer has not taken.
    fn backlog(&self) -> usize;

    /// The part of the outgoing stream that the kernel holds, if it tells.
    fn undelivered(&self) -> Range<u64> {
        0..0
    }

    /// Names the peer in the log.
    fn describe(&self) -> String;

    /// Where the peer is, if it is on TCP.
    fn address(&self) -> Option<SocketAddr> {
        None
    }

    /// Queues a message of the frame protocol.
    fn send_frame(&mut self, tag: u8, payload: Bytes) {
        write_frame(self.outbox(), tag, payload);
    }

    /// Queues the frame that says which request the next answer is for.
    fn send_id(&mut self, id: u64) {
        write_id(self.outbox(), id);
    }

    /// Whether the peer is known to receive no more, or with `counts_shutdown`, to send no more. It
    /// reads nothing, but may take a system call.
    fn has_gone(&mut self, _counts_shutdown: bool) -> bool {
        false
    }

    /// Drops the messages of which nothing has been sent.
    fn discard(&mut self) {
        self.outbox().take();
    }
}

pub fn write_frame(outbox: &mut Outbox, tag: u8, payload: Bytes) {
    let header = Header::new(payload.len(), tag);
    // The outbox copies a small payload behind its header, so make room for both at once.
    let room = header.as_bytes().len() + payload.len().min(Outbox::SHARED_FROM);
    outbox.reserve(room).extend(header.as_bytes());
    outbox.share(payload);
}

pub fn write_id(outbox: &mut Outbox, id: u64) {
    let payload = encode_id(id);
    // With room for a short answer too, so that the two need one allocation.
    let end = outbox.reserve(256);
    end.extend(Header::new(payload.len(), ID).as_bytes());
    end.extend(payload);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Frames,
    Nats,
    /// HTTP, for metrics and health.
    Metrics,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Open,
    /// Its input is discarded, and it is to be closed once its outbox is sent.
    Closing,
    /// It is to be removed now, with whatever is unsent.
    Aborted,
}

/// A peer's state within its protocol.
pub enum Session {
    /// It speaks frames, and has not been admitted yet. Once it has named its role and its queue,
    /// those wait here for its credentials.
    Handshake(Option<(u8, Bytes)>),
    Client(Client),
    Worker,
    Nats(Box<NatsSession>),
    Metrics,
    /// It has been taken out of the queues and the subjects.
    Gone,
}

#[derive(Default)]
pub struct Client {
    pub queue: Name,
    pub order: Order,
    /// How many requests it has sent, which is the number of its next one.
    pub requests: u64,
    /// How many of those it has neither been sent an answer to nor cancelled.
    pub open: usize,
    /// One more than the number of the request that it was last sent an answer to.
    pub answers_next: u64,
    /// The bytes of the replies that wait their turn.
    pub parked: usize,
    /// Set while its backlog is at the limit.
    pub hold: Option<Hold>,
    /// Whether it is in the engine's `waiting`.
    pub is_waiting: bool,
    /// Whether it has shut its sending side down.
    pub has_ended: bool,
}

/// The order in which a client gets its answers.
#[derive(Default)]
pub enum Order {
    #[default]
    AsReady,
    /// It has a place for each open request, where the answer waits its turn.
    OfRequests(VecDeque<Option<Outcome>>),
}

pub struct NatsSession {
    pub is_allowed: bool,
    pub has_sent_command: bool,
    pub verbose: bool,
    pub pedantic: bool,
    /// The version of the protocol that it has asked for.
    pub protocol: i64,
    /// The highest limit that there has been since it came.
    pub max_payload: usize,
    /// How many pings it has been sent since it last showed that it is alive.
    pub unanswered_pings: u8,
    /// Whether it has sent anything since its timer was set, after its last CONNECT or PONG.
    pub is_active: bool,
    pub echo: bool,
    pub headers: bool,
    pub no_responders: bool,
    /// The keys of its subscriptions, by the ids that it gave them.
    pub sids: HashMap<Box<[u8]>, usize>,
    /// About how much memory those take.
    pub subscribed: usize,
    /// The route of its last message, which the next one often shares.
    pub route: Route,
    /// Whether it is left unread for a moment, so that a subscriber can catch up.
    pub is_slowed: bool,
    /// When it last took some of its backlog.
    pub last_read: Option<Instant>,
    /// [`Transport::undelivered`] when its timer last ended.
    pub undelivered: Range<u64>,
}

impl NatsSession {
    pub fn new(is_allowed: bool, max_payload: usize) -> Self {
        Self {
            is_allowed,
            has_sent_command: false,
            verbose: true,
            pedantic: true,
            protocol: 0,
            max_payload,
            is_active: false,
            unanswered_pings: 0,
            echo: true,
            headers: false,
            no_responders: false,
            sids: HashMap::new(),
            subscribed: 0,
            route: Route::default(),
            is_slowed: false,
            last_read: None,
            undelivered: 0..0,
        }
    }

    /// Whether it understands an INFO after the first.
    pub fn takes_updates(&self) -> bool {
        self.is_allowed && self.protocol == 1
    }
}

/// The subscriptions that match a subject, with each queue group's members next to each other. It
/// is valid while the subject tree still has this `version`.
#[derive(Default)]
pub struct Route {
    pub subject: Vec<u8>,
    pub version: u64,
    pub keys: Vec<usize>,
    pub has_groups: bool,
}
