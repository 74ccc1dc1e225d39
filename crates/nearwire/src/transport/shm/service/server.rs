//! A server: takes requests from its clients in turn, and gives each the way back for its answer.

use std::sync::Arc;

use super::answer_sender::AnswerSender;
use super::shared::membership::{Membership, check_not_shared};
use super::shared::queue_reader::{self, QueueReader};
use crate::address::Address;
use crate::error::{ErrorKind, Result};
use crate::message::Message;
use crate::transport::Event;
use crate::transport::calls::{Answer, Responder, Serving};
use crate::transport::shm::channel::record_reader::RecordReader;
use crate::transport::shm::connection::listener::Listener;
use crate::transport::shm::fan_in::FanIn;
use crate::transport::shm::fan_in::ring_receiver::RingReader;
use crate::transport::shm::names::claim::Claim;
use crate::transport::shm::names::name::Name;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// Where a server reads a client's requests: from a ring of its own, or from a queue that it shares.
pub trait RequestReader: RingReader + Send + Sync {
    /// The next event of any client, with its key.
    fn recv_keyed(
        from: &mut FanIn<Self>,
        deadline: &mut Deadline,
    ) -> Result<(usize, Result<Event>)>;

    /// The number of the request just taken from the client `key`, after `taken` others.
    fn number(from: &FanIn<Self>, key: usize, taken: u64) -> u64;
}

impl RequestReader for RecordReader {
    #[inline(always)]
    fn recv_keyed(
        from: &mut FanIn<Self>,
        deadline: &mut Deadline,
    ) -> Result<(usize, Result<Event>)> {
        from.recv_keyed(deadline)
    }

    #[inline(always)]
    fn number(_: &FanIn<Self>, _: usize, taken: u64) -> u64 {
        taken
    }
}

impl RequestReader for QueueReader {
    fn recv_keyed(
        from: &mut FanIn<Self>,
        deadline: &mut Deadline,
    ) -> Result<(usize, Result<Event>)> {
        queue_reader::recv_keyed(from, deadline)
    }

    fn number(from: &FanIn<Self>, key: usize, _: u64) -> u64 {
        from.rings[key].ring.last_taken()
    }
}

struct Client {
    route: Arc<AnswerSender>,
    /// How many of its requests were taken.
    taken: u64,
}

pub struct ShmServer<T = RecordReader> {
    fan_in: FanIn<T>,
    /// The clients that have sent a request, by their keys in the fan-in.
    clients: Vec<Option<Client>>,
    address: Arc<str>,
    /// It is dropped after the fan-in, which has the claim.
    _membership: Option<Membership>,
}

impl ShmServer {
    /// Becomes the sole server of a name.
    pub fn open(address: &Address) -> Result<Self> {
        let claim = Claim::acquire(Name::of_service(address.name())?)?;
        check_not_shared(&claim.name)?;
        Self::new(claim.with_schema(address.schema())?, None, address)
    }
}

impl ShmServer<QueueReader> {
    /// Becomes one of the servers that share a name.
    pub fn join(address: &Address) -> Result<Self> {
        let membership = Membership::new(&Name::of_service(address.name())?);
        Self::new(membership.join(address.schema())?, Some(membership), address)
    }
}

impl<T: RequestReader> ShmServer<T> {
    fn new(claim: Claim, _membership: Option<Membership>, address: &Address) -> Result<Self> {
        let mut fan_in = FanIn::with_listener(Listener::open(claim, true, &address.options)?)?;
        fan_in.expects_senders = true;
        let address = Arc::clone(&address.redacted);
        Ok(Self { fan_in, clients: Vec::new(), address, _membership })
    }

    /// Counts a request of the client with this key, and says where its answer goes. `None` for a
    /// peer that connected with no way back.
    #[inline(always)]
    fn responder(&mut self, key: usize) -> Option<Responder> {
        if !matches!(self.clients.get(key), Some(Some(_))) {
            self.add_client(key)?;
        }
        let client = self.clients[key].as_mut()?;
        let request = T::number(&self.fan_in, key, client.taken);
        client.taken += 1;
        Some(Responder { route: Arc::<AnswerSender>::clone(&client.route), request })
    }

    #[cold]
    fn add_client(&mut self, key: usize) -> Option<()> {
        let link = self.fan_in.rings[key].link.reverse.take()?;
        let route = AnswerSender::new(*link, &self.fan_in.options, Arc::clone(&self.address));
        self.clients.resize_with(self.clients.len().max(key + 1), || None);
        self.clients[key] = Some(Client { route: Arc::new(route), taken: 0 });
        Some(())
    }

    #[cold]
    fn reject_too_large(&mut self, key: usize) {
        let Some(responder) = self.responder(key) else { return };
        let limit = self.fan_in.options.max_message;
        let reason = format!("the request is over the server's ?max_message of {limit} bytes");
        // A reason may need memory from the pool, and `Dropped` never does.
        if responder.send(Answer::Rejected(&reason)).is_err() {
            let _ = responder.send(Answer::Dropped);
        }
    }
}

impl<T: RequestReader> Serving for ShmServer<T> {
    #[inline(always)]
    fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Responder)> {
        loop {
            match T::recv_keyed(&mut self.fan_in, deadline) {
                Ok((key, Ok(Event::Message(message)))) => match self.responder(key) {
                    Some(responder) => return Ok((message, responder)),
                    None => self.fan_in.remove(key),
                },
                Ok((key, Ok(Event::Closed | Event::Failed(_)))) => {
                    self.clients.get_mut(key).and_then(Option::take);
                }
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
        self.fan_in.rings.len()
    }

    fn close(&mut self) -> Result<()> {
        // Requests that were not taken are no silent loss, since their calls fail or go to
        // another server.
        let _ = self.fan_in.close();
        for Client { route, taken } in self.clients.drain(..).flatten() {
            // A request that is still being worked on keeps the route open. The client's later
            // calls should fail now, and not wait for that.
            if Arc::strong_count(&route) > 1 {
                route.announce_close(taken);
            }
        }
        Ok(())
    }
}

impl<T: RequestReader> Pollable for ShmServer<T> {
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
