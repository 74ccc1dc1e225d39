//! A topic's publisher.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nearwire_wire::nats;

use super::connection::{Connection, Role};
use super::stamp::{ABORT_HEADER, MESSAGE_HEADER, Policy, Stamp};
use super::{OWN_SUBJECTS, place, unique};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::{Outgoing, Publishing};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;

/// How long subscribers have to answer a roll call.
const ROLL_CALL: Duration = Duration::from_millis(200);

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
}

pub struct NatsPublisher {
    connection: Connection<Roll>,
    subject: String,
    id: String,
    sent: u64,
    policy: Policy,
    /// Whether a message was sent since the last flush, and the ping of a flush that timed out.
    is_unflushed: bool,
    ping: Option<(u64, u64)>,
    /// When the roll is called again, while a wait for subscribers goes on.
    roll_call: Option<Deadline>,
}

impl NatsPublisher {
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
            policy: Policy::of(&address.options),
            is_unflushed: false,
            ping: None,
            roll_call: None,
        })
    }

    fn needs_confirming(&self) -> bool {
        let state = self.connection.shared.lock();
        self.is_unflushed && (state.is_unsettled() || state.trouble.is_some())
    }

    /// Ends a flush. It fails if this or an earlier connection went with messages unconfirmed.
    fn conclude(&mut self, is_confirmed: bool, remedy: &'static str) -> Result<()> {
        self.ping = None;
        let was_unflushed = std::mem::take(&mut self.is_unflushed);
        let is_lost = !is_confirmed || self.connection.shared.lock().has_lost_unconfirmed;
        if was_unflushed && is_lost {
            let cause = "a server was lost, and perhaps messages with it";
            return Err(Error::new(ErrorKind::PeerLost, cause).remedy(remedy));
        }
        Ok(())
    }

    /// It follows the last message, and does not wait for room.
    fn announce_abort(&self) {
        let (subject, headers) = (self.roll_subject(), self.stamp(0).to_headers(ABORT_HEADER));
        let notice =
            nats::Message { subject: subject.as_bytes(), headers: &headers, ..Default::default() };
        let mut bytes = Vec::new();
        notice.write(None, &mut bytes);
        self.connection.write(&mut self.connection.shared.lock(), [&bytes, &[], &[]]);
    }

    fn stamp(&self, tag: u8) -> Stamp<'_> {
        Stamp { publisher: &self.id, number: self.sent, tag, policy: self.policy }
    }

    /// Every Nearwire subscriber of the topic hears this subject, and no other program need.
    fn roll_subject(&self) -> String {
        format!("{OWN_SUBJECTS}who.{}", self.subject)
    }

    fn call_the_roll(&mut self, deadline: &mut Deadline) -> Result<()> {
        let subject = self.roll_subject();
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

impl Outgoing for NatsPublisher {
    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        _: &[BorrowedFd<'_>],
        mut deadline: Deadline,
    ) -> Result<()> {
        let headers = self.stamp(tag).to_headers(MESSAGE_HEADER);
        let message = nats::Message {
            subject: self.subject.as_bytes(),
            reply: &[],
            headers: &headers,
            payload,
        };
        if !self.is_unflushed {
            // Only a roll call can have been lost since the last flush.
            self.connection.shared.lock().has_lost_unconfirmed = false;
        }
        self.connection.publish(message, &mut deadline)?;
        self.sent += 1;
        (self.is_unflushed, self.ping) = (true, None);
        Ok(())
    }

    fn flush(&mut self, deadline: &mut Deadline) -> Result<()> {
        let is_confirmed = !self.needs_confirming() || {
            let ping = *self.ping.get_or_insert_with(|| self.connection.ping());
            self.connection.confirm(ping, deadline)?
        };
        self.conclude(is_confirmed, "subscribers count them as missed; sending can go on")
    }

    fn close(&mut self) -> Result<()> {
        let is_confirmed = !self.needs_confirming() || self.connection.settle()?;
        self.conclude(is_confirmed, "flush from time to time, to learn sooner what to send again")
    }

    fn arm(&mut self) -> Option<Wakeup<'_>> {
        Some(Wakeup::timed(Wakeup::RETRY))
    }

    fn abort(&mut self) {
        self.announce_abort();
        let _ = self.connection.settle();
    }
}

impl Publishing for NatsPublisher {
    fn subscribers(&mut self) -> Result<usize> {
        self.roll_call = None;
        self.call_the_roll(&mut Deadline::Never)?;
        self.roll_call = None;
        std::thread::sleep(ROLL_CALL);
        Ok(self.connection.shared.lock().role.1.len())
    }

    fn wait_for_subscribers(&mut self, count: usize, mut deadline: Deadline) -> Result<()> {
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
}
