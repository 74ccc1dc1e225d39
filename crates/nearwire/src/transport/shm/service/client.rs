//! A client's connection to a server: it matches answers to calls, and connects again after a loss.

use std::collections::VecDeque;

use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{ANSWER_LINES, LINE, MOST_CALLS, answer};
use crate::memory::pool::Pool;
use crate::memory::touch;
use crate::message::limit::Limit;
use crate::message::loan::Loan;
use crate::transport::calls::{Answers, Calling};
use crate::transport::shm::channel::receiver::ShmReceiver;
use crate::transport::shm::channel::sender::RingSender;
use crate::transport::shm::connection::dial::{self, not_found};
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::names::name::Name;
use crate::transport::shm::names::statistics::Counters;
use crate::transport::{Event, Outgoing};
use crate::wait::absence::Absence;
use crate::wait::deadline::Deadline;
use crate::wait::poller::Poller;
use crate::wait::retry::retry;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// A connection to one server. After that has closed it may still answer, beside a newer one.
struct Connection {
    /// Its key in the fan-in.
    key: usize,
    /// The call that was its request 0. The server numbers requests from 0 on each connection.
    first: u64,
    /// The request that the next answer is for.
    next: u64,
    /// The calls that it has not answered, in order.
    open: VecDeque<u64>,
    /// How many replies have come. The ring's own count includes other records.
    replies: u64,
    /// Names the server in errors.
    server: String,
}

/// Why the last call could not start in time.
#[derive(Clone, Copy, PartialEq)]
enum BlockedOn {
    /// The name had no live server.
    Server,
    /// [`MOST_CALLS`] were open.
    Answers,
    /// The ring of requests was full.
    Room,
}

pub struct ShmClient {
    fan_in: ShmReceiver,
    /// The way to the server of the last connection, until that is known to have gone.
    sender: Option<RingSender>,
    connections: Vec<Connection>,
    /// The number of the next call.
    calls: u64,
    blocked_on: BlockedOn,
    name: Name,
    address: Address,
}

impl ShmClient {
    pub fn open(address: &Address) -> Result<Self> {
        let mut address = address.clone();
        let options = &mut address.options;
        options.capacity = options.capacity.max((ANSWER_LINES * LINE).next_power_of_two());
        // A low `max_message` is for replies. A `SEEK` or the reason of an error must still arrive.
        let mut receiving = *options;
        receiving.max_message = receiving.max_message.max(8 << 10);
        let name = Name::of_service(address.name())?;
        let mut fan_in = ShmReceiver::new(Poller::new()?, Counters::private()?, &receiving);
        fan_in.expects_senders = true;
        let link = dial::connect(&address, &name, true)?;
        let mut client = Self {
            fan_in,
            sender: None,
            connections: Vec::new(),
            calls: 0,
            blocked_on: BlockedOn::Room,
            name,
            address,
        };
        client.add_connection(link)?;
        Ok(client)
    }

    fn add_connection(&mut self, link: Link) -> Result<()> {
        let (outgoing, incoming) = link.split()?;
        let server = outgoing.control.peer.describe("server");
        let options = &self.address.options;
        let sender = RingSender::new(outgoing, Pool::open(options)?, options);
        let key = self.fan_in.add(incoming)?;
        let open = touch::vec(if options.reserve > 0 { MOST_CALLS } else { 1 }).into();
        self.connections.push(Connection {
            key,
            first: self.calls,
            next: 0,
            open,
            replies: 0,
            server,
        });
        self.sender = Some(sender);
        Ok(())
    }

    /// The way to a server that was alive a moment ago.
    #[inline(always)]
    fn sender(
        &mut self,
        deadline: &mut Deadline,
        answers: &mut Answers,
    ) -> Result<&mut RingSender> {
        if !self.sender.as_ref().is_some_and(RingSender::is_checked) {
            self.connect(deadline, answers)?;
        }
        self.sender.as_mut().ok_or(Error::of(ErrorKind::NotFound))
    }

    /// Checks the server, and connects again if it has gone.
    #[inline(never)]
    fn connect(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        if let Some(sender) = &mut self.sender {
            match sender.check() {
                Err(error) if error.kind() == ErrorKind::Incompatible => {
                    self.sender = None;
                    return Err(error);
                }
                Err(_) if sender.has_failed() => self.sender = None,
                checked => return checked,
            }
        }
        self.collect(answers)?;
        self.blocked_on = BlockedOn::Server;
        let absence = Absence::begin(&self.address.options);
        let mut wait = Deadline::In(absence.time_left(deadline)).started();
        let mut hello_wait = wait;
        match retry(&mut wait, || {
            dial::try_connect(&self.address, &self.name, true, &mut hello_wait)
        })? {
            Some(link) => self.add_connection(link),
            None => absence.fail(*deadline, "server", not_found(&self.address, &self.name)),
        }
    }

    /// Sends the request of `call` with `send`.
    #[inline(always)]
    fn start(
        &mut self,
        call: u64,
        deadline: &mut Deadline,
        answers: &mut Answers,
        send: impl FnOnce(&mut RingSender, Deadline) -> Result<()>,
    ) -> Result<()> {
        self.sender(deadline, answers)?;
        if !self.has_credit() {
            self.await_credit(deadline, answers)?;
        }
        self.blocked_on = BlockedOn::Room;
        let (Some(sender), Some(connection)) = (&mut self.sender, self.connections.last_mut())
        else {
            return Err(Error::of(ErrorKind::PeerLost));
        };
        send(sender, *deadline).map_err(|error| connection.explain(error))?;
        connection.open.push_back(call);
        self.calls = call + 1;
        Ok(())
    }

    /// Whether another call may be opened, without risk that its answer does not fit the ring.
    #[inline(always)]
    fn has_credit(&self) -> bool {
        self.sender.is_none()
            || self.connections.last().is_none_or(|last| last.open.len() < MOST_CALLS)
    }

    #[cold]
    fn await_credit(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        while !self.has_credit() {
            self.blocked_on = BlockedOn::Answers;
            self.receive(deadline, answers).map_err(|error| match error.kind() {
                ErrorKind::TimedOut => deadline.no_room().remedy(format!(
                    "the server has {MOST_CALLS} of this client's calls to answer first"
                )),
                _ => error,
            })?;
        }
        self.sender(deadline, answers).map(drop)
    }

    /// Handles every record that has arrived.
    fn collect(&mut self, answers: &mut Answers) -> Result<()> {
        loop {
            match self.receive(&mut Deadline::Now, answers) {
                Err(error) if error.kind() == ErrorKind::TimedOut => return Ok(()),
                received => received?,
            }
        }
    }

    /// Handles any event but a reply. It gives an error if that is the answer to the next request.
    #[inline(never)]
    fn handle_other(
        &mut self,
        index: usize,
        event: Result<Event>,
        answers: &mut Answers,
    ) -> Result<Option<Error>> {
        let message = match event {
            Ok(Event::Message(message)) => message,
            Ok(Event::Nothing | Event::NoSenders | Event::Ended) => return Ok(None),
            Ok(Event::Closed) => {
                self.end(index, &Error::of(ErrorKind::Closed), answers);
                return Ok(None);
            }
            Ok(Event::Failed(error)) => {
                self.end(index, &error, answers);
                return Ok(None);
            }
            Err(error) if error.kind() == ErrorKind::TooLarge => return Ok(Some(error)),
            Err(error) => return Err(error),
        };
        let connection = &mut self.connections[index];
        match (message.tag(), message[..].try_into().map(u64::from_ne_bytes)) {
            (answer::REPLY, _) => {
                return Ok(Some(Limit::skipped(&self.address.options, message.len())));
            }
            (answer::ERROR, _) => {
                return Ok(Some(Error::rejected(String::from_utf8_lossy(&message).into())));
            }
            (answer::DROPPED, _) => return Ok(Some(Error::of(ErrorKind::Unanswered))),
            (answer::SEEK, Ok(number)) => connection.next = number,
            (answer::CLOSING, Ok(taken)) => {
                self.fail(index, taken, &Error::of(ErrorKind::Closed), answers);
            }
            _ => self.abandon(index, answers),
        }
        Ok(None)
    }

    /// Hangs up on a server that broke the protocol.
    #[cold]
    fn abandon(&mut self, index: usize, answers: &mut Answers) {
        self.fan_in.remove(self.connections[index].key);
        self.end(index, &Error::corrupt("answer"), answers);
    }

    /// Fails all open calls of a connection whose ring has been removed, and forgets it.
    fn end(&mut self, index: usize, why: &Error, answers: &mut Answers) {
        self.fail(index, 0, why, answers);
        self.connections.remove(index);
    }

    /// Fails a connection's calls from its request `from` on, and starts no more there.
    fn fail(&mut self, index: usize, from: u64, why: &Error, answers: &mut Answers) {
        if index + 1 == self.connections.len() {
            let _ = self.sender.take().as_mut().map(RingSender::close);
        }
        let connection = &mut self.connections[index];
        let error = connection.explain(why.clone());
        let kept = connection.open.partition_point(|&call| call - connection.first < from);
        answers.extend(connection.open.drain(kept..).map(|call| (call, Err(error.clone()))));
    }
}

impl Calling for ShmClient {
    #[inline(always)]
    fn send(
        &mut self,
        call: u64,
        request: &[u8],
        deadline: &mut Deadline,
        answers: &mut Answers,
    ) -> Result<()> {
        self.start(call, deadline, answers, |sender, deadline| {
            if sender.writer.flags == 0 && sender.push_at_once(0, request) {
                Ok(())
            } else {
                sender.send(0, request, &[], deadline)
            }
        })
    }

    fn loan(&mut self, len: usize, deadline: &mut Deadline, answers: &mut Answers) -> Result<Loan> {
        self.sender(deadline, answers)?.loan(len)
    }

    fn send_loan(
        &mut self,
        call: u64,
        loan: &mut Loan,
        deadline: &mut Deadline,
        answers: &mut Answers,
    ) -> Result<()> {
        self.start(call, deadline, answers, |sender, deadline| sender.send_loan(loan, deadline))
    }

    /// Handles one record from a server, which may be an answer.
    #[inline(always)]
    fn receive(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        let (key, event) = self.fan_in.recv_keyed(deadline)?;
        let Some(index) = self.connections.iter().position(|connection| connection.key == key)
        else {
            return Ok(());
        };
        let limit = self.address.options.max_message;
        let answer = match event {
            Ok(Event::Message(mut reply))
                if reply.tag() == answer::REPLY && reply.len() <= limit =>
            {
                let replies = &mut self.connections[index].replies;
                reply.set_sequence(*replies);
                *replies += 1;
                Ok(reply)
            }
            event => match self.handle_other(index, event, answers)? {
                Some(error) => Err(error),
                None => return Ok(()),
            },
        };
        let connection = &mut self.connections[index];
        let call = connection.first.wrapping_add(connection.next);
        connection.next = connection.next.wrapping_add(1);
        match connection.find(call).and_then(|at| connection.open.remove(at)) {
            Some(_) => answers.push((call, answer)),
            None => self.abandon(index, answers),
        }
        Ok(())
    }

    fn absence(&self) -> Option<Error> {
        (self.blocked_on == BlockedOn::Server).then(|| not_found(&self.address, &self.name))
    }

    fn arm_send(&mut self) -> Option<Wakeup<'_>> {
        match (self.blocked_on, self.has_credit(), &mut self.sender) {
            (BlockedOn::Server, ..) => Some(Wakeup::timed(Wakeup::RETRY)),
            (BlockedOn::Answers, credit, _) => (!credit).then(Wakeup::default),
            (BlockedOn::Room, _, sender) => sender.as_mut()?.arm(),
        }
    }

    #[cfg(feature = "tokio")]
    fn may_send(&self) -> bool {
        match self.blocked_on {
            BlockedOn::Server => false,
            BlockedOn::Answers => self.has_credit(),
            BlockedOn::Room => self.sender.is_none(),
        }
    }

    fn close(&mut self) {
        // Open calls are no silent loss: the program has not been told that any of them succeeded.
        let _ = self.sender.as_mut().map(RingSender::close);
        let _ = self.fan_in.close();
    }
}

impl Pollable for ShmClient {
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

impl Connection {
    /// The index of a call in `open`. Most answers come in order.
    #[inline(always)]
    fn find(&self, call: u64) -> Option<usize> {
        match self.open.front() {
            Some(&first) if first == call => Some(0),
            _ => self.open.binary_search(&call).ok(),
        }
    }

    /// Puts the loss of a connection in a client's words.
    #[cold]
    fn explain(&self, error: Error) -> Error {
        let went = match error.kind() {
            ErrorKind::Closed => "closed",
            ErrorKind::PeerLost => "died",
            _ => return error,
        };
        Error::new(error.kind(), format!("{} {went} before it replied", self.server))
            .remedy("the request is not sent again; the next call connects again")
    }
}
