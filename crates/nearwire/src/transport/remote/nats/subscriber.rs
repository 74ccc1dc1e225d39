//! A topic's subscriber.

use std::collections::{HashMap, VecDeque};

use nearwire_wire::nats;

use super::connection::{Connection, Role};
use super::stamp::{ABORT_HEADER, MESSAGE_HEADER, Policy, Stamp};
use super::{MOST_HELD, OWN_SUBJECTS, place, unique};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::{Event, Incoming, Subscribing};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// A subscriber starts afresh when it has heard this many publishers, and keeps no more notices
/// that one has aborted.
const MOST_PUBLISHERS: usize = 65_536;
/// Messages whose publisher's policy finds no queue are kept as if it had chosen none.
const MOST_QUEUES: usize = 8;
/// The subscription on which publishers call the roll, and say that they abort.
const ROLL_SID: &str = "2";

struct Arrival {
    /// Its place among all arrivals.
    order: u64,
    missed: u64,
    /// Whether a gap before it is reported as `Lagged`.
    reports_gap: bool,
    content: Content,
}

enum Content {
    Message { tag: u8, payload: Vec<u8> },
    Abort,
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
    policy: Policy,
    arrivals: VecDeque<Arrival>,
    bytes: usize,
}

impl Queue {
    fn depth(&self) -> usize {
        self.policy.depth.unwrap_or(MOST_HELD[1])
    }

    fn push(&mut self, arrival: Arrival) {
        self.bytes += arrival.size();
        self.arrivals.push_back(arrival);
        while !self.policy.blocks()
            && self.arrivals.len() > 1
            && (self.arrivals.len() > self.depth() || self.bytes > MOST_HELD[0])
        {
            let Some(oldest) = self.pop() else { break };
            let next = &mut self.arrivals[0];
            next.missed = next.missed.saturating_add(oldest.missed).saturating_add(1);
            next.reports_gap |= oldest.reports_gap;
        }
    }

    fn pop(&mut self) -> Option<Arrival> {
        self.arrivals.pop_front().inspect(|arrival| self.bytes -= arrival.size())
    }

    fn is_full(&self) -> bool {
        self.policy.blocks() && (self.arrivals.len() >= self.depth() || self.bytes >= MOST_HELD[0])
    }
}

#[derive(Default)]
struct Inbox {
    id: String,
    /// The subscriber's own choice, which outranks the publishers'.
    policy: Policy,
    /// The first has the subscriber's own policy.
    queues: Vec<Queue>,
    /// They take no room from messages, and none is dropped for a newer one.
    aborts: VecDeque<Arrival>,
    arrived: u64,
    /// The number that each publisher's next message should have.
    publishers: HashMap<String, u64>,
    has_reconnected: bool,
}

impl Inbox {
    fn new(policy: Policy) -> Self {
        let queues = vec![Queue { policy, ..Queue::default() }];
        Self { id: unique(), policy, queues, ..Self::default() }
    }

    /// The oldest arrival.
    fn pop(&mut self) -> Option<Arrival> {
        let first = |arrivals: &VecDeque<Arrival>| arrivals.front().map_or(u64::MAX, |it| it.order);
        let queue = self.queues.iter_mut().min_by_key(|queue| first(&queue.arrivals))?;
        if first(&self.aborts) < first(&queue.arrivals) {
            self.aborts.pop_front()
        } else {
            queue.pop()
        }
    }

    /// How many of that publisher's messages did not come before this one.
    fn account(&mut self, stamp: &Stamp<'_>) -> u64 {
        let next = stamp.number.saturating_add(1);
        if let Some(expected) = self.publishers.get_mut(stamp.publisher) {
            let missed = stamp.number.saturating_sub(*expected).min(1 << 40);
            *expected = next.max(*expected);
            return missed;
        }
        if self.publishers.len() >= MOST_PUBLISHERS {
            self.publishers.clear();
        }
        self.publishers.insert(stamp.publisher.into(), next);
        0
    }

    /// Numbers what has come, and says which policy it falls under.
    fn admit(&mut self, stamp: Option<&Stamp<'_>>, content: Content) -> (Arrival, Policy) {
        let publishers_policy = stamp.map(|stamp| stamp.policy).unwrap_or_default();
        let policy = if self.policy.is_chosen() { self.policy } else { publishers_policy };
        let missed = stamp.map_or(0, |stamp| self.account(stamp));
        // Of a publisher that has not been heard again, nobody knows how much is missing.
        let missed = missed.max(std::mem::take(&mut self.has_reconnected).into());
        self.arrived += 1;
        let reports_gap = !policy.accepts_gaps();
        (Arrival { order: self.arrived, missed, reports_gap, content }, policy)
    }

    fn queue_for(&mut self, policy: Policy) -> &mut Queue {
        if let Some(index) = self.queues.iter().position(|queue| queue.policy == policy) {
            return &mut self.queues[index];
        }
        self.queues.retain(|queue| queue.policy == self.policy || !queue.arrivals.is_empty());
        let index = self.queues.len();
        if index == MOST_QUEUES {
            return &mut self.queues[0];
        }
        self.queues.push(Queue { policy, ..Queue::default() });
        &mut self.queues[index]
    }

    fn take_roll_message(&mut self, message: nats::Message<'_>, answers: &mut Vec<u8>) {
        if !message.reply.is_empty() {
            let (subject, payload) = (message.reply, self.id.as_bytes());
            nats::Message { subject, payload, ..Default::default() }.write(None, answers);
        }
        if let Some(stamp) = message.header(ABORT_HEADER).and_then(Stamp::parse)
            && self.aborts.len() < MOST_PUBLISHERS
        {
            let (arrival, _) = self.admit(Some(&stamp), Content::Abort);
            self.aborts.push_back(arrival);
        }
    }
}

impl Role for Inbox {
    fn take(&mut self, sid: &[u8], message: nats::Message<'_>, answers: &mut Vec<u8>) {
        if sid == ROLL_SID.as_bytes() {
            return self.take_roll_message(message, answers);
        }
        // A wildcard matches these too.
        if message.subject.starts_with(OWN_SUBJECTS.as_bytes()) {
            return;
        }
        let stamp = message.header(MESSAGE_HEADER).and_then(Stamp::parse);
        let tag = stamp.as_ref().map_or(0, |stamp| stamp.tag);
        let content = Content::Message { tag, payload: message.payload.into() };
        let (arrival, policy) = self.admit(stamp.as_ref(), content);
        self.queue_for(policy).push(arrival);
    }

    fn is_ready(&self) -> bool {
        !self.aborts.is_empty() || self.queues.iter().any(|queue| !queue.arrivals.is_empty())
    }

    fn is_full(&self) -> bool {
        self.queues.iter().any(Queue::is_full)
    }

    fn connection_lost(&mut self) {
        self.has_reconnected = true;
    }

    fn minds_absence(&self) -> bool {
        true
    }
}

pub struct NatsSubscriber {
    connection: Connection<Inbox>,
    /// What follows the gap that was just reported.
    after_gap: Option<Arrival>,
    slots: Slots,
    missed: u64,
}

impl NatsSubscriber {
    pub fn open(address: &Address) -> Result<Self> {
        let place = place(address, true)?;
        let subscriptions =
            format!("SUB {0} 1\r\nSUB {OWN_SUBJECTS}who.{0} {ROLL_SID}\r\n", place.subject);
        let inbox = Inbox::new(Policy::of(&address.options));
        let connection = Connection::open(address, place, subscriptions, inbox)?;
        Ok(Self { connection, after_gap: None, slots: Slots::default(), missed: 0 })
    }

    fn next_arrival(&mut self, deadline: &mut Deadline) -> Result<Arrival> {
        if let Some(arrival) = self.after_gap.take() {
            return Ok(arrival);
        }
        let arrival = self.connection.wait(deadline, |state| state.role.pop())?;
        let missed = arrival.missed;
        self.missed = self.missed.saturating_add(missed);
        if missed > 0 && arrival.reports_gap {
            self.after_gap = Some(arrival);
            return Err(Error::lagged(missed));
        }
        Ok(arrival)
    }
}

impl Incoming for NatsSubscriber {
    fn next(&mut self, deadline: &mut Deadline) -> Result<Event> {
        let Arrival { missed, content, .. } = self.next_arrival(deadline)?;
        let Content::Message { tag, payload } = content else {
            let remedy = "all that it sent has been received; receive again to wait for others";
            return Err(Error::new(ErrorKind::PeerLost, "a publisher failed").remedy(remedy));
        };
        let options = &self.connection.shared.address.options;
        if payload.len() > options.max_message {
            return Err(Limit::skipped(options, payload.len()));
        }
        let mut message = self.slots.adopt(tag, payload);
        message.set_missed(missed);
        Ok(Event::Message(message))
    }

    fn may_fetch_unasked(&self) -> bool {
        true
    }

    fn close(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Subscribing for NatsSubscriber {
    fn missed(&self) -> u64 {
        self.missed
    }
}

impl Pollable for NatsSubscriber {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.connection.arm().filter(|_| self.after_gap.is_none())
    }
}
