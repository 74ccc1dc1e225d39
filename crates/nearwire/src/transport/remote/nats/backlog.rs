//! The queues in which a subscriber's messages wait, and the count of those that it missed.

use std::collections::{HashMap, VecDeque};

use nearwire_wire::{chunk, nats};

use super::header::{ABORT_HEADER, MESSAGE_HEADER, OverflowPolicy, PIECE_HEADER, TopicHeader};
use super::overlap::Overlap;
use super::pieces::Reassembly;
use super::protocol::Refusal;
use super::shared::{Handler, MOST_QUEUED_BYTES, MOST_QUEUED_MESSAGES, Stage};
use super::stamp_header;
use super::subjects::{self, CONTROL_PREFIX, unique_token};
use crate::address::options::Options;
use crate::message::peer::Source;

/// A subscriber forgets all publishers' numbers once it has heard this many. It is also the most
/// notices of an abort that are queued.
const MOST_PUBLISHERS: usize = 65_536;
/// The most policies that have a queue at once. Messages with a further one go in the first queue.
const MOST_QUEUES: usize = 8;
/// The longest gap that is believed, so that a forged number cannot use up the count.
const LONGEST_GAP: u64 = 1 << 40;
/// The id of the subscription to the topic's control subject.
pub const CONTROL_SID: &str = "2";

pub struct Arrival {
    /// Counts up across all queues, so that they can be merged again.
    order: u64,
    /// How many messages were lost right before it.
    pub missed: u64,
    /// Whether a gap before it is reported as `Lagged`.
    pub reports_gap: bool,
    pub content: Content,
}

pub enum Content {
    /// `source` is its publisher and its number, if it came from Nearwire.
    Message {
        tag: u8,
        payload: Vec<u8>,
        subject: Box<str>,
        source: (Source, u64),
    },
    /// A message of this length, whose pieces were not kept.
    TooLarge(usize),
    Abort,
}

impl Content {
    fn message(header: Option<&TopicHeader<'_>>, subject: &[u8], payload: Vec<u8>) -> Self {
        Self::Message {
            tag: header.map_or(0, |header| header.tag),
            payload,
            subject: String::from_utf8_lossy(subject).into(),
            source: header.map(TopicHeader::source).unwrap_or_default(),
        }
    }
}

impl Arrival {
    fn size(&self) -> usize {
        if let Content::Message { payload, .. } = &self.content { payload.len() } else { 0 }
    }
}

/// The messages that are kept under one policy. With a queue for each, a publisher that chose
/// `depth=1` cannot push out the messages of one that chose to lose none.
#[derive(Default)]
struct Queue {
    policy: OverflowPolicy,
    arrivals: VecDeque<Arrival>,
    bytes: usize,
}

impl Queue {
    fn depth(&self) -> usize {
        self.policy.depth.unwrap_or(MOST_QUEUED_MESSAGES)
    }

    /// A queue that does not block makes room by dropping its oldest messages, but never the newest.
    fn push(&mut self, arrival: Arrival) {
        self.bytes += arrival.size();
        self.arrivals.push_back(arrival);
        while !self.policy.blocks() && self.arrivals.len() > 1 && self.is_over_limit() {
            let Some(oldest) = self.pop() else { break };
            let next = &mut self.arrivals[0];
            next.missed = next.missed.saturating_add(oldest.missed).saturating_add(1);
            next.reports_gap |= oldest.reports_gap;
        }
    }

    fn pop(&mut self) -> Option<Arrival> {
        let arrival = self.arrivals.pop_front()?;
        self.bytes -= arrival.size();
        Some(arrival)
    }

    fn is_over_limit(&self) -> bool {
        self.arrivals.len() > self.depth() || self.bytes > MOST_QUEUED_BYTES
    }

    fn is_full(&self) -> bool {
        self.policy.blocks()
            && (self.arrivals.len() >= self.depth() || self.bytes >= MOST_QUEUED_BYTES)
    }
}

/// All that has arrived and that the subscriber has not taken.
#[derive(Default)]
pub struct Backlog {
    /// What this subscriber answers a survey with.
    id: String,
    /// The subscriber's own choice, which outranks the publishers'.
    policy: OverflowPolicy,
    /// The first has the subscriber's own policy.
    queues: Vec<Queue>,
    /// Kept apart, so that a notice of an abort neither pushes out a message nor is pushed out.
    aborts: VecDeque<Arrival>,
    /// The `order` of the latest arrival.
    arrived: u64,
    /// The number that each publisher's next message should have.
    publishers: HashMap<String, u64>,
    /// Whether an unknown number of messages may have been lost since the latest arrival.
    pub is_in_doubt: bool,
    /// Whether the subscription is ending, so that the rest is read even into a full queue.
    pub is_ending: bool,
    reassembly: Reassembly,
    overlap: Option<Overlap>,
}

impl Backlog {
    pub fn new(options: &Options) -> Self {
        let policy = OverflowPolicy::of(options);
        let queues = vec![Queue { policy, ..Queue::default() }];
        let reassembly = Reassembly::new(options.max_message);
        Self { id: unique_token(), policy, queues, reassembly, ..Self::default() }
    }

    /// The oldest arrival.
    pub fn pop(&mut self) -> Option<Arrival> {
        let first = |arrivals: &VecDeque<Arrival>| arrivals.front().map_or(u64::MAX, |it| it.order);
        let queue = self.queues.iter_mut().min_by_key(|queue| first(&queue.arrivals))?;
        if first(&self.aborts) < first(&queue.arrivals) {
            self.aborts.pop_front()
        } else {
            queue.pop()
        }
    }

    /// How many of that publisher's messages did not come before this one.
    fn count_missed(&mut self, header: &TopicHeader<'_>) -> u64 {
        let next = header.number.saturating_add(1);
        if let Some(expected) = self.publishers.get_mut(header.publisher) {
            let missed = header.number.saturating_sub(*expected).min(LONGEST_GAP);
            *expected = next.max(*expected);
            return missed;
        }
        if self.publishers.len() >= MOST_PUBLISHERS {
            self.publishers.clear();
        }
        self.publishers.insert(header.publisher.into(), next);
        0
    }

    /// Numbers what has come, and says which policy it falls under.
    fn admit(
        &mut self,
        header: Option<&TopicHeader<'_>>,
        content: Content,
    ) -> (Arrival, OverflowPolicy) {
        let publishers_policy = header.map(|header| header.policy).unwrap_or_default();
        let policy = if self.policy.is_chosen() { self.policy } else { publishers_policy };
        let mut missed = header.map_or(0, |header| self.count_missed(header));
        if std::mem::take(&mut self.is_in_doubt) {
            // Messages may have been lost from publishers that are never heard again. Nobody knows
            // how many, so the gap counts as at least one.
            missed = missed.max(1);
        }
        self.arrived += 1;
        let reports_gap = !policy.accepts_gaps();
        (Arrival { order: self.arrived, missed, reports_gap, content }, policy)
    }

    fn queue_for(&mut self, policy: OverflowPolicy) -> &mut Queue {
        if let Some(index) = self.queues.iter().position(|queue| queue.policy == policy) {
            return &mut self.queues[index];
        }
        // Empty queues make way, except the first.
        self.queues.retain(|queue| queue.policy == self.policy || !queue.arrivals.is_empty());
        let index = self.queues.len();
        if index == MOST_QUEUES {
            return &mut self.queues[0];
        }
        self.queues.push(Queue { policy, ..Queue::default() });
        &mut self.queues[index]
    }

    fn push(&mut self, header: Option<&TopicHeader<'_>>, content: Content) {
        let (arrival, policy) = self.admit(header, content);
        self.queue_for(policy).push(arrival);
    }

    fn on_piece(&mut self, header: &TopicHeader<'_>, piece: nats::Message<'_>) {
        let content = match self.reassembly.push(piece.payload) {
            Ok(Some(whole)) => {
                Content::message(Some(header), subjects::topic_of(piece.subject), whole)
            }
            Err(chunk::Error::TooLarge { announced }) => Content::TooLarge(announced as usize),
            // A message that never becomes whole is a gap in its publisher's numbers.
            Ok(None) | Err(_) => return,
        };
        self.push(Some(header), content);
    }

    /// Takes a piece, answers a survey, or queues the notice of an abort.
    fn on_control_message(&mut self, message: nats::Message<'_>, out: &mut Vec<u8>) {
        if let Some(header) = message.header(PIECE_HEADER).and_then(TopicHeader::parse) {
            return self.on_piece(&header, message);
        }
        if !message.reply.is_empty() {
            let (subject, payload) = (message.reply, self.id.as_bytes());
            nats::Message { subject, payload, ..Default::default() }.write(None, out);
        }
        if let Some(header) = message.header(ABORT_HEADER).and_then(TopicHeader::parse)
            && self.aborts.len() < MOST_PUBLISHERS
        {
            let (arrival, _) = self.admit(Some(&header), Content::Abort);
            self.aborts.push_back(arrival);
        }
    }
}

impl Handler for Backlog {
    const REPORTS_ABSENCE: bool = true;

    fn on_message(&mut self, sid: &[u8], message: nats::Message<'_>, out: &mut Vec<u8>) {
        let is_control = sid == CONTROL_SID.as_bytes();
        // A subscription with a wildcard can match control subjects, which carry no messages.
        if !is_control && message.subject.starts_with(CONTROL_PREFIX.as_bytes()) {
            return;
        }
        self.overlap.take_if(|overlap| overlap.has_ended());
        if self.overlap.as_mut().is_some_and(|it| it.is_copy(&message, &self.publishers)) {
            return;
        }
        if is_control {
            return self.on_control_message(message, out);
        }
        let header = message.header(MESSAGE_HEADER).and_then(TopicHeader::parse);
        let payload = stamp_header::join(&message);
        self.push(header.as_ref(), Content::message(header.as_ref(), message.subject, payload));
    }

    /// A user whose permissions name only the topic's own subject can still subscribe.
    fn on_refusal(&mut self, refusal: Refusal) -> Option<Refusal> {
        (refusal.is_subscription && !refusal.is_control).then_some(refusal)
    }

    fn on_handover(&mut self, stage: Stage) {
        match (stage, &mut self.overlap) {
            (Stage::Joining, _) => self.overlap = Some(Overlap::begin()),
            (Stage::Switched, Some(overlap)) => overlap.switch(),
            (Stage::Settled, Some(overlap)) => self.is_in_doubt |= overlap.settle(),
            (_, None) => {}
        }
    }

    fn is_ready(&self) -> bool {
        !self.aborts.is_empty() || self.queues.iter().any(|queue| !queue.arrivals.is_empty())
    }

    fn is_full(&self) -> bool {
        !self.is_ending && self.queues.iter().any(Queue::is_full)
    }

    fn on_connection_lost(&mut self) {
        self.is_in_doubt = true;
        // A server that was being joined has copies waiting.
        self.overlap.iter_mut().for_each(Overlap::switch);
        self.reassembly.clear();
    }
}
