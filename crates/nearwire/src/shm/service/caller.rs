//! A client: numbers its calls, matches answers to them, and connects again after a loss.

use std::collections::{BTreeMap, VecDeque};

use crate::deadline::{Deadline, retry};
use crate::end::{Limit, Turn};
use crate::options::Options;
use crate::shm::exhibit::Board;
use crate::shm::layout::{ANSWER_LINES, LINE, MOST_CALLS, answer};
use crate::shm::name::{Name, SERVICE};
use crate::shm::{Inbox, Links, Outlet, dial, not_found, reach};
use crate::sys::poller::Poller;
use crate::waiting::Nap;
use crate::{Address, Error, ErrorKind, Message, Result};

/// The most answers that may wait to be collected.
const MOST_UNCOLLECTED: usize = 65_536;

/// One connection. After its server has closed it may still bring answers, beside a newer one.
struct Session {
    /// Its key in the inbox.
    key: usize,
    /// The call that was its request 0.
    first: u64,
    /// The request that the next answer is for.
    next: u64,
    /// The calls that it has not answered, in order, and whether each is still wanted.
    open: VecDeque<(u64, bool)>,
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

pub struct Caller {
    pub inbox: Inbox,
    /// The way to the server of the last session, until that is known to have gone.
    outlet: Option<Outlet>,
    sessions: Vec<Session>,
    /// The number of the next call.
    calls: u64,
    done: BTreeMap<u64, Result<Message>>,
    hold: Hold,
    name: Name,
    address: Address,
}

impl Caller {
    pub fn open(address: &Address) -> Result<Self> {
        let mut address = address.clone();
        let options = &mut address.options;
        options.capacity = options.capacity.max((ANSWER_LINES * LINE).next_power_of_two());
        let mut name = Name::resolve(address.name())?;
        name.socket = SERVICE;
        let (poller, board) = (Poller::new()?, Board::unseen()?);
        let mut inbox = Inbox::new(poller, board, &Self::receiving(&address.options));
        inbox.returns = Some(Vec::new());
        let links = reach(&address, &name, true)?;
        let (sessions, done) = Default::default();
        let mut caller =
            Self { inbox, outlet: None, sessions, calls: 0, done, hold: Hold::Room, name, address };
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
        let key = self.inbox.add(incoming.ok_or(Error::of(ErrorKind::Unsupported))?)?;
        self.sessions.push(Session {
            key,
            first: self.calls,
            next: 0,
            open: VecDeque::new(),
            server,
        });
        self.outlet = Some(Outlet::new(outgoing, &self.address.options));
        Ok(())
    }

    pub fn not_found(&self) -> Error {
        not_found(&self.address, &self.name)
    }

    /// Whether the last call could not start for lack of a server.
    pub fn lacks_server(&self) -> bool {
        self.hold == Hold::Server
    }

    /// The way to a server that was alive a moment ago.
    #[inline(always)]
    pub fn outlet(&mut self, deadline: &mut Deadline) -> Result<&mut Outlet> {
        if !self.outlet.as_ref().is_some_and(Outlet::is_checked) {
            self.connect(deadline)?;
        }
        self.outlet.as_mut().ok_or(Error::of(ErrorKind::NotFound))
    }

    #[inline(never)]
    fn connect(&mut self, deadline: &mut Deadline) -> Result<()> {
        if let Some(outlet) = &mut self.outlet {
            match outlet.check() {
                Err(error) if error.kind() == ErrorKind::Incompatible => {
                    self.outlet = None;
                    return Err(error);
                }
                Err(_) if outlet.has_failed() => self.outlet = None,
                checked => return checked,
            }
        }
        self.collect()?;
        self.hold = Hold::Server;
        let options = self.address.options;
        let mut patience = Deadline::In(options.connect_timeout).started();
        let mut wait =
            Deadline::In(deadline.within(patience.within(options.connect_timeout))).started();
        let mut offer_wait = wait;
        match retry(&mut wait, || dial(&self.name, true, &options, &mut offer_wait))? {
            Some(links) => self.begin(links),
            None if patience.passed() => Err(self.not_found()),
            None => Err(Error::new(deadline.no_room().kind(), "no server came in time")),
        }
    }

    /// Sends a request with `send`, and gives the number of its call.
    #[inline(always)]
    pub fn start(
        &mut self,
        deadline: &mut Deadline,
        send: impl FnOnce(&mut Outlet, Deadline) -> Result<()>,
    ) -> Result<u64> {
        self.outlet(deadline)?;
        if !self.has_credit() || self.done.len() >= MOST_UNCOLLECTED {
            self.await_credit(deadline)?;
        }
        self.hold = Hold::Room;
        let (Some(outlet), Some(session)) = (&mut self.outlet, self.sessions.last_mut()) else {
            return Err(Error::of(ErrorKind::PeerLost));
        };
        send(outlet, *deadline).map_err(|error| session.explain(error))?;
        session.open.push_back((self.calls, true));
        self.calls += 1;
        Ok(self.calls - 1)
    }

    #[inline(always)]
    fn has_credit(&self) -> bool {
        self.outlet.is_none()
            || self.sessions.last().is_none_or(|last| last.open.len() < MOST_CALLS)
    }

    #[cold]
    fn await_credit(&mut self, deadline: &mut Deadline) -> Result<()> {
        if self.done.len() >= MOST_UNCOLLECTED {
            let cause = format!("{MOST_UNCOLLECTED} answers have not been collected");
            return Err(
                Error::new(ErrorKind::Exhausted, cause).remedy("wait for each call, or cancel it")
            );
        }
        while !self.has_credit() {
            self.hold = Hold::Answers;
            self.pump(deadline).map_err(|error| match error.kind() {
                ErrorKind::TimedOut => deadline.no_room().remedy(format!(
                    "the server has {MOST_CALLS} of this client's calls to answer first"
                )),
                _ => error,
            })?;
        }
        self.outlet(deadline).map(drop)
    }

    /// What to sleep on after a call could not start. For lack of answers that is nothing.
    pub fn arm_start(&mut self) -> Option<Nap<'_>> {
        match (self.hold, self.has_credit(), &mut self.outlet) {
            (Hold::Server, ..) => Some(Nap::timed(Nap::RETRY)),
            (Hold::Answers, credit, _) => (!credit).then(Nap::default),
            (Hold::Room, _, outlet) => outlet.as_mut()?.arm(),
        }
    }

    /// Whether something happened that the nap of [`arm_start`](Self::arm_start) does not report.
    #[cfg(feature = "tokio")]
    pub fn may_start(&self) -> bool {
        match self.hold {
            Hold::Server => false,
            Hold::Answers => self.has_credit(),
            Hold::Room => self.outlet.is_none(),
        }
    }

    /// Waits for the answer to a call, and ends it. After a timeout it stays open.
    #[inline(always)]
    pub fn wait(&mut self, call: u64, deadline: &mut Deadline) -> Result<Message> {
        if let Some(answer) = (!self.done.is_empty()).then(|| self.done.remove(&call)).flatten() {
            return answer;
        }
        if self.wanted(call).is_none_or(|wanted| !*wanted) {
            return Err(Error::no_such_call());
        }
        loop {
            match self.next_answer(deadline)? {
                Some((answered, answer)) if answered == call => return answer,
                Some((other, answer)) => drop(self.done.insert(other, answer)),
                None => {
                    if let Some(answer) = self.done.remove(&call) {
                        return answer;
                    }
                }
            }
        }
    }

    /// Waits until some call has its answer, and gives the oldest such.
    pub fn wait_any(&mut self, deadline: &mut Deadline) -> Result<u64> {
        loop {
            if let Some((&call, _)) = self.done.first_key_value() {
                return Ok(call);
            }
            self.pump(deadline)?;
        }
    }

    pub fn put_back(&mut self, call: u64, answer: Result<Message>) {
        if self.wanted(call).is_none() {
            self.done.insert(call, answer);
        }
    }

    pub fn has_answers(&self) -> bool {
        !self.done.is_empty()
    }

    /// Whether any call is wanted and has not ended.
    pub fn has_calls(&self) -> bool {
        self.has_answers()
            || self.sessions.iter().flat_map(|session| &session.open).any(|open| open.1)
    }

    /// Discards the answer to a call, whenever it comes.
    pub fn cancel(&mut self, call: u64) {
        self.done.remove(&call);
        self.wanted(call).into_iter().for_each(|wanted| *wanted = false);
    }

    #[inline(always)]
    fn wanted(&mut self, call: u64) -> Option<&mut bool> {
        let session = self.sessions.iter_mut().rfind(|session| session.first <= call)?;
        let index = session.find(call)?;
        Some(&mut session.open[index].1)
    }

    pub fn close(&mut self) {
        // A call whose answer was never collected has not been taken for a success.
        let _ = self.outlet.as_mut().map(Outlet::close);
        let _ = self.inbox.close();
    }

    /// Takes in all that has come.
    fn collect(&mut self) -> Result<()> {
        let failure =
            std::iter::repeat_with(|| self.pump(&mut Deadline::Now)).find_map(Result::err);
        failure.filter(|error| error.kind() != ErrorKind::TimedOut).map_or(Ok(()), Err)
    }

    fn pump(&mut self, deadline: &mut Deadline) -> Result<()> {
        let answer = self.next_answer(deadline)?;
        self.done.extend(answer);
        Ok(())
    }

    /// Takes one turn of a server. Calls that fail with their session go straight to `done`.
    #[inline(always)]
    fn next_answer(&mut self, deadline: &mut Deadline) -> Result<Option<(u64, Result<Message>)>> {
        let (key, turn) = self.inbox.recv_keyed(deadline)?;
        let Some(index) = self.sessions.iter().position(|session| session.key == key) else {
            return Ok(None);
        };
        let limit = &self.address.options;
        let answer = match turn {
            Ok(Turn::Message(reply))
                if reply.tag() == answer::REPLY && reply.len() <= limit.max_message =>
            {
                Ok(reply)
            }
            turn => match self.interpret(index, turn)? {
                Some(error) => Err(error),
                None => return Ok(None),
            },
        };
        let session = &mut self.sessions[index];
        let call = session.first.wrapping_add(session.next);
        session.next = session.next.wrapping_add(1);
        match session.find(call).and_then(|at| session.open.remove(at)) {
            Some((_, wanted)) => Ok(wanted.then_some((call, answer))),
            None => {
                self.abandon(index);
                Ok(None)
            }
        }
    }

    /// Handles any turn but a reply. If it answers the next request, that is with this error.
    #[inline(never)]
    fn interpret(&mut self, index: usize, turn: Result<Turn>) -> Result<Option<Error>> {
        let message = match turn {
            Ok(Turn::Message(message)) => message,
            Ok(Turn::Nothing) => return Ok(None),
            Ok(Turn::Closed) => {
                self.end(index, &Error::of(ErrorKind::Closed));
                return Ok(None);
            }
            Ok(Turn::Failed(error)) => {
                self.end(index, &error);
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
                self.fail(index, taken, &Error::of(ErrorKind::Closed));
            }
            _ => self.abandon(index),
        }
        Ok(None)
    }

    /// Hangs up on a server that broke the protocol.
    #[cold]
    fn abandon(&mut self, index: usize) {
        self.inbox.remove(self.sessions[index].key);
        self.end(index, &Error::corrupt("answer"));
    }

    fn end(&mut self, index: usize, why: &Error) {
        self.fail(index, 0, why);
        self.sessions.remove(index);
    }

    /// Fails a session's calls from its request `from` on, and starts no more there.
    fn fail(&mut self, index: usize, from: u64, why: &Error) {
        if index + 1 == self.sessions.len() {
            let _ = self.outlet.take().as_mut().map(Outlet::close);
        }
        let session = &mut self.sessions[index];
        let error = session.explain(why.clone());
        let kept = session.open.partition_point(|&(call, _)| call - session.first < from);
        let failed = session.open.drain(kept..).filter(|&(_, wanted)| wanted);
        self.done.extend(failed.map(|(call, _)| (call, Err(error.clone()))));
    }
}

impl Session {
    #[inline(always)]
    fn find(&self, call: u64) -> Option<usize> {
        match self.open.front() {
            Some(&(first, _)) if first == call => Some(0),
            _ => self.open.binary_search_by_key(&call, |&(call, _)| call).ok(),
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
