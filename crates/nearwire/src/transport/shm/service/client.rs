//! A client: it finds its server, matches answers to calls, and connects again after a loss.

use std::collections::VecDeque;

use super::answer_reader::{AnswerReader, Told};
use super::shared::client::SharedCalls;
use super::shared::membership::servers_of;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{ANSWER_LINES, LINE, MOST_CALLS};
use crate::memory::pool::Pool;
use crate::memory::touch;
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
use crate::wait::retry::{await_peer, retry};
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// A connection to a sole server. After that has closed it may still answer, beside a newer one.
struct Connection {
    answers: AnswerReader,
    /// The call that was its request 0. The server numbers requests from 0 on each connection.
    first: u64,
    /// The calls that it has not answered, in order.
    open: VecDeque<u64>,
}

/// Why the last call could not start in time.
#[derive(Clone, Copy, PartialEq)]
enum BlockedOn {
    /// The name had no live server.
    Server,
    /// [`MOST_CALLS`] were open, or the queue to shared servers was full.
    Answers,
    /// The ring of requests was full.
    Room,
}

pub struct ShmClient {
    fan_in: ShmReceiver,
    /// The way to the server of the last connection, until that is known to have gone.
    sender: Option<RingSender>,
    connections: Vec<Connection>,
    /// Takes the calls while there is no `sender`. It is made when the name first has shared servers.
    shared: Option<Box<SharedCalls>>,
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
        let mut fan_in = ShmReceiver::new(Poller::new()?, Counters::private()?, &receiving);
        fan_in.expects_senders = true;
        let mut client = Self {
            fan_in,
            sender: None,
            connections: Vec::new(),
            shared: None,
            calls: 0,
            blocked_on: BlockedOn::Room,
            name: Name::of_service(address.name())?,
            address,
        };
        let mut deadline = Deadline::In(receiving.connect_timeout).started();
        let mut hello_deadline = deadline;
        match await_peer(&mut deadline, || client.try_connect(&mut hello_deadline))? {
            Some(()) => Ok(client),
            None => Err(not_found(&client.address, &client.name)),
        }
    }

    /// Connects to the name's sole server or to its shared ones, if it has any now.
    fn try_connect(&mut self, hello_deadline: &mut Deadline) -> Result<Option<()>> {
        if let Some(link) = dial::try_connect(&self.address, &self.name, true, hello_deadline)? {
            self.shared.take_if(|shared| !shared.is_active());
            self.fan_in.rings.expected = None;
            return self.add_connection(link).map(Some);
        }
        let shared = match &mut self.shared {
            Some(shared) => shared,
            None if servers_of(&self.name).files()?.is_empty() => return Ok(None),
            None => self.shared.insert(SharedCalls::new(&self.name, &self.address)?.into()),
        };
        shared.discover(&mut self.fan_in)?;
        Ok(shared.has_server().then_some(()))
    }

    fn add_connection(&mut self, link: Link) -> Result<()> {
        let (outgoing, incoming) = link.split()?;
        let options = &self.address.options;
        let pool = Pool::open(options)?;
        let answers = AnswerReader::new(self.fan_in.add(incoming)?, &outgoing);
        let open = touch::vec(if options.reserve > 0 { MOST_CALLS } else { 1 }).into();
        self.connections.push(Connection { answers, first: self.calls, open });
        self.sender = Some(RingSender::new(outgoing, pool, options));
        Ok(())
    }

    /// Makes sure that there is a `sender`, or else a shared server, that was alive a moment ago.
    #[inline(always)]
    fn find_server(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        let is_checked = match &self.sender {
            Some(sender) => sender.is_checked(),
            None => self.shared.as_deref().is_some_and(SharedCalls::is_checked),
        };
        if is_checked { Ok(()) } else { self.connect(deadline, answers) }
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
        if self.shared.as_deref().is_some_and(SharedCalls::has_server) {
            return Ok(());
        }
        self.blocked_on = BlockedOn::Server;
        let absence = Absence::begin(&self.address.options);
        let mut wait = Deadline::In(absence.time_left(deadline)).started();
        let mut hello_wait = wait;
        match retry(&mut wait, || self.try_connect(&mut hello_wait))? {
            Some(()) => Ok(()),
            None => absence.fail(*deadline, "server", not_found(&self.address, &self.name)),
        }
    }

    /// Sends the request of `call`, with `to_sole` or with `to_shared`.
    #[inline(always)]
    fn start<Request>(
        &mut self,
        (call, request): (u64, Request),
        deadline: &mut Deadline,
        answers: &mut Answers,
        to_sole: impl FnOnce(&mut RingSender, Request, Deadline) -> Result<()>,
        to_shared: impl FnOnce(&mut SharedCalls, u64, Request, &mut ShmReceiver) -> Result<()>,
    ) -> Result<()> {
        self.find_server(deadline, answers)?;
        if !self.has_credit() {
            self.await_credit(deadline, answers)?;
        }
        self.blocked_on = BlockedOn::Room;
        match (&mut self.sender, self.connections.last_mut(), &mut self.shared) {
            (Some(sender), Some(connection), _) => {
                let sent = to_sole(sender, request, *deadline);
                sent.map_err(|error| connection.answers.explain(error))?;
                connection.open.push_back(call);
            }
            (.., Some(shared)) => to_shared(shared, call, request, &mut self.fan_in)?,
            _ => return Err(Error::of(ErrorKind::PeerLost)),
        }
        self.calls = call + 1;
        Ok(())
    }

    /// Whether another call may be opened, without risk that its answer does not fit the ring.
    #[inline(always)]
    fn has_credit(&mut self) -> bool {
        match self.sender {
            Some(_) => self.connections.last().is_none_or(|last| last.open.len() < MOST_CALLS),
            None => self.shared.as_deref_mut().is_none_or(SharedCalls::has_room),
        }
    }

    #[cold]
    fn await_credit(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        while !self.has_credit() {
            self.blocked_on = BlockedOn::Answers;
            self.receive(deadline, answers).map_err(|error| match error.kind() {
                ErrorKind::TimedOut => deadline.no_room().remedy(format!(
                    "this client's earlier calls, of which {MOST_CALLS} may be open, come first"
                )),
                _ => error,
            })?;
            self.find_server(deadline, answers)?;
        }
        Ok(())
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

    /// Like [`receive`](Calling::receive), while there are shared servers or calls that wait for one.
    #[inline(never)]
    fn receive_shared(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        let Some(shared) = &mut self.shared else { return Ok(()) };
        // Maintenance can find that there is room again, which the caller may be waiting for.
        let (answered, longest_sleep) = (answers.len(), shared.longest_sleep());
        shared.maintain(&mut self.fan_in, answers)?;
        if answers.len() > answered {
            return Ok(());
        }
        let received = match longest_sleep.filter(|_| !matches!(deadline, Deadline::Now)) {
            Some(longest) => self.fan_in.recv_keyed(&mut Deadline::In(deadline.within(longest))),
            None => self.fan_in.recv_keyed(deadline),
        };
        match received {
            Ok((key, event)) => self.handle(key, event, answers),
            Err(error) if error.kind() == ErrorKind::TimedOut && !deadline.passed() => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Handles an event of the ring with this key.
    #[inline(always)]
    fn handle(&mut self, key: usize, event: Result<Event>, answers: &mut Answers) -> Result<()> {
        let has_key = |connection: &Connection| connection.answers.key == key;
        let Some(index) = self.connections.iter().position(has_key) else {
            let Some(shared) = &mut self.shared else { return Ok(()) };
            return shared.handle(key, event, &mut self.fan_in, answers);
        };
        let connection = &mut self.connections[index];
        match connection.answers.read(event, &self.address.options)? {
            Told::Answer(request, answer) => {
                let call = connection.first.wrapping_add(request);
                match connection.find(call).and_then(|at| connection.open.remove(at)) {
                    Some(_) => answers.push((call, answer)),
                    None => self.abandon(index, answers),
                }
            }
            Told::Closing(taken) => self.fail(index, taken, Error::of(ErrorKind::Closed), answers),
            Told::Gone(why) => self.end(index, why, answers),
            Told::Nonsense => self.abandon(index, answers),
            Told::Nothing => {}
        }
        Ok(())
    }

    /// Hangs up on a server that broke the protocol.
    #[cold]
    fn abandon(&mut self, index: usize, answers: &mut Answers) {
        self.fan_in.remove(self.connections[index].answers.key);
        self.end(index, Error::corrupt("answer"), answers);
    }

    /// Fails all open calls of a connection whose ring has been removed, and forgets it.
    #[cold]
    fn end(&mut self, index: usize, why: Error, answers: &mut Answers) {
        self.fail(index, 0, why, answers);
        self.connections.remove(index);
    }

    /// Fails a connection's calls from its request `from` on, and starts no more there.
    #[cold]
    fn fail(&mut self, index: usize, from: u64, why: Error, answers: &mut Answers) {
        if index + 1 == self.connections.len() {
            let _ = self.sender.take().as_mut().map(RingSender::close);
        }
        let connection = &mut self.connections[index];
        let error = connection.answers.explain(why);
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
        let to_sole = |sender: &mut RingSender, request, deadline| {
            if sender.writer.flags == 0 && sender.push_at_once(0, request) {
                Ok(())
            } else {
                sender.send(0, request, &[], deadline)
            }
        };
        self.start((call, request), deadline, answers, to_sole, SharedCalls::send)
    }

    fn loan(&mut self, len: usize, deadline: &mut Deadline, answers: &mut Answers) -> Result<Loan> {
        self.find_server(deadline, answers)?;
        match (&mut self.sender, &mut self.shared) {
            (Some(sender), _) => sender.loan(len),
            (_, Some(shared)) => shared.loan(len),
            _ => Err(Error::of(ErrorKind::NotFound)),
        }
    }

    fn send_loan(
        &mut self,
        call: u64,
        loan: &mut Loan,
        deadline: &mut Deadline,
        answers: &mut Answers,
    ) -> Result<()> {
        self.start((call, loan), deadline, answers, RingSender::send_loan, SharedCalls::send_loan)
    }

    /// Handles one record from a server, which may be an answer.
    #[inline(always)]
    fn receive(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        if self.shared.as_deref().is_some_and(SharedCalls::is_active) {
            return self.receive_shared(deadline, answers);
        }
        let (key, event) = self.fan_in.recv_keyed(deadline)?;
        self.handle(key, event, answers)
    }

    fn forget(&mut self, call: u64) {
        self.shared.iter_mut().for_each(|shared| shared.forget(call));
    }

    fn absence(&self) -> Option<Error> {
        (self.blocked_on == BlockedOn::Server).then(|| not_found(&self.address, &self.name))
    }

    fn arm_send(&mut self) -> Option<Wakeup<'_>> {
        match (self.blocked_on, self.has_credit(), &mut self.sender) {
            (BlockedOn::Answers, true, _) => None,
            // Nothing says when a shared server takes a request, which also makes room.
            (BlockedOn::Server, ..) | (BlockedOn::Answers, _, None) => {
                Some(Wakeup::timed(Wakeup::RETRY))
            }
            (BlockedOn::Answers, ..) => Some(Wakeup::default()),
            (BlockedOn::Room, _, sender) => sender.as_mut()?.arm(),
        }
    }

    #[cfg(feature = "tokio")]
    fn may_send(&mut self) -> bool {
        match self.blocked_on {
            BlockedOn::Server => false,
            BlockedOn::Answers => self.has_credit(),
            BlockedOn::Room => self.sender.is_none(),
        }
    }

    fn close(&mut self) {
        // Open calls are no silent loss: the program has not been told that any of them succeeded.
        let _ = self.sender.as_mut().map(RingSender::close);
        self.shared.iter().for_each(|shared| shared.close());
        let _ = self.fan_in.close();
    }
}

impl Pollable for ShmClient {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        let longest = self.shared.as_deref().and_then(SharedCalls::longest_sleep);
        Some(self.fan_in.arm()?.within(longest))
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
}
