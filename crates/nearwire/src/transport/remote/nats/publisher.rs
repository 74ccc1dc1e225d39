//! A topic's publisher.
//!
//! NATS does not say who subscribes. So a publisher counts its subscribers with a *survey*: a request
//! on the topic's control subject, which each Nearwire subscriber answers with its id.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nearwire_wire::nats;

use super::connection::{Connection, Ping};
use super::header::{ABORT_HEADER, MESSAGE_HEADER, OverflowPolicy, PIECE_HEADER, TopicHeader};
use super::protocol::Refusal;
use super::shared::{Handler, State};
use super::stamp_header;
use super::subjects::{self, CONTROL_PREFIX, unique_token};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::{Outgoing, Publishing};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;

/// How long subscribers have to answer a survey.
const SURVEY_TIME: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Survey {
    /// Each survey has its own, so that late answers to an earlier one do not count.
    reply_subject: Vec<u8>,
    subscribers: HashSet<Vec<u8>>,
    /// Why the server does not let this survey be sent.
    refused_question: Option<Error>,
    /// Why it does not let any survey's answers come on this connection.
    refused_answers: Option<Error>,
    /// Whether pieces of messages were sent, which have the same subject as a survey.
    has_sent_pieces: bool,
}

impl Survey {
    /// `None` while fewer than `count` have answered, and more could.
    fn outcome(&self, count: usize) -> Option<Result<()>> {
        let refusal = self.refused_answers.as_ref().or(self.refused_question.as_ref());
        (self.subscribers.len() >= count).then_some(Ok(())).or(refusal.cloned().map(Err))
    }
}

impl Handler for Survey {
    const KEEPS_ORDER: bool = true;

    fn on_message(&mut self, _: &[u8], message: nats::Message<'_>, _: &mut Vec<u8>) {
        // A message with headers is the server's notice that nobody listens.
        if message.subject == self.reply_subject && message.headers.is_empty() {
            self.subscribers.insert(message.payload.into());
        }
    }

    /// A user whose permissions name only the topic's own subject can still publish.
    fn on_refusal(&mut self, refusal: Refusal) -> Option<Refusal> {
        match refusal {
            Refusal { is_subscription: true, error, .. } => self.refused_answers = Some(error),
            Refusal { is_control: true, error, .. } if !self.has_sent_pieces => {
                self.refused_question = Some(error);
            }
            _ => return Some(refusal),
        }
        None
    }

    fn on_connection_lost(&mut self) {
        self.refused_answers = None;
    }

    fn is_ready(&self) -> bool {
        false
    }
}

pub struct NatsPublisher {
    connection: Connection<Survey>,
    subject: String,
    id: String,
    /// The start of the subjects on which surveys are answered.
    inbox: String,
    /// The number of the next message.
    sent: u64,
    policy: OverflowPolicy,
    /// Whether a message was sent since the last flush.
    is_unflushed: bool,
    /// Whether a whole message, and one in pieces, has been sent without a refusal.
    is_permitted: [bool; 2],
    /// The ping of a flush that timed out, for which the next flush goes on waiting.
    ping: Option<Ping>,
    /// While a wait for subscribers is unfinished, when to repeat its survey.
    next_survey: Option<Deadline>,
}

impl NatsPublisher {
    pub fn open(address: &Address) -> Result<Self> {
        let servers = subjects::parse(address, false)?;
        let id = unique_token();
        let prefix = subjects::inbox_prefix(address, &format!("{CONTROL_PREFIX}here"))?;
        let inbox = format!("{prefix}.{id}");
        let subscription = format!("SUB {inbox}.* 1\r\n");
        Ok(Self {
            subject: servers.subject.clone(),
            connection: Connection::open(address, servers, subscription, Survey::default())?,
            id,
            inbox,
            sent: 0,
            policy: OverflowPolicy::of(&address.options),
            is_unflushed: false,
            is_permitted: [false; 2],
            ping: None,
            next_survey: None,
        })
    }

    fn needs_confirming(&self) -> bool {
        let state = self.connection.shared.lock();
        self.is_unflushed && (state.has_unconfirmed() || state.pending_error.is_some())
    }

    /// Fails if this connection or an earlier one was lost with messages unconfirmed.
    fn finish_flush(&mut self, is_confirmed: bool, remedy: &'static str) -> Result<()> {
        self.ping = None;
        let was_unflushed = std::mem::take(&mut self.is_unflushed);
        let is_lost = !is_confirmed || self.connection.shared.lock().has_lost_unconfirmed;
        if was_unflushed && is_lost {
            let cause = "a server was lost, and perhaps messages with it";
            return Err(Error::new(ErrorKind::PeerLost, cause).remedy(remedy));
        }
        Ok(())
    }

    fn header(&self, tag: u8) -> TopicHeader<'_> {
        TopicHeader { publisher: &self.id, number: self.sent, tag, policy: self.policy }
    }

    fn publish_whole(&self, tag: u8, payload: &[u8], deadline: &mut Deadline) -> Result<()> {
        let headers = self.header(tag).encode(MESSAGE_HEADER);
        let (headers, payload) = stamp_header::split(&headers, payload);
        let subject = self.subject.as_bytes();
        let message = nats::Message { subject, reply: &[], headers: &headers, payload };
        self.connection.publish(message, deadline).map(drop)
    }

    /// Pieces go to the control subject, so that no other program takes one for a message.
    fn publish_in_pieces(&self, tag: u8, payload: &[u8], deadline: &mut Deadline) -> Result<()> {
        let subject = subjects::control(&self.subject);
        let headers = &self.header(tag).encode(PIECE_HEADER);
        let message = nats::Message { subject: subject.as_bytes(), reply: &[], headers, payload };
        self.connection.shared.lock().handler.has_sent_pieces = true;
        self.connection.publish_in_pieces(tag, message, deadline).map(drop)
    }

    #[cold]
    fn check_permission(&mut self, is_split: bool, deadline: &mut Deadline) -> Result<()> {
        let subject = if is_split { &subjects::control(&self.subject) } else { &self.subject };
        self.connection.check_permission(subject.as_bytes(), deadline)?;
        self.is_permitted[usize::from(is_split)] = true;
        Ok(())
    }

    /// Sends a survey. Unless it repeats that of an unfinished wait, the count starts afresh.
    fn survey(&mut self, deadline: &mut Deadline) -> Result<()> {
        let mut state = self.connection.shared.lock();
        if self.next_survey.is_none() {
            state.handler.reply_subject = format!("{}.{}", self.inbox, unique_token()).into();
            state.handler.subscribers.clear();
            state.handler.refused_question = None;
        }
        let reply = &state.handler.reply_subject.clone();
        drop(state);
        let subject = subjects::control(&self.subject);
        let message = nats::Message { subject: subject.as_bytes(), reply, ..Default::default() };
        self.connection.publish(message, deadline).map(drop)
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
        if !self.is_unflushed {
            // No message was sent since the last flush, so whatever was lost since was only a survey.
            self.connection.shared.lock().has_lost_unconfirmed = false;
        }
        let may_split = self.connection.shared.address.options.chunk;
        let is_split = match self.publish_whole(tag, payload, &mut deadline) {
            Err(error) if error.kind() == ErrorKind::TooLarge && may_split => {
                self.publish_in_pieces(tag, payload, &mut deadline).map(|()| true)?
            }
            published => published.map(|()| false)?,
        };
        self.sent += 1;
        if !self.is_permitted[usize::from(is_split)] {
            self.check_permission(is_split, &mut deadline)?;
        }
        self.is_unflushed = true;
        self.ping = None;
        Ok(())
    }

    fn flush(&mut self, deadline: &mut Deadline) -> Result<()> {
        let mut is_confirmed = true;
        if self.needs_confirming() {
            self.ping = self.ping.or_else(|| self.connection.ping());
            is_confirmed = match self.ping {
                Some(ping) => self.connection.await_pong(ping, deadline)?,
                None => false,
            };
        }
        self.finish_flush(is_confirmed, "subscribers count them as missed; sending can go on")
    }

    fn close(&mut self) -> Result<()> {
        let is_confirmed = !self.needs_confirming() || self.connection.linger()?;
        self.finish_flush(
            is_confirmed,
            "flush from time to time, to learn sooner what to send again",
        )
    }

    fn arm(&mut self) -> Option<Wakeup<'_>> {
        Some(Wakeup::timed(Wakeup::RETRY))
    }

    /// The notice follows the last message, and does not wait for room.
    fn abort(&mut self) {
        let subject = subjects::control(&self.subject);
        let headers = &self.header(0).encode(ABORT_HEADER);
        let mut notice = Vec::new();
        nats::Message { subject: subject.as_bytes(), headers, ..Default::default() }
            .write(None, &mut notice);
        self.connection.write(&mut self.connection.shared.lock(), [&notice, &[], &[]]);
        let _ = self.connection.linger();
    }
}

impl Publishing for NatsPublisher {
    fn subscribers(&mut self) -> Result<usize> {
        self.next_survey = None;
        self.survey(&mut Deadline::Never)?;
        std::thread::sleep(SURVEY_TIME);
        let state = &mut *self.connection.shared.lock();
        state.handler.outcome(usize::MAX).transpose()?;
        state.pending_error.take().map_or(Ok(state.handler.subscribers.len()), Err)
    }

    fn wait_for_subscribers(&mut self, count: usize, mut deadline: Deadline) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let enough = |state: &mut State<Survey>| state.handler.outcome(count);
        let outcome = loop {
            // A subscriber that joins after a survey has not heard it.
            if self.next_survey.is_none_or(|mut next| next.passed()) {
                self.survey(&mut deadline)?;
                self.next_survey = Some(Deadline::In(SURVEY_TIME).started());
            }
            match self.connection.wait(&mut Deadline::In(deadline.within(SURVEY_TIME)), enough) {
                Ok(outcome) => break outcome,
                Err(error) if error.is_wait() && !deadline.passed() => {}
                Err(error) => return Err(error),
            }
        };
        self.next_survey = None;
        outcome
    }

    fn server_id(&self) -> Option<String> {
        self.connection.shared.lock().server_id.clone()
    }
}
