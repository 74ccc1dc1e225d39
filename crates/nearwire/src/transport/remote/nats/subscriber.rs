//! A topic's subscriber.

use super::backlog::{Arrival, Backlog, CONTROL_SID, Content};
use super::connection::Connection;
use super::subjects;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::{Event, Incoming, Subscribing};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

pub struct NatsSubscriber {
    connection: Connection<Backlog>,
    /// What follows the gap that was just reported.
    after_gap: Option<Arrival>,
    slots: Slots,
    missed: u64,
}

impl NatsSubscriber {
    pub fn open(address: &Address) -> Result<Self> {
        let servers = subjects::parse(address, true)?;
        let control = subjects::control(&servers.subject);
        let subscriptions = format!("SUB {} 1\r\nSUB {control} {CONTROL_SID}\r\n", servers.subject);
        let backlog = Backlog::new(&address.options);
        let connection = Connection::open(address, servers, subscriptions, backlog)?;
        Ok(Self { connection, after_gap: None, slots: Slots::default(), missed: 0 })
    }

    fn next_arrival(&mut self, deadline: &mut Deadline) -> Result<Arrival> {
        if let Some(arrival) = self.after_gap.take() {
            return Ok(arrival);
        }
        let arrival = self.connection.receive(deadline, Backlog::pop)?;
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
        let options = &self.connection.shared.address.options;
        let (tag, payload, subject, source) = match content {
            Content::Message { tag, payload, subject, source } => (tag, payload, subject, source),
            Content::TooLarge(len) => return Err(Limit::skipped(options, len)),
            Content::Abort => {
                let remedy = "all that it sent has been received; receive again to wait for others";
                return Err(Error::new(ErrorKind::PeerLost, "a publisher failed").remedy(remedy));
            }
        };
        if payload.len() > options.max_message {
            return Err(Limit::skipped(options, payload.len()));
        }
        let mut message = self.slots.adopt(tag, payload);
        message.set_missed(missed);
        message.set_source(source);
        message.set_subject(subject);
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

    fn take_in_the_rest(&mut self) -> Result<()> {
        let connection = &self.connection;
        connection.shared.lock().handler.is_ending = true;
        connection.unsubscribe();
        if connection.linger().unwrap_or(false) && !connection.shared.lock().handler.is_in_doubt {
            return Ok(());
        }
        let cause = "a server was lost or did not answer, so the last messages may be missing";
        Err(Error::new(ErrorKind::PeerLost, cause))
    }

    fn server_id(&self) -> Option<String> {
        self.connection.shared.lock().server_id.clone()
    }
}

impl Pollable for NatsSubscriber {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.connection.arm_to_receive().filter(|_| self.after_gap.is_none())
    }
}
