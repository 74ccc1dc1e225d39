//! Publishers and subscribers.
//!
//! Each message has the header `Nearwire: PUBLISHER NUMBER TAG`, from which a subscriber counts what
//! it has missed, wherever that was lost.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::Write;
use std::time::Duration;

use nearwire_wire::nats;

use super::connection::{Connection, Role};
use super::{MOST_HELD, OWN_SUBJECTS, place, unique};
use crate::deadline::Deadline;
use crate::end::Limit;
use crate::message::Slots;
use crate::waiting::Nap;
use crate::{Address, Error, ErrorKind, Message, Result};

/// How long subscribers have to answer a roll call.
const ROLL_CALL: Duration = Duration::from_millis(200);
/// A subscriber starts afresh when it has heard this many publishers.
const MOST_PUBLISHERS: usize = 65_536;

/// The subscribers that have answered roll calls with this reply subject.
#[derive(Default)]
struct Roll(Vec<u8>, HashSet<Vec<u8>>);

impl Role for Roll {
    fn take(&mut self, _: &[u8], message: nats::Message<'_>, _: &mut Vec<u8>) {
        if message.subject == self.0 && message.headers.is_empty() {
            self.1.insert(message.payload.into());
        }
    }

    fn is_ready(&self) -> bool {
        false
    }

    fn lingers(&self) -> bool {
        true
    }
}

pub struct Feed {
    connection: Connection<Roll>,
    subject: String,
    id: String,
    sent: u64,
    /// The connection of the first message since the last flush, and the ping of that flush.
    unconfirmed: Option<u64>,
    ping: Option<(u64, u64)>,
    /// When the roll is called again, while a wait for subscribers goes on.
    roll_call: Option<Deadline>,
}

impl Feed {
    pub fn open(address: &Address) -> Result<Self> {
        let (place, id) = (place(address, false)?, unique());
        let (subject, subscription) =
            (place.subject.clone(), format!("SUB {OWN_SUBJECTS}here.{id}.* 1\r\n"));
        let connection = Connection::open(address, place, subscription, Roll::default())?;
        Ok(Self {
            connection,
            subject,
            id,
            sent: 0,
            unconfirmed: None,
            ping: None,
            roll_call: None,
        })
    }

    pub fn send(&mut self, tag: u8, payload: &[u8], mut deadline: Deadline) -> Result<()> {
        let mut headers = Vec::with_capacity(80);
        let _ = write!(headers, "NATS/1.0\r\nNearwire: {} {} {tag}\r\n\r\n", self.id, self.sent);
        let message = nats::Message {
            subject: self.subject.as_bytes(),
            reply: &[],
            headers: &headers,
            payload,
        };
        let losses = self.connection.publish(message, &mut deadline)?;
        (self.sent, self.unconfirmed, self.ping) =
            (self.sent + 1, self.unconfirmed.or(Some(losses)), None);
        Ok(())
    }

    pub fn flush(&mut self, mut deadline: Deadline) -> Result<()> {
        let Some(losses) = self.unconfirmed else { return Ok(()) };
        let ping = *self.ping.get_or_insert_with(|| self.connection.ping());
        let is_confirmed = self.connection.confirm(ping, &mut deadline)? && ping.0 == losses;
        (self.unconfirmed, self.ping) = (None, None);
        let lost =
            || Error::new(ErrorKind::PeerLost, "a server was lost, and perhaps messages with it");
        is_confirmed
            .then_some(())
            .ok_or_else(|| lost().remedy("subscribers count them as missed; sending can go on"))
    }

    pub fn close(mut self, _is_clean: bool) -> Result<()> {
        self.flush(Deadline::In(crate::deadline::LINGER))
    }

    pub fn subscribers(&mut self) -> Result<usize> {
        self.roll_call = None;
        self.call_the_roll(&mut Deadline::Never)?;
        self.roll_call = None;
        std::thread::sleep(ROLL_CALL);
        Ok(self.connection.shared.lock().role.1.len())
    }

    pub fn wait_for(&mut self, count: usize, mut deadline: Deadline) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        loop {
            if self.roll_call.is_none_or(|mut next| next.passed()) {
                self.call_the_roll(&mut deadline)?;
            }
            let mut wait = Deadline::In(deadline.within(ROLL_CALL));
            match self
                .connection
                .wait(&mut wait, |state| (state.role.1.len() >= count).then_some(()))
            {
                Err(error) if error.is_wait() && !deadline.passed() => {}
                waited => return waited.inspect(|()| self.roll_call = None),
            }
        }
    }

    fn call_the_roll(&mut self, deadline: &mut Deadline) -> Result<()> {
        let subject = format!("{OWN_SUBJECTS}who.{}", self.subject);
        let mut state = self.connection.shared.lock();
        if self.roll_call.is_none() {
            state.role =
                Roll(format!("{OWN_SUBJECTS}here.{}.{}", self.id, unique()).into(), HashSet::new());
        }
        let reply = state.role.0.clone();
        drop(state);
        let message =
            nats::Message { subject: subject.as_bytes(), reply: &reply, ..Default::default() };
        self.connection.publish(message, deadline)?;
        self.roll_call = Some(Deadline::In(ROLL_CALL).started());
        Ok(())
    }
}

struct Arrival {
    tag: u8,
    missed: u64,
    payload: Vec<u8>,
}

#[derive(Default)]
struct Inbox {
    id: String,
    depth: usize,
    blocks: bool,
    queue: VecDeque<Arrival>,
    bytes: usize,
    /// The number that each publisher's next message should have.
    publishers: HashMap<Vec<u8>, u64>,
    has_reconnected: bool,
}

impl Inbox {
    fn pop(&mut self) -> Option<Arrival> {
        self.queue.pop_front().inspect(|arrival| self.bytes -= arrival.payload.len())
    }

    /// The tag, and how many of that publisher's messages did not come before this one.
    fn account(&mut self, header: &[u8]) -> Option<(u8, u64)> {
        let mut words = str::from_utf8(header).ok()?.split(' ');
        let (id, number) = (
            words.next().filter(|id| id.len() <= 32)?.as_bytes(),
            words.next()?.parse::<u64>().ok()?,
        );
        if !self.publishers.contains_key(id) {
            if self.publishers.len() >= MOST_PUBLISHERS {
                self.publishers.clear();
            }
            self.publishers.insert(id.into(), number);
        }
        let expected = self.publishers.get_mut(id)?;
        let missed = number.saturating_sub(*expected).min(1 << 40);
        *expected = number.saturating_add(1).max(*expected);
        Some((words.next()?.parse().ok()?, missed))
    }
}

impl Role for Inbox {
    fn take(&mut self, sid: &[u8], message: nats::Message<'_>, answers: &mut Vec<u8>) {
        if sid == b"2" && !message.reply.is_empty() {
            nats::Message {
                subject: message.reply,
                payload: self.id.as_bytes(),
                ..Default::default()
            }
            .write(None, answers);
        }
        if message.subject.starts_with(OWN_SUBJECTS.as_bytes()) {
            return;
        }
        let (tag, missed) =
            message.header("Nearwire").and_then(|header| self.account(header)).unwrap_or_default();
        // Of a publisher that has not been heard again, nobody knows how much is missing.
        let missed = missed.max(std::mem::take(&mut self.has_reconnected).into());
        self.bytes += message.payload.len();
        self.queue.push_back(Arrival { tag, missed, payload: message.payload.into() });
        while !self.blocks
            && self.queue.len() > 1
            && (self.queue.len() > self.depth || self.bytes > MOST_HELD[0])
        {
            let dropped = self.pop().map_or(0, |oldest| oldest.missed + 1);
            self.queue[0].missed = self.queue[0].missed.saturating_add(dropped);
        }
    }

    fn is_ready(&self) -> bool {
        !self.queue.is_empty()
    }

    fn is_full(&self) -> bool {
        self.blocks && (self.queue.len() >= self.depth || self.bytes >= MOST_HELD[0])
    }

    fn connection_lost(&mut self) {
        self.has_reconnected = true;
    }

    fn minds_absence(&self) -> bool {
        true
    }
}

pub struct Listening {
    connection: Connection<Inbox>,
    slots: Slots,
    pub missed: u64,
}

impl Listening {
    pub fn open(address: &Address) -> Result<Self> {
        let (place, options) = (place(address, true)?, &address.options);
        let subscriptions = format!("SUB {0} 1\r\nSUB {OWN_SUBJECTS}who.{0} 2\r\n", place.subject);
        let depth = options.depth.unwrap_or(MOST_HELD[1]);
        let inbox =
            Inbox { id: unique(), depth, blocks: options.block == Some(true), ..Inbox::default() };
        Ok(Self {
            connection: Connection::open(address, place, subscriptions, inbox)?,
            slots: Slots::default(),
            missed: 0,
        })
    }

    pub fn recv(&mut self, deadline: &mut Deadline) -> Result<Message> {
        let Arrival { tag, missed, payload } =
            self.connection.wait(deadline, |state| state.role.pop())?;
        self.missed = self.missed.saturating_add(missed);
        let options = &self.connection.shared.address.options;
        if payload.len() > options.max_message {
            return Err(Limit::skipped(options, payload.len()));
        }
        let mut message = self.slots.adopt(tag, payload);
        message.set_missed(missed);
        Ok(message)
    }

    pub fn arm(&self) -> Option<Nap<'_>> {
        self.connection.arm()
    }
}
