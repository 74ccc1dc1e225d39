//! The engine's data. The other files of this folder each add the methods for one job.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use nearwire_net::Warning;
use slab::Slab;

use super::peer::{Peer, Protocol, Transport, key};
use crate::config::Limits;
use crate::credentials::{Credentials, Verifier};
use crate::job::PeerId;
use crate::pool::Pool;
use crate::router::{Name, Router};
use crate::subjects::Subjects;

pub struct Engine<T> {
    pub limits: Limits,
    pub(super) verifier: Verifier,
    /// The peers whose credentials wait for a check against a hash, oldest first.
    pub(super) unchecked: BTreeSet<PeerId>,
    /// Whether such a check is running.
    pub(super) is_checking: bool,
    pub(super) info: ServerInfo,
    pub now: Instant,
    pub(super) peers: Slab<Peer<T>>,
    /// How many peers there are of each [`Protocol`].
    pub(super) peer_counts: [usize; 3],
    pub(super) serial: u32,
    pub router: Router,
    /// For each full queue, the clients that are not read until it has room, in their order.
    pub(super) waiting: HashMap<Name, VecDeque<PeerId>>,
    pub(super) subjects: Subjects,
    pub(super) subscriptions: Slab<Subscription>,
    pub(super) pool: Pool,
    /// Peers that may have something to send, may be read again, or are to be removed.
    pub(super) dirty: VecDeque<PeerId>,
    /// The bytes that are held for all peers, apart from their requests.
    pub memory: usize,
    pub(super) timers: Timers,
    /// The peers' timers, earliest first.
    pub(super) peer_timers: BTreeSet<(Instant, PeerId)>,
    pub(super) random: fastrand::Rng,
    pub(super) counts: Counts,
    pub(super) warning: Option<Warning>,
}

/// What INFO says of the broker.
pub struct ServerInfo {
    pub id: String,
    pub address: SocketAddr,
    pub is_secure: bool,
}

pub struct Subscription {
    pub peer: PeerId,
    pub pattern: Box<[u8]>,
    pub group: Box<[u8]>,
    pub sid: Box<[u8]>,
    pub delivered: u64,
    /// It ends when this many messages have been delivered.
    pub max: u64,
}

#[derive(Default)]
pub struct Timers {
    /// When to look for requests that are too old.
    pub expiry: Option<Instant>,
    /// When the publishers that were slowed down are read again, and which they are.
    pub slowed: Option<(Instant, Vec<PeerId>)>,
    pub drain: Option<Drain>,
}

pub struct Drain {
    pub began: Instant,
    pub deadline: Instant,
    pub next_check: Instant,
    /// How many NATS messages had been published at the last check.
    pub published: u64,
}

#[derive(Default)]
pub struct Counts {
    pub published: u64,
    pub published_bytes: u64,
    pub delivered: u64,
    pub cut_off: u64,
    pub refused: u64,
}

impl<T: Transport> Engine<T> {
    /// With a `warning`, it reports on standard error the peers that it cuts off.
    pub fn new(
        limits: Limits,
        credentials: Option<Credentials>,
        info: ServerInfo,
        warning: Option<Warning>,
        now: Instant,
    ) -> Self {
        Self {
            router: Router::new(limits.clone()),
            limits,
            verifier: Verifier::new(credentials),
            unchecked: BTreeSet::new(),
            is_checking: false,
            info,
            now,
            peers: Slab::new(),
            peer_counts: [0; 3],
            serial: 0,
            waiting: HashMap::new(),
            subjects: Subjects::new(),
            subscriptions: Slab::new(),
            pool: Pool::default(),
            dirty: VecDeque::new(),
            memory: 0,
            timers: Timers::default(),
            peer_timers: BTreeSet::new(),
            random: fastrand::Rng::with_seed(1),
            counts: Counts::default(),
            warning,
        }
    }

    /// How many peers count towards `limits.connections`.
    pub(super) fn connections(&self) -> usize {
        self.peer_counts[Protocol::Frames as usize] + self.peer_counts[Protocol::Nats as usize]
    }

    pub(super) fn needs_credentials(&self) -> bool {
        self.verifier.wanted.is_some()
    }

    pub(super) fn ids(&self, chosen: impl Fn(Protocol) -> bool) -> Vec<PeerId> {
        let peers = self.peers.iter().map(|(_, peer)| peer);
        peers.filter(|peer| chosen(peer.protocol)).map(|peer| peer.id).collect()
    }

    pub fn peer(&mut self, id: PeerId) -> Option<&mut Peer<T>> {
        self.peers.get_mut(key(id)).filter(|peer| peer.id == id)
    }
}
