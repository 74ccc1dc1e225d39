//! Dropping the copies that a subscriber gets while two servers have its subscription.
//!
//! A Nearwire publisher's message is known by its number. Another program's is known only by its bytes,
//! and so is a piece of a message that is not whole yet.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use nearwire_wire::nats::Message;

use super::header::{ABORT_HEADER, MESSAGE_HEADER, PIECE_HEADER, TopicHeader};
use super::subjects::CONTROL_PREFIX;

/// How long after a handover a numbered message can still be a copy, having been slow on its way.
const STRAGGLERS: Duration = Duration::from_secs(5);
/// The most digests to keep. Copies of further messages are delivered.
const MOST_DIGESTS: usize = 1 << 20;

#[derive(Default)]
struct Count {
    from_old: u32,
    dropped: u32,
}

#[derive(Default)]
pub struct Overlap {
    /// The messages without a number that came from the old server, by their digest.
    digests: HashMap<u64, Count>,
    /// Whether messages now come from the new server.
    has_switched: bool,
    ends: Option<Instant>,
}

impl Overlap {
    pub fn switch(&mut self) {
        self.has_switched = true;
    }

    /// Ends the comparing of bytes, and says whether it may have dropped a message that was no copy.
    /// That is so if a publisher sent the same bytes again and again.
    pub fn settle(&mut self) -> bool {
        self.ends.get_or_insert_with(|| Instant::now() + STRAGGLERS);
        let digests = std::mem::take(&mut self.digests);
        digests.values().any(|count| count.from_old > 1 && count.dropped > 0)
    }

    pub fn has_ended(&self) -> bool {
        self.ends.is_some_and(|ends| Instant::now() >= ends)
    }

    /// `next_numbers` has the number that each publisher's next message should have.
    pub fn is_copy(&mut self, message: &Message<'_>, next_numbers: &HashMap<String, u64>) -> bool {
        let header = |name| message.header(name).and_then(TopicHeader::parse);
        let was_had = |header: TopicHeader<'_>| {
            next_numbers.get(header.publisher).is_some_and(|&next| header.number < next)
        };
        if let Some(header) = header(MESSAGE_HEADER).or_else(|| header(ABORT_HEADER)) {
            return self.has_switched && was_had(header);
        }
        match header(PIECE_HEADER).map(was_had) {
            Some(true) if self.has_switched => true,
            // A survey can be answered twice.
            None if message.subject.starts_with(CONTROL_PREFIX.as_bytes()) => false,
            _ => self.ends.is_none() && self.has_same_bytes(message),
        }
    }

    fn has_same_bytes(&mut self, message: &Message<'_>) -> bool {
        let Message { subject, reply, headers, payload } = message;
        let digest = self.digests.hasher().hash_one((subject, reply, headers, payload));
        if self.has_switched {
            let count = self.digests.get_mut(&digest).filter(|it| it.dropped < it.from_old);
            return count.map(|count| count.dropped += 1).is_some();
        }
        if self.digests.len() < MOST_DIGESTS {
            let count = self.digests.entry(digest).or_default();
            count.from_old = count.from_old.saturating_add(1);
        }
        false
    }
}
