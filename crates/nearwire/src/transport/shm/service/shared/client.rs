//! A client's calls to the servers that share a name.

use std::time::Duration;

use nearwire_sys::clock::Tick;

use super::queue::State;
use super::requests::Requests;
use super::servers::Servers;
use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::queue::PAYLOAD;
use crate::memory::pool::{Chunk, Pool};
use crate::message::loan::Loan;
use crate::transport::Event;
use crate::transport::calls::Answers;
use crate::transport::shm::channel::receiver::ShmReceiver;
use crate::transport::shm::connection::dial::not_found;
use crate::transport::shm::names::claim::owner_of;
use crate::transport::shm::names::name::Name;
use crate::transport::shm::service::answer_reader::Told;
use crate::wait::absence::Absence;

/// While a request waits, its client looks for new servers this often. It also repeats the wake-up,
/// which may have gone to a server that was then stopped or killed.
const RECHECK: Duration = Duration::from_millis(10);

/// The answers come through the client's fan-in, which each method that needs it is lent.
pub struct SharedCalls {
    requests: Requests,
    servers: Servers,
    pool: Pool,
    /// When [`maintain`](Self::maintain) last ran.
    maintained: Tick,
    /// Since when requests have waited with no server.
    absence: Option<Absence>,
    address: Address,
}

impl SharedCalls {
    pub fn new(name: &Name, address: &Address) -> Result<Self> {
        let (queue_file, requests) = Requests::new(&address.options)?;
        Ok(Self {
            requests,
            servers: Servers::new(name, queue_file),
            pool: Pool::open(&address.options)?,
            maintained: Tick::STALE,
            absence: None,
            address: address.clone(),
        })
    }

    #[inline]
    pub fn has_server(&self) -> bool {
        self.servers.is_any_serving()
    }

    /// Whether it had a server during this tick.
    #[inline]
    pub fn is_checked(&self) -> bool {
        self.maintained == Tick::now() && self.has_server()
    }

    /// Whether it has anything to wait for.
    #[inline]
    pub fn is_active(&self) -> bool {
        !self.servers.all.is_empty() || self.requests.open() > 0
    }

    #[inline]
    pub fn has_room(&mut self) -> bool {
        self.requests.has_room()
    }

    /// The longest that the client may sleep before it calls [`maintain`](Self::maintain).
    #[inline]
    pub fn longest_sleep(&self) -> Option<Duration> {
        self.requests.may_have_waiting().then_some(RECHECK)
    }

    /// Connects to new servers. It fails only if there is none, and one could not be used.
    pub fn discover(&mut self, fan_in: &mut ShmReceiver) -> Result<()> {
        let discovered = self.servers.discover(&self.address, fan_in);
        self.servers.share_segments(&mut self.pool, None);
        discovered
    }

    pub fn loan(&mut self, len: usize) -> Result<Loan> {
        Ok(Loan::shared(self.allocate(len)?, len))
    }

    fn allocate(&mut self, len: usize) -> Result<Chunk> {
        self.reclaim();
        self.pool.allocate(len, Tick::now())
    }

    /// Frees the memory that servers have released. One that names a wrong lease harms only requests,
    /// which it could as well have answered wrongly.
    fn reclaim(&mut self) {
        for server in &mut self.servers.all {
            let _ = server.releases.read(|lease| self.requests.release(lease));
        }
    }

    /// There must be [room](Self::has_room).
    #[inline]
    pub fn send(&mut self, call: u64, request: &[u8], fan_in: &mut ShmReceiver) -> Result<()> {
        if request.len() <= PAYLOAD {
            let position = self.requests.add_short(call, request);
            self.announce(position, fan_in);
            return Ok(());
        }
        let mut chunk = self.allocate(request.len())?;
        chunk.bytes_mut()[..request.len()].copy_from_slice(request);
        self.send_chunk(call, chunk, request.len(), fan_in);
        Ok(())
    }

    /// A loan from another pool is copied.
    pub fn send_loan(
        &mut self,
        call: u64,
        loan: &mut Loan,
        fan_in: &mut ShmReceiver,
    ) -> Result<()> {
        let (len, is_own) = (loan.len, loan.chunk().is_some_and(|chunk| self.pool.owns(chunk)));
        let Some(chunk) = is_own.then(|| loan.take_chunk()).flatten() else {
            return self.send(call, loan, fan_in);
        };
        // A server's list of releases must be read before it can gain more entries than it holds.
        self.reclaim();
        self.send_chunk(call, chunk, len, fan_in);
        Ok(())
    }

    fn send_chunk(&mut self, call: u64, chunk: Chunk, len: usize, fan_in: &mut ShmReceiver) {
        self.servers.share_segments(&mut self.pool, Some(chunk.segment_info()));
        let position = self.requests.add_pooled(call, chunk, len);
        self.announce(position, fan_in);
    }

    /// Sees to it that a free server learns of a new request.
    ///
    /// A server that is awake may be polling or working, and its flag does not say which. So a client
    /// with no other call watches for a claim for a moment, and wakes a sleeper only if none comes.
    #[inline]
    fn announce(&mut self, position: u64, fan_in: &mut ShmReceiver) {
        if !self.servers.is_any_asleep() {
            return;
        }
        let policy = &mut fan_in.wait_policy;
        let watches = self.servers.may_any_poll() && self.requests.open() == 1;
        let is_claimed = || (self.requests.queue.state(position) != State::Waiting).then_some(());
        if !(watches && policy.would_spin() && policy.spin_briefly(is_claimed).is_some()) {
            self.servers.wake();
        }
    }

    /// Takes a cancelled call's request back, unless a server has it.
    pub fn forget(&mut self, call: u64) {
        self.requests.withdraw(call);
    }

    /// Handles an event of the fan-in's ring with this key.
    #[inline]
    pub fn handle(
        &mut self,
        key: usize,
        event: Result<Event>,
        fan_in: &mut ShmReceiver,
        answers: &mut Answers,
    ) -> Result<()> {
        let servers = &mut self.servers.all;
        let Some(index) = servers.iter().position(|server| server.answers.key == key) else {
            return Ok(());
        };
        let server = &mut servers[index];
        let why = match server.answers.read(event, &self.address.options)? {
            Told::Nothing => return Ok(()),
            Told::Closing(_) => {
                server.is_serving = false;
                self.maintained = Tick::STALE;
                return Ok(());
            }
            Told::Gone(why) => server.answers.explain(why),
            told => {
                if let Told::Answer(position, answer) = told
                    && let Some(call) = self.requests.answered(position, server.taker)
                {
                    answers.push((call, answer));
                    // It is polling now, so it takes the next call too. The others may be asleep, and
                    // where they last ran says nothing.
                    fan_in.rings.expected = Some(key);
                    return Ok(());
                }
                fan_in.remove(key);
                Error::corrupt("answer")
            }
        };
        let lost = server.taker;
        let has_left = matches!(why.kind(), ErrorKind::Closed | ErrorKind::PeerLost);
        self.requests.fail_taken(|taker| taker == lost, has_left, || why.clone(), answers);
        self.servers.remove(index, why);
        self.maintained = Tick::STALE;
        Ok(())
    }

    /// Once a tick: finds new servers, frees idle memory, and looks after the requests that wait.
    #[inline]
    pub fn maintain(&mut self, fan_in: &mut ShmReceiver, answers: &mut Answers) -> Result<()> {
        if self.maintained == Tick::now() { Ok(()) } else { self.maintain_now(fan_in, answers) }
    }

    #[inline(never)]
    fn maintain_now(&mut self, fan_in: &mut ShmReceiver, answers: &mut Answers) -> Result<()> {
        self.maintained = Tick::now();
        self.reclaim();
        self.pool.free_idle_segments(self.maintained);
        self.pool.free_idle_pages(self.maintained);
        let discovered = self.discover(fan_in);

        let is_lost = |taker| self.servers.all.iter().all(|server| server.taker != taker);
        let why = || Error::new(ErrorKind::PeerLost, "a server that was cut off took the request");
        self.requests.fail_taken(is_lost, false, why, answers);
        if self.has_server() || !self.requests.may_have_waiting() {
            self.absence = None;
        } else if let Some(why) = self.reason_to_give_up(discovered) {
            self.requests.fail_waiting(&why, answers);
            self.absence = None;
        }

        self.servers.may_any_poll();
        if self.requests.may_have_waiting() && self.servers.is_any_asleep() {
            self.servers.wake();
        }
        // Otherwise a server that always answers within a spin would hide the death of another.
        fan_in.poll_once_a_tick()
    }

    /// Why the requests that have no server should wait for one no longer.
    fn reason_to_give_up(&mut self, discovered: Result<()>) -> Option<Error> {
        let name = &self.servers.group.name;
        if owner_of(name).is_ok_and(|owner| owner.is_some()) {
            let cause = "the servers left without taking the request, and the name has a new owner";
            return Some(Error::new(ErrorKind::Closed, cause).remedy("call again"));
        }
        let is_over =
            self.absence.get_or_insert(Absence::begin(&self.address.options)).is_too_long();
        match discovered {
            Err(error) if is_over || error.kind() == ErrorKind::Incompatible => Some(error),
            _ => is_over.then(|| not_found(&self.address, name)),
        }
    }

    /// The servers still take the requests that wait.
    pub fn close(&self) {
        self.servers.close();
    }
}
