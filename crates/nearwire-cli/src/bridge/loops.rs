//! Keeping messages, and news of a failure, from going round a circle of bridges.
//!
//! A message that is taken from a topic gets that topic's ids added to its *route*, and no bridge
//! publishes it to a topic on its route. Where no route can travel, a bridge that faces another is
//! refused.

use std::hash::Hasher;
use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use fnv::FnvHasher;
use nearwire::embed::forwarding::{Location, TopicId, carries_routes};
use nearwire::{Message, Receiver, Scheme};

use super::side::Side;
use crate::error::Usage;

/// For this long after a bridge has passed a failure on, the next may be the same one coming back.
const ECHO_TIME: Duration = Duration::from_secs(5);

/// Bridges of different releases must agree, so this is FNV-1a and not the standard library's hash.
fn hash(words: &[&str]) -> TopicId {
    let mut hasher = FnvHasher::default();
    for word in words {
        hasher.write(word.as_bytes());
        hasher.write_u8(0);
    }
    hasher.finish().to_be_bytes()
}

/// The ids by which bridges know one topic. A channel has none.
#[derive(Default)]
pub struct Topic(Vec<TopicId>);

impl Topic {
    pub fn at(location: &Location) -> Self {
        Self(ids(location, &location.subject).collect())
    }

    fn is_on(&self, route: &[TopicId]) -> bool {
        self.0.iter().any(|id| route.contains(id))
    }
}

fn ids(location: &Location, subject: &str) -> impl Iterator<Item = TopicId> {
    location.places.iter().map(move |place| hash(&[place, subject]))
}

/// Decides what one bridge passes on.
pub struct Router {
    from: Location,
    route: Vec<TopicId>,
    /// Whether either side is a topic. Otherwise the bridge cannot be the one that breaks a circle.
    has_topic: bool,
    has_seen_circle: bool,
    /// When it last passed a failure on, and whether it has forwarded anything since.
    passed_failure: Option<Instant>,
    has_forwarded: bool,
}

impl Router {
    pub fn new(from: Location, has_topic: bool) -> Self {
        let route = Vec::new();
        Self {
            from,
            route,
            has_topic,
            has_seen_circle: false,
            passed_failure: None,
            has_forwarded: false,
        }
    }

    /// The route to send `message` with. `None` if it has been on either side's topic before.
    pub fn route(&mut self, message: &Message, to: &Topic) -> Option<&[TopicId]> {
        let before = message.route();
        self.route.clear();
        self.route.extend_from_slice(before);
        // With a wildcard, each subject is a topic of its own.
        self.route.extend(ids(&self.from, message.subject().unwrap_or_default()));
        let has_come_back = self.route[before.len()..].iter().any(|id| before.contains(id));
        if has_come_back || to.is_on(&self.route) {
            self.has_seen_circle = true;
            return None;
        }
        self.has_forwarded = true;
        Some(&self.route)
    }

    /// Whether to pass on a sender's failure. A failure has no route, so the one that this bridge
    /// passes on could come back to it for ever.
    pub fn passes_failure(&mut self) -> bool {
        let is_soon = self.passed_failure.is_some_and(|then| then.elapsed() < ECHO_TIME);
        let passes = match (self.has_seen_circle, self.has_forwarded) {
            _ if !self.has_topic => true,
            (false, true) => true,
            // All that has come lately was from the other side, and so was this.
            (true, false) => false,
            _ => !is_soon,
        };
        if passes {
            (self.passed_failure, self.has_forwarded) = (Some(Instant::now()), false);
        }
        passes
    }
}

/// Refuses a bridge whose messages would circle on this machine, where routes cannot stop them.
/// What it returns shows this bridge to later ones.
pub fn refuse_circle(from: &Side, to: &Side) -> Result<Option<Receiver>> {
    let (from_key, to_key) = (key(from), key(to));
    let refusal = |cause| {
        let (from, to) = (from.address.redacted(), to.address.redacted());
        Usage(anyhow!("{from} to {to}: {cause}, so messages would go round for ever")).into()
    };
    if from_key == to_key {
        return Err(refusal("these are the same"));
    }
    let has_topic = from.is_topic || to.is_topic;
    if has_topic && carries_routes(&from.address) && carries_routes(&to.address) {
        return Ok(None);
    }
    let name = |from: &str, to: &str| format!("bridge/{}", hex::encode(hash(&[from, to])));
    // Each shows itself before it looks, so of two that start together, at least one sees the other.
    // Without a directory of names, a bridge between other schemes still runs.
    let sign = Receiver::open(format!("shm://{}", name(&from_key, &to_key))).ok();
    let facing = name(&to_key, &from_key);
    if nearwire::names().unwrap_or_default().iter().any(|status| status.name == facing) {
        return Err(refusal("another bridge forwards the other way"));
    }
    Ok(sign)
}

/// The same text for each usual way of writing one address.
fn key(Side { address, is_topic }: &Side) -> String {
    let name = match address.scheme() {
        Scheme::Tcp | Scheme::Udp => {
            match address.name().to_socket_addrs().ok().and_then(|mut it| it.next()) {
                Some(it) if it.ip().is_loopback() || it.ip().is_unspecified() => {
                    it.port().to_string()
                }
                _ => address.name().into(),
            }
        }
        Scheme::File | Scheme::Fifo | Scheme::Unix | Scheme::Seqpacket | Scheme::Dgram => {
            // The file itself may not exist yet.
            let path = address.path();
            let directory = path.parent().and_then(|parent| parent.canonicalize().ok());
            let found =
                directory.zip(path.file_name()).map(|(directory, file)| directory.join(file));
            found.unwrap_or(path).display().to_string()
        }
        _ => address.name().into(),
    };
    format!("{} {is_topic} {name}", address.scheme().capabilities().name)
}
