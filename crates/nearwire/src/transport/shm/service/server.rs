//! A server: takes requests from its clients in turn, and gives each the way back for its answer.

use std::sync::Arc;

use super::answer_sender::AnswerSender;
use crate::address::Address;
use crate::error::{ErrorKind, Result};
use crate::message::Message;
use crate::transport::Event;
use crate::transport::calls::{Answer, Responder, Serving};
use crate::transport::shm::channel::receiver::ShmReceiver;
use crate::transport::shm::connection::listener::Listener;
use crate::transport::shm::names::claim::Claim;
use crate::transport::shm::names::name::Name;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

struct Client {
    route: Arc<AnswerSender>,
    /// How many of its requests were taken, which is the number of the next.
    taken: u64,
}

pub struct ShmServer {
    fan_in: ShmReceiver,
    /// The clients that have sent a request, by their keys in the fan-in.
    clients: Vec<Option<Client>>,
    address: Arc<str>,
}

impl ShmServer {
    pub fn open(address: &Address) -> Result<Self> {
        let claim = Claim::acquire(Name::of_service(address.name())?)?;
        let claim = claim.with_schema(address.schema())?;
        let listener = Listener::open(claim, true, &address.options)?;
        let mut fan_in = ShmReceiver::with_listener(listener)?;
        fan_in.expects_senders = true;
        Ok(Self { fan_in, clients: Vec::new(), address: Arc::clone(&address.redacted) })
    }

    /// Counts a request of the client with this key, and says where its answer goes. `None` for a
    /// peer that connected with no way back.
    #[inline(always)]
    fn responder(&mut self, key: usize) -> Option<Responder> {
        let client = match self.clients.get_mut(key) {
            Some(Some(client)) => client,
            _ => self.add_client(key)?,
        };
        let request = client.taken;
        client.taken += 1;
        Some(Responder { route: Arc::<AnswerSender>::clone(&client.route), request })
    }

    #[cold]
    fn add_client(&mut self, key: usize) -> Option<&mut Client> {
        let link = self.fan_in.rings[key].link.reverse.take()?;
        let route = AnswerSender::new(*link, &self.fan_in.options, Arc::clone(&self.address));
        self.clients.resize_with(self.clients.len().max(key + 1), || None);
        Some(self.clients[key].insert(Client { route: Arc::new(route), taken: 0 }))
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

impl Serving for ShmServer {
    #[inline(always)]
    fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Responder)> {
        loop {
            match self.fan_in.recv_keyed(deadline) {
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
        // Requests that were not taken are no silent loss, since their calls fail.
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
