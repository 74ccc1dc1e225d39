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
/// A message that comes this soon may be from before the new server had the subscription.
const EARLY: Duration = Duration::from_millis(50);

/// The messages with the same bytes.
struct Count {
    from_old: u32,
    dropped: u32,
    /// When the old server last gave one.
    came: Instant,
}

pub struct Overlap {
    began: Instant,
    /// The messages without a number that came from the old server, by their digest.
    digests: HashMap<u64, Count>,
    /// Whether messages now come from the new server.
    has_switched: bool,
    /// When the originals of the first and of the latest dropped copy came.
    dropped: Option<(Instant, Instant)>,
    ends: Option<Instant>,
}

impl Overlap {
    pub fn begin() -> Self {
        let (began, digests) = (Instant::now(), HashMap::new());
        Self { began, digests, has_switched: false, dropped: None, ends: None }
    }

    pub fn switch(&mut self) {
        self.has_switched = true;
    }

    /// Ends the comparing of bytes, and says whether it may have dropped a message that was no copy.
    /// That takes an original that the new server never had, and a new message with the same bytes.
    pub fn settle(&mut self) -> bool {
        self.ends.get_or_insert_with(|| Instant::now() + STRAGGLERS);
        let digests = std::mem::take(&mut self.digests);
        self.dropped.take().is_some_and(|(_, latest)| latest < self.began + EARLY)
            || digests.values().any(|count| count.from_old > 1 && count.dropped > 0)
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
            _ if self.ends.is_some() => false,
            piece => self.has_same_bytes(message, piece.is_some()),
        }
    }

    /// `is_unique` says that no other message has these bytes.
    fn has_same_bytes(&mut self, message: &Message<'_>, is_unique: bool) -> bool {
        let Message { subject, reply, headers, payload } = message;
        let digest = self.digests.hasher().hash_one((subject, reply, headers, payload));
        if !self.has_switched {
            if self.digests.len() < MOST_DIGESTS {
                let came = Instant::now();
                let count = Count { from_old: 0, dropped: 0, came };
                let count = self.digests.entry(digest).or_insert(count);
                (count.from_old, count.came) = (count.from_old.saturating_add(1), came);
            }
            return false;
        }
        let Some(count) = self.digests.get_mut(&digest).filter(|it| it.dropped < it.from_old)
        else {
            return false;
        };
        if !is_unique && count.from_old == 1 {
            // Copies come in the order of their originals. The new server never had an earlier one.
            let first = self.dropped.map_or(count.came, |(first, _)| first);
            if count.came < first {
                return false;
            }
            self.dropped = Some((first, count.came));
        }
        count.dropped += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is delivered of the new server's words, and whether a loss is reported.
    fn hand_over(from_old: &str, is_early: bool, from_new: &str) -> (String, bool) {
        let mut overlap = Overlap::begin();
        overlap.began = if is_early { overlap.began + 1000 * EARLY } else { overlap.began - EARLY };
        let is_new = |overlap: &mut Overlap, word: &str| {
            let message = Message { subject: b"a", payload: word.as_bytes(), ..Message::default() };
            // Some clocks are too coarse to tell two messages apart.
            std::thread::sleep(Duration::from_micros(1));
            !overlap.is_copy(&message, &HashMap::new())
        };
        assert!(from_old.split(' ').all(|word| is_new(&mut overlap, word)));
        overlap.switch();
        let words: Vec<_> = from_new.split(' ').filter(|word| is_new(&mut overlap, word)).collect();
        (words.join(" "), overlap.settle())
    }

    #[test]
    fn another_programs_message_is_dropped_in_silence_only_as_a_sure_copy() {
        assert_eq!(hand_over("a b c", false, "b c d"), ("d".into(), false));
        assert_eq!(hand_over("on off", false, "off on end"), ("on end".into(), false));
        assert_eq!(hand_over("on", true, "on end"), ("end".into(), true));
        assert_eq!(hand_over("x x x", false, "x x x end"), ("end".into(), true));
    }
}
