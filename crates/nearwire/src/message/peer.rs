//! Who sent a message.

use std::hash::{Hash, Hasher};

use nearwire_sys::socket::Identity;
use rustix::process::geteuid;

use crate::address::options::Options;

/// The sender of a message. Two are equal if they are the same sending end.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    id: u64,
    pid: u32,
}

impl Peer {
    /// A number that tells this sender from the receiver's others, past and future. It is never 0.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The process that opened the sender, where the kernel vouches for that.
    pub fn pid(&self) -> Option<u32> {
        Some(self.pid).filter(|&pid| pid != 0)
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

/// What a transport knows of a sender. The default is nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source {
    /// 0 if senders cannot be told apart. Messages then have no sequence either.
    pub id: u64,
    /// 0 if the kernel does not say.
    pub pid: u32,
    /// Whether only this process's user can have sent the message.
    pub is_trusted: bool,
    /// Whether the receiver has `?trust`.
    pub trusts_all: bool,
}

impl Source {
    /// A new connection, from the process that the kernel names, if any.
    pub fn connected(identity: Option<Identity>) -> Self {
        Self::identified(new_id(), identity)
    }

    pub fn identified(id: u64, identity: Option<Identity>) -> Self {
        let pid = identity.and_then(|identity| identity.pid);
        Self {
            id,
            pid: pid.map_or(0, |pid| pid.as_raw_pid() as u32),
            is_trusted: identity.is_some_and(|identity| identity.user == geteuid().as_raw()),
            trusts_all: false,
        }
    }

    /// Like [`identified`](Self::identified), on a transport that applies `?trust` itself.
    pub fn on_shm(id: u64, identity: Option<Identity>, options: &Options) -> Self {
        Self { trusts_all: options.trust, ..Self::identified(id, identity) }
    }

    /// Whoever may write to a file or a queue with this owner and mode.
    pub fn writers_of(owner: u32, mode: u32) -> Self {
        const GROUP_OR_OTHERS_WRITE: u32 = 0o022;
        let is_trusted = owner == geteuid().as_raw() && mode & GROUP_OR_OTHERS_WRITE == 0;
        Self { is_trusted, ..Self::default() }
    }

    pub fn peer(self) -> Option<Peer> {
        (self.id != 0).then_some(Peer { id: self.id, pid: self.pid })
    }
}

/// An id for a sender.
pub fn new_id() -> u64 {
    nearwire_sys::random() | 1
}

/// Numbers the messages of one sender, on a transport that loses none.
#[derive(Debug, Default)]
pub struct Numbering {
    pub source: Source,
    next: u64,
}

impl Numbering {
    pub fn new(source: Source) -> Self {
        Self { source, next: 0 }
    }

    /// Counts a message, and gives its sender and its sequence.
    #[inline(always)]
    pub fn count(&mut self) -> (Source, u64) {
        let sequence = self.next;
        self.next = sequence.wrapping_add(1);
        (self.source, sequence)
    }
}
