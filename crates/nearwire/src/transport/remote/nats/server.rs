//! A service's server. It is a member of a queue group, and its errors travel in the headers that
//! NATS services use.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use nearwire_wire::nats::{self, error_headers, is_literal};

use super::connection::Connection;
use super::shared::{Handler, MOST_QUEUED_BYTES, MOST_QUEUED_MESSAGES, Stage};
use super::{stamp_header, subjects};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::calls::{Answer, Responder, Serving};
use crate::transport::remote::responder::responder;
use crate::transport::remote::servers::decode;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// Replies under any further inbox prefix do not wait to learn whether they are permitted.
const MOST_PREFIXES: usize = 256;

struct Request {
    payload: Vec<u8>,
    subject: Box<str>,
    /// Empty if the request wants no answer.
    reply_subject: Vec<u8>,
}

#[derive(Default)]
struct RequestQueue {
    requests: VecDeque<Request>,
    bytes: usize,
    /// How many were taken and can still be answered.
    taken: usize,
    is_closing: bool,
    /// The first words of the subjects to which replies have gone without a refusal.
    permitted_prefixes: HashSet<Vec<u8>>,
}

/// Counts as one of [`RequestQueue::taken`] for as long as it lives.
struct Taken(Arc<Connection<RequestQueue>>);

impl Drop for Taken {
    fn drop(&mut self) {
        // A forked child lacks the thread, which may have held the lock at the fork.
        if !self.0.origin.is_here() {
            return;
        }
        let mut state = self.0.shared.lock();
        state.handler.taken -= 1;
        if state.handover == Stage::Joining {
            self.0.shared.wake_thread.set();
        }
    }
}

impl RequestQueue {
    fn pop(&mut self) -> Option<Request> {
        let request = self.requests.pop_front()?;
        self.bytes -= request.payload.len();
        self.taken += 1;
        Some(request)
    }
}

impl Handler for RequestQueue {
    // A request keeps the connection alive, and may be answered after its server has closed.
    const LINGERS: bool = true;
    // A reply that the NATS server refused must not keep another caller's from being sent.
    const REPORTS_AT_SEND: bool = false;
    const ANSWERS: bool = true;

    fn on_message(&mut self, _: &[u8], message: nats::Message<'_>, out: &mut Vec<u8>) {
        let reply = message.reply;
        if self.requests.len() < MOST_QUEUED_MESSAGES && self.bytes < MOST_QUEUED_BYTES {
            let payload = stamp_header::join(&message);
            let subject = String::from_utf8_lossy(message.subject).into();
            self.bytes += payload.len();
            self.requests.push_back(Request { payload, subject, reply_subject: reply.into() });
        } else if !reply.is_empty() {
            let reason = "the server has too many requests waiting";
            let (headers, payload) = (&error_headers(reason), reason.as_bytes());
            nats::Message { subject: reply, reply: &[], headers, payload }.write(None, out);
        }
    }

    fn owes_answers(&self) -> bool {
        self.taken > 0 || (self.is_ready() && !self.is_closing)
    }

    fn is_ready(&self) -> bool {
        !self.requests.is_empty()
    }
}

pub struct NatsServer {
    connection: Arc<Connection<RequestQueue>>,
    slots: Slots,
}

impl NatsServer {
    pub fn open(address: &Address) -> Result<Self> {
        let servers = subjects::parse(address, true)?;
        let group = address.option("queue").map_or("nearwire".into(), decode);
        if !is_literal(group.as_bytes()) || group.len() > 255 {
            let cause = "a queue group is a word of up to 255 bytes";
            return Err(Error::new(ErrorKind::InvalidAddress, cause));
        }
        let subscription = format!("SUB {} {group} 1\r\n", servers.subject);
        let connection = Connection::open(address, servers, subscription, RequestQueue::default())?;
        Ok(Self { connection: connection.into(), slots: Slots::default() })
    }

    /// For a request that was just popped.
    fn responder(&self, subject: Vec<u8>) -> Responder {
        let taken = Taken(Arc::clone(&self.connection));
        responder(&self.connection.shared.address, move |answer| {
            if subject.is_empty() {
                return Ok(());
            }
            let (headers, payload) = match answer {
                Ok(reply) => stamp_header::split(&[], reply),
                Err(reason) => (error_headers(reason).into(), reason.as_bytes()),
            };
            let message =
                nats::Message { subject: &subject, reply: &[], headers: &headers, payload };
            let Taken(connection) = &taken;
            match connection.publish(message, &mut Deadline::Never) {
                Ok(_) => check_first_reply(connection, &subject),
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                Err(error) => Err(error),
            }
        })
    }
}

/// Fails if the reply that was just published is refused, unless one under its prefix has passed.
fn check_first_reply(connection: &Connection<RequestQueue>, subject: &[u8]) -> Result<()> {
    let prefix = nats::tokens(subject).next().unwrap_or_default();
    let is_new = |known: &HashSet<Vec<u8>>| known.len() < MOST_PREFIXES && !known.contains(prefix);
    if is_new(&connection.shared.lock().handler.permitted_prefixes) {
        connection.check_permission(subject, &mut Deadline::Never)?;
        connection.shared.lock().handler.permitted_prefixes.insert(prefix.into());
    }
    Ok(())
}

impl Serving for NatsServer {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Responder)> {
        loop {
            let request = self.connection.receive(deadline, RequestQueue::pop)?;
            let responder = self.responder(request.reply_subject);
            match Limit::of(&self.connection.shared.address.options).check(request.payload.len()) {
                Ok(()) => {
                    let mut message = self.slots.adopt(0, request.payload);
                    message.set_subject(request.subject);
                    return Ok((message, responder));
                }
                Err(error) => responder.send(Answer::Rejected(error.cause()))?,
            }
        }
    }

    /// It answers the requests that it has not taken, so that their calls fail at once.
    fn close(&mut self) -> Result<()> {
        let connection = &self.connection;
        let mut state = connection.shared.lock();
        let has_unconfirmed_answers = state.has_unconfirmed();
        state.handler.is_closing = true;
        drop(state);
        connection.unsubscribe();
        // Once the server has confirmed the UNSUB, no more requests can come.
        let mut outcome = Ok(());
        match connection.linger() {
            Ok(true) => {}
            Err(refusal) if refusal.kind() == ErrorKind::PermissionDenied => outcome = Err(refusal),
            _ if !has_unconfirmed_answers => return Ok(()),
            Ok(false) => {
                let cause = "the NATS server was lost, and perhaps answers with it";
                return Err(Error::new(ErrorKind::PeerLost, cause).remedy("their calls time out"));
            }
            Err(error) => return Err(error),
        }
        for request in std::iter::from_fn(|| connection.shared.lock().handler.pop()) {
            let _ = self.responder(request.reply_subject).send(Answer::Dropped);
        }
        outcome
    }
}

impl Pollable for NatsServer {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.connection.arm_to_receive()
    }
}
