//! A service's client. Each request's reply subject ends in the number of its call.
//!
//! NATS does not report a server that dies, so each call has a timer. It does report a request that
//! has reached nobody, and only such a request is sent again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nearwire_wire::nats::{self, ERROR_HEADER, error_headers};

use super::connection::Connection;
use super::shared::{Handler, MOST_QUEUED_BYTES};
use super::stamp_header;
use super::subjects::{self, unique_token};
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::calls::{Answers, Calling};
use crate::transport::remote::responder::rejection;
use crate::wait::absence::Absence;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// How soon a request that has reached nobody is sent again.
const RESEND_AFTER: Duration = Duration::from_millis(50);
/// Checking the timers visits every call, so it happens no more often than this.
const TIMER_RESOLUTION: Duration = Duration::from_millis(5);
/// Longer than any program runs, and yet safe to add to an `Instant`.
const FOREVER: Duration = Duration::from_secs(1 << 32);
/// What a queued reply counts for beyond its payload, so that empty ones fill the queue too.
const REPLY_OVERHEAD: usize = 128;

enum Reply {
    Payload(Vec<u8>),
    Failure(Error),
    NoResponders,
}

#[derive(Default)]
struct ReplyQueue {
    /// Each with the number of its call.
    replies: Vec<(u64, Reply)>,
    bytes: usize,
    has_lost_connection: bool,
}

impl Handler for ReplyQueue {
    fn on_message(&mut self, _: &[u8], message: nats::Message<'_>, _: &mut Vec<u8>) {
        let last_token = nats::tokens(message.subject).last().unwrap_or_default();
        let Ok(Ok(call)) = str::from_utf8(last_token).map(str::parse) else { return };
        let reply = match message.header(ERROR_HEADER) {
            _ if message.is_no_responders() => Reply::NoResponders,
            Some(line) => {
                // The header holds one line. A Nearwire server puts the whole reason in the payload.
                let whole = String::from_utf8_lossy(message.payload);
                let has_whole = error_headers(&whole) == message.headers;
                Reply::Failure(rejection(if has_whole { message.payload } else { line }))
            }
            None => Reply::Payload(stamp_header::join(&message)),
        };
        self.bytes += REPLY_OVERHEAD + message.payload.len();
        self.replies.push((call, reply));
    }

    fn on_connection_lost(&mut self) {
        self.has_lost_connection = true;
    }

    fn is_ready(&self) -> bool {
        self.has_lost_connection || !self.replies.is_empty()
    }

    fn is_full(&self) -> bool {
        self.bytes >= MOST_QUEUED_BYTES
    }
}

struct OpenCall {
    /// Kept in case it reaches nobody.
    request: Vec<u8>,
    /// How long it is sent again while it reaches nobody.
    absence: Absence,
    reply_timeout: Duration,
    /// The generation of the connection that it went on, or `None` while it waits to be sent again.
    sent_on: Option<u64>,
    /// When it times out, or is sent again.
    due: Instant,
}

pub struct NatsClient {
    connection: Connection<ReplyQueue>,
    subject: String,
    /// The start of this client's reply subjects.
    inbox: String,
    calls: BTreeMap<u64, OpenCall>,
    /// When to check the calls' timers next.
    next_check: Instant,
    slots: Slots,
}

impl NatsClient {
    pub fn open(address: &Address) -> Result<Self> {
        let servers = subjects::parse(address, false)?;
        let inbox = format!("{}.{}", subjects::inbox_prefix(address, "_INBOX")?, unique_token());
        let subscription = format!("SUB {inbox}.* 1\r\n");
        Ok(Self {
            subject: servers.subject.clone(),
            connection: Connection::open(address, servers, subscription, ReplyQueue::default())?,
            inbox,
            calls: BTreeMap::new(),
            next_check: Instant::now() + FOREVER,
            slots: Slots::default(),
        })
    }

    fn publish(&self, call: u64, payload: &[u8], deadline: &mut Deadline) -> Result<u64> {
        let reply = format!("{}.{call}", self.inbox);
        let (subject, reply) = (self.subject.as_bytes(), reply.as_bytes());
        let (headers, payload) = stamp_header::split(&[], payload);
        let message = nats::Message { subject, reply, headers: &headers, payload };
        self.connection.publish(message, deadline)
    }

    /// Takes in what has come by `deadline`, and says whether anything had.
    fn collect(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> bool {
        let found = self.connection.wait(deadline, |state| {
            state.handler.is_ready().then(|| (std::mem::take(&mut state.handler), state.generation))
        });
        let (queue, generation) = match found {
            Ok(found) => found,
            Err(error) if error.is_wait() => return false,
            Err(error) => {
                let calls = std::mem::take(&mut self.calls);
                answers.extend(calls.into_keys().map(|number| (number, Err(error.clone()))));
                return true;
            }
        };
        let options = &self.connection.shared.address.options;
        for (number, reply) in queue.replies {
            let Some(call) = self.calls.get_mut(&number) else { continue };
            let answer = match reply {
                Reply::NoResponders => {
                    call.sent_on = None;
                    call.due = Instant::now() + RESEND_AFTER;
                    self.next_check = self.next_check.min(call.due);
                    continue;
                }
                Reply::Payload(bytes) if bytes.len() > options.max_message => {
                    Err(Limit::skipped(options, bytes.len()))
                }
                Reply::Payload(bytes) => Ok(self.slots.adopt(0, bytes)),
                Reply::Failure(error) => Err(error),
            };
            self.calls.remove(&number);
            answers.push((number, answer));
        }
        if queue.has_lost_connection {
            let error =
                Error::new(ErrorKind::PeerLost, "the NATS server went before the reply came")
                    .remedy("the request is not sent again; the next call goes to another server");
            self.calls.retain(|&number, call| {
                let is_lost = call.sent_on.is_some_and(|sent_on| sent_on < generation);
                if is_lost {
                    answers.push((number, Err(error.clone())));
                }
                !is_lost
            });
        }
        true
    }

    /// Sends again what has reached nobody, and fails what has waited too long.
    fn check_timers(&mut self, answers: &mut Answers) {
        let now = Instant::now();
        let connect_timeout = self.connection.shared.address.options.connect_timeout;
        let mut calls = std::mem::take(&mut self.calls);
        calls.retain(|&number, call| {
            let error = match call.sent_on {
                _ if now < call.due => return true,
                Some(_) => {
                    let cause = format!("no reply came within {:?}", call.reply_timeout);
                    Error::new(ErrorKind::PeerLost, cause).remedy(
                        "the server may have died; if it is only slow, raise ?reply_timeout",
                    )
                }
                None if call.absence.is_too_long() => {
                    let cause = format!("nobody served this subject within {connect_timeout:?}");
                    Error::new(ErrorKind::NotFound, cause)
                }
                None => {
                    call.sent_on = self.publish(number, &call.request, &mut Deadline::Now).ok();
                    call.due = now + call.sent_on.map_or(RESEND_AFTER, |_| call.reply_timeout);
                    return true;
                }
            };
            answers.push((number, Err(error)));
            false
        });
        let first_due = calls.values().map(|call| call.due).min().unwrap_or(now + FOREVER);
        self.next_check = first_due.max(now + TIMER_RESOLUTION);
        self.calls = calls;
    }

    fn time_to_check(&self) -> Duration {
        self.next_check.saturating_duration_since(Instant::now())
    }
}

impl Calling for NatsClient {
    fn send(
        &mut self,
        call: u64,
        request: &[u8],
        deadline: &mut Deadline,
        answers: &mut Answers,
    ) -> Result<()> {
        self.collect(&mut Deadline::Now, answers);
        // The request would run, and its reply could not come.
        self.connection.shared.lock().refused_subscription.clone().map_or(Ok(()), Err)?;
        let options = &self.connection.shared.address.options;
        // A call whose own timeout is longer than `?reply_timeout` must end by its own, so its timer
        // runs a little past that.
        let own_timeout =
            deadline.left().map_or(Duration::ZERO, |left| left.saturating_add(RESEND_AFTER));
        let reply_timeout = options.reply_timeout.max(own_timeout).min(FOREVER);
        let sent_on = Some(self.publish(call, request, deadline)?);
        let absence = Absence::begin(options);
        let due = Instant::now() + reply_timeout;
        self.calls.insert(
            call,
            OpenCall { request: request.into(), absence, reply_timeout, sent_on, due },
        );
        self.next_check = self.next_check.min(due);
        Ok(())
    }

    fn receive(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        let timeout = deadline.within(self.time_to_check());
        let has_come = self.collect(&mut Deadline::In(timeout), answers);
        if self.time_to_check().is_zero() {
            self.check_timers(answers);
        } else if !has_come && deadline.passed() {
            return Err(Error::of(ErrorKind::TimedOut));
        }
        Ok(())
    }

    fn forget(&mut self, call: u64) {
        self.calls.remove(&call);
    }

    fn absence(&self) -> Option<Error> {
        let shared = &self.connection.shared;
        let state = shared.lock();
        state.socket.is_none().then(|| shared.not_reached(state.last_failure.as_ref()))
    }
}

impl Pollable for NatsClient {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        let limit = (!self.calls.is_empty()).then(|| self.time_to_check());
        self.connection.arm().map(|wakeup| wakeup.within(limit))
    }
}
