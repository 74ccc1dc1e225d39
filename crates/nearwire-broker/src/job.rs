//! A request inside the broker, and who waits for it.

use std::time::Instant;

use nearwire_proactor::Bytes;

/// About how much memory a request takes beside its payload.
const OVERHEAD: usize = 160;

pub type PeerId = u64;

/// Who waits for a request's outcome.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// A client that gets its answers in the order of its requests.
    Client {
        peer: PeerId,
        number: u64,
    },
    /// A client that gets each answer as it is ready, and may cancel the request.
    Call {
        peer: PeerId,
        number: u64,
    },
    Subject(Box<[u8]>),
}

/// A request that has not ended.
pub struct Job {
    pub origin: Origin,
    pub payload: Bytes,
    pub serial: u64,
    pub attempts: usize,
    /// When it began to wait, or was given to its worker.
    pub since: Instant,
}

impl Job {
    pub fn memory(&self) -> usize {
        let subject = if let Origin::Subject(subject) = &self.origin { subject.len() } else { 0 };
        OVERHEAD + subject + self.payload.len()
    }

    /// Its place among its client's requests.
    pub fn number(&self) -> Option<u64> {
        match self.origin {
            Origin::Client { number, .. } | Origin::Call { number, .. } => Some(number),
            Origin::Subject(_) => None,
        }
    }

    pub fn client(&self) -> Option<PeerId> {
        match self.origin {
            Origin::Client { peer, .. } | Origin::Call { peer, .. } => Some(peer),
            Origin::Subject(_) => None,
        }
    }
}
