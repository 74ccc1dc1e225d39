//! A server: takes requests from its clients in turn, and answers them from any thread.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nearwire_sys::fork::Origin;

use crate::address::Address;
use crate::address::options::Options;
use crate::error::{ErrorKind, Result};
use crate::memory::layout::answer;
use crate::message::Message;
use crate::message::loan::Loan;
use crate::transport::calls::{Answer, ReplyRoute, Responder, Serving};
use crate::transport::shm::channel::receiver::ShmReceiver;
use crate::transport::shm::channel::sender::RingSender;
use crate::transport::shm::connection::listener::Listener;
use crate::transport::shm::names::name::{Name, SERVICE};
use crate::transport::{Event, Incoming, Outgoing};
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// The way back to one client. It closes when the server and every request have let go of it.
struct ClientRoute {
    ring: Mutex<AnswerRing>,
    address: Arc<str>,
    origin: Origin,
}

struct AnswerRing {
    sender: RingSender,
    /// The request that the client takes the next answer to be for, unless a `SEEK` comes first.
    next: u64,
}

impl ClientRoute {
    fn lock(&self) -> MutexGuard<'_, AnswerRing> {
        self.ring.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AnswerRing {
    #[inline(always)]
    fn push(&mut self, request: u64, answer: Answer<'_>) -> Result<()> {
        if self.next != request {
            self.sender.answer(answer::SEEK, &request.to_ne_bytes())?;
            self.next = request;
        }
        match answer {
            Answer::Reply(bytes) => self.sender.answer(answer::REPLY, bytes),
            Answer::Loan(loan) => self.sender.answer_loan(answer::REPLY, loan),
            Answer::Rejected(reason) => self.sender.answer(answer::ERROR, reason.as_bytes()),
            Answer::Dropped => self.sender.answer(answer::DROPPED, &[]),
        }?;
        self.next = request + 1;
        Ok(())
    }
}

impl ReplyRoute for ClientRoute {
    fn address(&self) -> &Arc<str> {
        &self.address
    }

    fn send(&self, request: u64, answer: Answer<'_>) -> Result<()> {
        let mut ring = self.lock();
        let sent = ring.push(request, answer);
        // Nobody waits for an answer to a client that has gone.
        if sent.is_err() && ring.sender.has_failed() { Ok(()) } else { sent }
    }

    fn loan(&self, len: usize) -> Result<Loan> {
        let sender = &mut self.lock().sender;
        let loan = sender.loan(len);
        if loan.is_err() && sender.has_failed() { Loan::private(len) } else { loan }
    }

    fn may_wait(&self) -> bool {
        false
    }
}

impl Drop for ClientRoute {
    fn drop(&mut self) {
        if self.origin.is_here() {
            let _ = self.lock().sender.close();
        }
    }
}

struct Client {
    route: Arc<ClientRoute>,
    /// How many of its requests were taken, which is the number of the next.
    taken: u64,
}

pub struct ShmServer {
    fan_in: ShmReceiver,
    /// By their keys in the fan-in. A peer that opened the name only to send has `None`.
    clients: Vec<Option<Client>>,
    options: Options,
    address: Arc<str>,
}

impl ShmServer {
    pub fn open(address: &Address) -> Result<Self> {
        let options = address.options;
        let mut name = Name::resolve(address.name())?;
        name.socket = SERVICE;
        let listener = Listener::open(name.claim()?, true, &options)?;
        let mut fan_in = ShmReceiver::with_listener(listener, &options)?;
        fan_in.returns = Some(Vec::new());
        Ok(Self { fan_in, clients: Vec::new(), options, address: Arc::clone(&address.redacted) })
    }

    /// Counts a request of the client with this key, and says where its answer goes.
    #[inline(always)]
    fn responder(&mut self, key: usize) -> Option<Responder> {
        let client = self.clients[key].as_mut()?;
        let request = client.taken;
        client.taken += 1;
        Some(Responder { route: Arc::<ClientRoute>::clone(&client.route), request })
    }

    /// Makes a route to each client that the fan-in has admitted since the last call.
    #[cold]
    fn add_new_clients(&mut self) {
        for (key, link) in self.fan_in.returns.iter_mut().flat_map(|returns| returns.drain(..)) {
            self.clients.resize_with(self.clients.len().max(key + 1), || None);
            self.clients[key] = link.map(|link| {
                let sender = RingSender::for_answers(link, &self.options);
                let ring = Mutex::new(AnswerRing { sender, next: 0 });
                let route = ClientRoute {
                    ring,
                    address: Arc::clone(&self.address),
                    origin: Origin::here(),
                };
                Client { route: Arc::new(route), taken: 0 }
            });
        }
    }

    #[cold]
    fn reject_too_large(&mut self, key: usize) {
        let limit = self.options.max_message;
        let reason = format!("the request is over the server's ?max_message of {limit} bytes");
        if let Some(responder) = self.responder(key) {
            let _ = responder
                .send(Answer::Rejected(&reason))
                .or_else(|_| responder.send(Answer::Dropped));
        }
    }
}

impl Serving for ShmServer {
    #[inline(always)]
    fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Responder)> {
        loop {
            let event = self.fan_in.recv_keyed(deadline);
            if self.fan_in.returns.as_ref().is_some_and(|returns| !returns.is_empty()) {
                self.add_new_clients();
            }
            match event {
                Ok((key, Ok(Event::Message(message)))) => match self.responder(key) {
                    Some(responder) => return Ok((message, responder)),
                    None => self.fan_in.remove(key),
                },
                Ok((key, Ok(Event::Closed | Event::Failed(_)))) => self.clients[key] = None,
                Ok((_, Ok(_))) => {}
                Ok((key, Err(error))) if error.kind() == ErrorKind::TooLarge => {
                    self.reject_too_large(key)
                }
                // A peer that could not be admitted is told so, and is no concern of the program's.
                Err(error)
                    if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Incompatible) => {}
                Ok((_, Err(error))) | Err(error) => return Err(error),
            }
        }
    }

    fn clients(&self) -> usize {
        self.fan_in.senders()
    }

    fn close(&mut self) -> Result<()> {
        self.add_new_clients();
        // Requests that were not taken are no silent loss, since their calls fail.
        let _ = self.fan_in.close();
        for Client { route, taken } in self.clients.drain(..).flatten() {
            // A request that is still being worked on keeps the route open. The farewell fails the
            // client's later calls now, so that they do not wait for that.
            if Arc::strong_count(&route) > 1 {
                let _ = route.lock().sender.answer(answer::FAREWELL, &taken.to_ne_bytes());
            }
        }
        Ok(())
    }
}

impl Pollable for ShmServer {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.fan_in.arm()
    }

    fn may_be_ready(&mut self) -> bool {
        self.fan_in.may_be_ready()
    }

    fn shares_cpu(&self) -> Option<bool> {
        self.fan_in.shares_cpu()
    }
}
