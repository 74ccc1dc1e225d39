//! A client's connection to a server: it matches answers to calls, and connects again after a loss.

use std::collections::VecDeque;

use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{ANSWER_LINES, LINE, MOST_CALLS, answer};
use crate::message::limit::Limit;
use crate::message::loan::Loan;
use crate::transport::calls::{Answers, Calling};
use crate::transport::shm::channel::receiver::ShmReceiver;
use crate::transport::shm::channel::sender::RingSender;
use crate::transport::shm::connection::dial::{Links, dial, not_found, reach};
use crate::transport::shm::fan_in::FanIn;
use crate::transport::shm::names::name::{Name, SERVICE};
use crate::transport::shm::names::statistics::Board;
use crate::transport::{Event, Outgoing};
use crate::wait::absence::Absence;
use crate::wait::deadline::Deadline;
use crate::wait::poller::Poller;
use crate::wait::retry::retry;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

/// One connection. After its server has closed it may still bring answers, beside a newer one.
struct Session {
    /// Its key in the fan_in.
    key: usize,
    /// The call that was its request 0.
    first: u64,
    /// The request that the next answer is for.
    next: u64,
    /// The calls that it has not answered, in order.
    open: VecDeque<u64>,
    /// Names the server in errors.
    server: String,
}

/// Why the last call could not start in time.
#[derive(Clone, Copy, PartialEq)]
enum Hold {
    Server,
    Answers,
    Room,
}

pub struct ShmClient {
    fan_in: ShmReceiver,
    /// The way to the server of the last session, until that is known to have gone.
    sender: Option<RingSender>,
    sessions: Vec<Session>,
    /// The number of the next call.
    calls: u64,
    hold: Hold,
    name: Name,
    address: Address,
}

impl ShmClient {
    pub fn open(address: &Address) -> Result<Self> {
        let mut address = address.clone();
        let options = &mut address.options;
        options.capacity = options.capacity.max((ANSWER_LINES * LINE).next_power_of_two());
        let mut name = Name::resolve(address.name())?;
        name.socket = SERVICE;
        let (poller, board) = (Poller::new()?, Board::unseen()?);
        let mut fan_in = FanIn::new(poller, board, &Self::receiving(&address.options));
        fan_in.returns = Some(Vec::new());
        let links = reach(&address, &name, true)?;
        let mut caller = Self {
            fan_in,
            sender: None,
            sessions: Vec::new(),
            calls: 0,
            hold: Hold::Room,
            name,
            address,
        };
        caller.begin(links)?;
        Ok(caller)
    }

    /// A low `max_message` is for replies, and must not cost a reason or a seek.
    fn receiving(options: &Options) -> Options {
        let mut options = *options;
        options.max_message = options.max_message.max(8 << 10);
        options
    }

    fn begin(&mut self, (outgoing, incoming): Links) -> Result<()> {
        let server = outgoing.control.describe("server");
        let key = self.fan_in.add(incoming.ok_or(Error::of(ErrorKind::Unsupported))?)?;
        self.sessions.push(Session {
            key,
            first: self.calls,
            next: 0,
            open: VecDeque::new(),
            server,
        });
        self.sender = Some(RingSender::new(outgoing, &self.address.options));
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
        self.hold = Hold::Server;
        let options = self.address.options;
        let absence = Absence::begin(&options);
        let mut wait = Deadline::In(absence.time_left(deadline)).started();
        let mut offer_wait = wait;
        match retry(&mut wait, || dial(&self.name, true, &options, &mut offer_wait))? {
            Some(links) => self.begin(links),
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
        self.hold = Hold::Room;
        let (Some(sender), Some(session)) = (&mut self.sender, self.sessions.last_mut()) else {
            return Err(Error::of(ErrorKind::PeerLost));
        };
        send(sender, *deadline).map_err(|error| session.explain(error))?;
        session.open.push_back(call);
        self.calls = call + 1;
        Ok(())
    }

    #[inline(always)]
    fn has_credit(&self) -> bool {
        self.sender.is_none()
            || self.sessions.last().is_none_or(|last| last.open.len() < MOST_CALLS)
    }

    #[cold]
    fn await_credit(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        while !self.has_credit() {
            self.hold = Hold::Answers;
            self.receive_one(deadline, answers).map_err(|error| match error.kind() {
                ErrorKind::TimedOut => deadline.no_room().remedy(format!(
                    "the server has {MOST_CALLS} of this client's calls to answer first"
                )),
                _ => error,
            })?;
        }
        self.sender(deadline, answers).map(drop)
    }

    /// Takes in all that has come.
    fn collect(&mut self, answers: &mut Answers) -> Result<()> {
        let failure = std::iter::repeat_with(|| self.receive_one(&mut Deadline::Now, answers))
            .find_map(Result::err);
        failure.filter(|error| error.kind() != ErrorKind::TimedOut).map_or(Ok(()), Err)
    }

    /// Handles one record from a server, which may be an answer.
    #[inline(always)]
    pub fn receive_one(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        let (key, turn) = self.fan_in.recv_keyed(deadline)?;
        let Some(index) = self.sessions.iter().position(|session| session.key == key) else {
            return Ok(());
        };
        let limit = &self.address.options;
        let answer = match turn {
            Ok(Event::Message(reply))
                if reply.tag() == answer::REPLY && reply.len() <= limit.max_message =>
            {
                Ok(reply)
            }
            turn => match self.interpret(index, turn, answers)? {
                Some(error) => Err(error),
                None => return Ok(()),
            },
        };
        let session = &mut self.sessions[index];
        let call = session.first.wrapping_add(session.next);
        session.next = session.next.wrapping_add(1);
        match session.find(call).and_then(|at| session.open.remove(at)) {
            Some(_) => answers.push((call, answer)),
            None => self.abandon(index, answers),
        }
        Ok(())
    }

    /// Handles any turn but a reply. If it answers the next request, that is with this error.
    #[inline(never)]
    fn interpret(
        &mut self,
        index: usize,
        turn: Result<Event>,
        answers: &mut Answers,
    ) -> Result<Option<Error>> {
        let message = match turn {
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
        let session = &mut self.sessions[index];
        match (message.tag(), message[..].try_into().map(u64::from_ne_bytes)) {
            (answer::REPLY, _) => {
                return Ok(Some(Limit::skipped(&self.address.options, message.len())));
            }
            (answer::ERROR, _) => {
                return Ok(Some(Error::rejected(String::from_utf8_lossy(&message).into())));
            }
            (answer::DROPPED, _) => return Ok(Some(Error::of(ErrorKind::Unanswered))),
            (answer::SEEK, Ok(number)) => session.next = number,
            (answer::FAREWELL, Ok(taken)) => {
                self.fail(index, taken, &Error::of(ErrorKind::Closed), answers);
            }
            _ => self.abandon(index, answers),
        }
        Ok(None)
    }

    /// Hangs up on a server that broke the protocol.
    #[cold]
    fn abandon(&mut self, index: usize, answers: &mut Answers) {
        self.fan_in.remove(self.sessions[index].key);
        self.end(index, &Error::corrupt("answer"), answers);
    }

    fn end(&mut self, index: usize, why: &Error, answers: &mut Answers) {
        self.fail(index, 0, why, answers);
        self.sessions.remove(index);
    }

    /// Fails a session's calls from its request `from` on, and starts no more there.
    fn fail(&mut self, index: usize, from: u64, why: &Error, answers: &mut Answers) {
        if index + 1 == self.sessions.len() {
            let _ = self.sender.take().as_mut().map(RingSender::close);
        }
        let session = &mut self.sessions[index];
        let error = session.explain(why.clone());
        let kept = session.open.partition_point(|&call| call - session.first < from);
        answers.extend(session.open.drain(kept..).map(|call| (call, Err(error.clone()))));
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
            if sender.push_at_once(0, request) {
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

    fn receive(&mut self, deadline: &mut Deadline, answers: &mut Answers) -> Result<()> {
        self.receive_one(deadline, answers)
    }

    fn absence(&self) -> Option<Error> {
        (self.hold == Hold::Server).then(|| not_found(&self.address, &self.name))
    }

    fn arm_send(&mut self) -> Option<Wakeup<'_>> {
        match (self.hold, self.has_credit(), &mut self.sender) {
            (Hold::Server, ..) => Some(Wakeup::timed(Wakeup::RETRY)),
            (Hold::Answers, credit, _) => (!credit).then(Wakeup::default),
            (Hold::Room, _, sender) => sender.as_mut()?.arm(),
        }
    }

    #[cfg(feature = "tokio")]
    fn may_send(&self) -> bool {
        match self.hold {
            Hold::Server => false,
            Hold::Answers => self.has_credit(),
            Hold::Room => self.sender.is_none(),
        }
    }

    fn close(&mut self) {
        // A call whose answer was never collected has not been taken for a success.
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

impl Session {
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
