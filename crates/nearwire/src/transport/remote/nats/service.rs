//! Clients and servers. Errors travel in the headers that NATS services use.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nearwire_wire::nats::{self, ERROR_HEADER, error_headers, is_literal};

use super::connection::{Connection, Role};
use super::{MOST_HELD, place, unique};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::calls::{Answer, Answers, Calling, Responder, Serving};
use crate::transport::remote::responder::{rejection, responder};
use crate::transport::remote::servers::decode;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// How soon a request that has reached nobody is sent again.
const AGAIN: Duration = Duration::from_millis(50);
/// Longer than any program runs.
const FOREVER: Duration = Duration::from_secs(1 << 32);

/// Requests with their reply subjects.
#[derive(Default)]
struct RequestQueue(VecDeque<(Vec<u8>, Vec<u8>)>, usize);

impl RequestQueue {
    fn pop(&mut self) -> Option<(Vec<u8>, Vec<u8>)> {
        self.0.pop_front().inspect(|(request, _)| self.1 -= request.len())
    }
}

impl Role for RequestQueue {
    // A request may outlive its server, and be answered after the close.
    const LINGERS: bool = true;

    fn take(&mut self, _: &[u8], request: nats::Message<'_>, answers: &mut Vec<u8>) {
        if self.0.len() < MOST_HELD[1] && self.1 < MOST_HELD[0] {
            self.1 += request.payload.len();
            self.0.push_back((request.payload.into(), request.reply.into()));
        } else if !request.reply.is_empty() {
            let reason = "the server has too many requests waiting";
            let (headers, payload) = (&error_headers(reason), reason.as_bytes());
            nats::Message { subject: request.reply, reply: &[], headers, payload }
                .write(None, answers);
        }
    }

    fn is_ready(&self) -> bool {
        !self.0.is_empty()
    }
}

pub struct Service {
    connection: Arc<Connection<RequestQueue>>,
    slots: Slots,
}

impl Service {
    pub fn open(address: &Address) -> Result<Self> {
        let (place, group) =
            (place(address, true)?, address.option("queue").map_or("nearwire".into(), decode));
        if !is_literal(group.as_bytes()) || group.len() > 255 {
            return Err(Error::new(
                ErrorKind::InvalidAddress,
                "a queue group is a word of up to 255 bytes",
            ));
        }
        let subscription = format!("SUB {} {group} 1\r\n", place.subject);
        let connection = Connection::open(address, place, subscription, RequestQueue::default())?;
        Ok(Self { connection: connection.into(), slots: Slots::default() })
    }

    fn responder(&self, subject: Vec<u8>) -> Responder {
        let connection = Arc::clone(&self.connection);
        let back = move |answer: Result<&[u8], &str>| {
            let headers = answer.err().map(error_headers).unwrap_or_default();
            let payload = answer.unwrap_or_else(str::as_bytes);
            let message =
                nats::Message { subject: &subject, reply: &[], headers: &headers, payload };
            match (!subject.is_empty()).then(|| connection.publish(message, &mut Deadline::Never)) {
                Some(Err(error)) if error.kind() != ErrorKind::NotFound => Err(error),
                _ => Ok(()),
            }
        };
        responder(&self.connection.shared.address, back)
    }
}

impl Serving for Service {
    fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Responder)> {
        loop {
            let (request, reply) = self.connection.wait(deadline, |state| state.role.pop())?;
            let (responder, options) =
                (self.responder(reply), &self.connection.shared.address.options);
            if request.len() <= options.max_message {
                return Ok((self.slots.adopt(0, request), responder));
            }
            responder
                .send(Answer::Rejected(Limit::of(options).error(request.len() as u64).cause()))?;
        }
    }

    /// The requests that it has not taken fail at once, instead of at their clients' timeouts.
    fn close(&mut self) -> Result<()> {
        let connection = &self.connection;
        let mut state = connection.shared.lock();
        let owes_answers = state.is_unsettled();
        state.subscriptions.clear();
        connection.write(&mut state, [b"UNSUB 1\r\n", &[], &[]]);
        drop(state);
        match connection.settle() {
            Ok(true) => {}
            _ if !owes_answers => return Ok(()),
            Ok(false) => {
                let cause = "the NATS server was lost, and perhaps answers with it";
                return Err(Error::new(ErrorKind::PeerLost, cause).remedy("their calls time out"));
            }
            Err(error) => return Err(error),
        }
        let untaken = std::mem::take(&mut connection.shared.lock().role);
        for (_, reply) in untaken.0 {
            let _ = self.responder(reply).send(Answer::Dropped);
        }
        Ok(())
    }
}

enum Reply {
    Payload(Vec<u8>),
    Failure(Error),
    Nobody,
}

#[derive(Default)]
struct Replies {
    queue: VecDeque<(u64, Reply)>,
    bytes: usize,
    is_lost: bool,
}

impl Role for Replies {
    fn take(&mut self, _: &[u8], message: nats::Message<'_>, _: &mut Vec<u8>) {
        let call = nats::tokens(message.subject)
            .last()
            .and_then(|last| str::from_utf8(last).ok()?.parse().ok());
        let reply = match message.header(ERROR_HEADER) {
            _ if message.is_no_responders() => Reply::Nobody,
            // Our own servers put the whole reason in the payload.
            Some(line) => match String::from_utf8_lossy(message.payload) {
                whole if error_headers(&whole) == message.headers => {
                    Reply::Failure(rejection(message.payload))
                }
                _ => Reply::Failure(rejection(line)),
            },
            None => Reply::Payload(message.payload.into()),
        };
        self.bytes += 128 + message.payload.len();
        self.queue.extend(call.map(|call| (call, reply)));
    }

    fn is_ready(&self) -> bool {
        self.is_lost || !self.queue.is_empty()
    }

    fn is_full(&self) -> bool {
        !self.queue.is_empty() && self.bytes >= MOST_HELD[0]
    }

    fn connection_lost(&mut self) {
        self.is_lost = true;
    }
}

struct Pending {
    /// Kept in case it reaches nobody.
    request: Vec<u8>,
    began: Instant,
    patience: Duration,
    /// The connection that it went on, or `None` while it waits to be sent again.
    losses: Option<u64>,
    due: Instant,
}

pub struct Calls {
    connection: Connection<Replies>,
    subject: String,
    inbox: String,
    pending: BTreeMap<u64, Pending>,
    /// No pending call is due before this.
    review: Instant,
    slots: Slots,
}

impl Calls {
    pub fn open(address: &Address) -> Result<Self> {
        let (place, inbox) = (place(address, false)?, format!("_INBOX.{}", unique()));
        let subject = place.subject.clone();
        let connection =
            Connection::open(address, place, format!("SUB {inbox}.* 1\r\n"), Replies::default())?;
        let (pending, slots) = Default::default();
        Ok(Self { connection, subject, inbox, pending, review: Instant::now() + FOREVER, slots })
    }

    fn publish(&self, call: u64, payload: &[u8], deadline: &mut Deadline) -> Result<u64> {
        let reply = format!("{}.{call}", self.inbox);
        let message = nats::Message {
            subject: self.subject.as_bytes(),
            reply: reply.as_bytes(),
            headers: &[],
            payload,
        };
        self.connection.publish(message, deadline)
    }

    /// Takes in what has come by `deadline`, and says whether anything had.
    fn collect(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> bool {
        let found = self.connection.wait(deadline, |state| {
            state.role.is_ready().then(|| (std::mem::take(&mut state.role), state.losses))
        });
        let (replies, losses) = match found {
            Ok(found) => found,
            Err(error) if error.is_wait() => return false,
            Err(trouble) => {
                std::mem::take(&mut self.pending)
                    .into_keys()
                    .for_each(|call| answers.push((call, Err(trouble.clone()))));
                return true;
            }
        };
        let options = &self.connection.shared.address.options;
        for (call, reply) in replies.queue {
            let Some(pending) = self.pending.get_mut(&call) else { continue };
            let answer = match reply {
                Reply::Nobody => {
                    (pending.losses, pending.due) = (None, Instant::now() + AGAIN);
                    self.review = self.review.min(pending.due);
                    continue;
                }
                Reply::Payload(bytes) if bytes.len() > options.max_message => {
                    Err(Limit::skipped(options, bytes.len()))
                }
                Reply::Payload(bytes) => Ok(self.slots.adopt(0, bytes)),
                Reply::Failure(error) => Err(error),
            };
            self.pending.remove(&call);
            answers.push((call, answer));
        }
        if replies.is_lost {
            let error =
                Error::new(ErrorKind::PeerLost, "the NATS server went before the reply came")
                    .remedy("the request is not sent again; the next call goes to another server");
            self.pending.retain(|&call, pending| {
                let is_lost = pending.losses.is_some_and(|then| then < losses);
                is_lost.then(|| answers.push((call, Err(error.clone())))).is_none()
            });
        }
        true
    }

    /// Sends again what has reached nobody, and fails what has waited too long.
    fn review(&mut self, answers: &mut Answers) {
        let (now, mut pending) = (Instant::now(), std::mem::take(&mut self.pending));
        let patience = self.connection.shared.address.options.connect_timeout;
        pending.retain(|&call, it| {
            let error = match it.losses {
                _ if now < it.due => return true,
                Some(_) => Error::new(
                    ErrorKind::PeerLost,
                    format!("no reply came within {:?}", it.patience),
                )
                .remedy("the server may have died; if it is only slow, raise ?reply_timeout"),
                None if now - it.began >= patience => Error::new(
                    ErrorKind::NotFound,
                    format!("nobody served this subject within {patience:?}"),
                ),
                None => {
                    it.losses = self.publish(call, &it.request, &mut Deadline::Now).ok();
                    it.due = now + if it.losses.is_some() { it.patience } else { AGAIN };
                    return true;
                }
            };
            answers.push((call, Err(error)));
            false
        });
        // Calls that fall due close together are looked at together.
        let next = pending.values().map(|it| it.due).min().unwrap_or(now + FOREVER);
        (self.pending, self.review) = (pending, next.max(now + AGAIN / 10));
    }
}

impl Calling for Calls {
    fn send(
        &mut self,
        call: u64,
        request: &[u8],
        deadline: &mut Deadline,
        answers: &mut Answers,
    ) -> Result<()> {
        self.collect(&mut Deadline::Now, answers);
        let allowed = self.connection.shared.address.options.reply_timeout;
        // A call with a longer timeout of its own ends by that.
        let own = deadline.left().map_or(Duration::ZERO, |left| left.saturating_add(AGAIN));
        let (patience, losses) =
            (allowed.max(own).min(FOREVER), Some(self.publish(call, request, deadline)?));
        let began = Instant::now();
        self.pending.insert(
            call,
            Pending { request: request.into(), began, patience, losses, due: began + patience },
        );
        self.review = self.review.min(began + patience);
        Ok(())
    }

    fn receive(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        let mut wait =
            Deadline::In(deadline.within(self.review.saturating_duration_since(Instant::now())));
        let has_come = self.collect(&mut wait, answers);
        if Instant::now() >= self.review {
            self.review(answers);
        } else if !has_come && deadline.passed() {
            return Err(Error::of(ErrorKind::TimedOut));
        }
        Ok(())
    }

    fn forget(&mut self, call: u64) {
        self.pending.remove(&call);
    }

    fn absence(&self) -> Option<Error> {
        self.connection.absence()
    }
}

impl Pollable for Calls {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        let limit = (!self.pending.is_empty())
            .then(|| self.review.saturating_duration_since(Instant::now()));
        self.connection.arm().map(|wakeup| wakeup.within(limit))
    }
}

impl Pollable for Service {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.connection.arm()
    }
}
