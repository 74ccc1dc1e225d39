//! The table of a client's open calls, on every transport.

use std::collections::{BTreeMap, VecDeque};

use crate::address::Address;
use crate::end::inspector::Inspector;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::MOST_CALLS;
use crate::memory::touch;
use crate::message::Message;
use crate::message::limit::Limit;
use crate::message::stamp::Stamper;
use crate::transport::calls::{Answers, Calling};
use crate::transport::open::AnyClient;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::{Fetch, Pollable};

/// The most calls that a client may have open, with or without their answers.
const MOST_OPEN: usize = 1 << 20;
/// On `shm`, the most answers that may wait for the program to take them.
const MOST_ANSWERED_ON_SHM: usize = 65_536;

/// Numbers the calls, and matches the transport's answers to them.
pub struct CallTable {
    pub transport: AnyClient,
    /// The limit on a request.
    pub limit: Limit,
    pub stamper: Option<Stamper>,
    inspector: Option<Inspector>,
    next_call: u64,
    /// The calls that are still wanted and have no answer yet, in ascending order.
    in_flight: VecDeque<u64>,
    /// The answers that the program has not taken yet.
    answered: BTreeMap<u64, Result<Message>>,
    most_answered: usize,
    /// What the transport has just delivered. It is empty whenever a method returns.
    arrived: Answers,
}

impl CallTable {
    pub fn new(transport: AnyClient, address: &Address) -> Self {
        let options = &address.options;
        let stamper = Stamper::new(address, Limit::of(options));
        let reserved = if options.reserve > 0 { MOST_CALLS } else { 1 };
        let is_shm = matches!(transport, AnyClient::Shm(_));
        Self {
            transport,
            limit: stamper.as_ref().map_or(Limit::of(options), Stamper::limit),
            stamper,
            inspector: Inspector::new(address),
            next_call: 0,
            in_flight: touch::vec(reserved).into(),
            answered: BTreeMap::new(),
            most_answered: if is_shm { MOST_ANSWERED_ON_SHM } else { MOST_OPEN },
            arrived: touch::vec(1),
        }
    }

    /// Runs a step of the transport, during which answers may arrive.
    #[inline(always)]
    pub fn drive<T>(&mut self, step: impl FnOnce(&mut AnyClient, &mut Answers) -> T) -> T {
        let outcome = step(&mut self.transport, &mut self.arrived);
        self.store_arrivals();
        outcome
    }

    /// Opens a call, whose request `send` passes to the transport under the call's number.
    #[inline(always)]
    pub fn start(
        &mut self,
        send: impl FnOnce(&mut AnyClient, Option<&Stamper>, u64, &mut Answers) -> Result<()>,
    ) -> Result<u64> {
        let open = self.in_flight.len() + self.answered.len();
        if open >= MOST_OPEN || self.answered.len() >= self.most_answered {
            return Err(self.too_many());
        }
        let call = self.next_call;
        let sent = send(&mut self.transport, self.stamper.as_ref(), call, &mut self.arrived);
        // The call is opened before the arrivals are stored, since its own answer may be among them.
        if sent.is_ok() {
            self.in_flight.push_back(call);
            self.next_call += 1;
        }
        self.store_arrivals();
        sent.map(|()| call)
    }

    /// Waits for the answer to a call, which ends it. After a timeout the call stays open.
    #[inline(always)]
    pub fn wait(&mut self, call: u64, deadline: &mut Deadline) -> Result<Message> {
        while let Some(index) = self.index_of(call) {
            let received = match &mut self.transport {
                AnyClient::Shm(client) => client.receive(deadline, &mut self.arrived),
                AnyClient::Other(client) => client.receive(deadline, &mut self.arrived),
            };
            // The usual case is the awaited answer alone, which need not go through the map.
            if received.is_ok()
                && self.inspector.is_none()
                && self.arrived.len() == 1
                && let Some((_, answer)) = self.arrived.pop_if(|(answered, _)| *answered == call)
            {
                self.in_flight.remove(index);
                return answer;
            }
            self.store_arrivals();
            received?;
        }
        self.answered.remove(&call).unwrap_or_else(|| {
            let error = Error::new(ErrorKind::InvalidData, "this client has no such call open");
            Err(error.remedy("a call ends when its answer is taken, or it is cancelled"))
        })
    }

    /// Opens a call again, with the answer that [`wait`](Self::wait) gave for it.
    pub fn put_back(&mut self, call: u64, answer: Result<Message>) {
        if self.index_of(call).is_none() {
            self.answered.insert(call, answer);
        }
    }

    /// Ends a call, and discards its answer whenever that comes.
    pub fn cancel(&mut self, call: u64) {
        self.remove_in_flight(call);
        self.answered.remove(&call);
        self.transport.forget(call);
    }

    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty() && self.answered.is_empty()
    }

    #[inline(always)]
    fn index_of(&self, call: u64) -> Option<usize> {
        if self.in_flight.front() == Some(&call) {
            return Some(0);
        }
        self.in_flight.binary_search(&call).ok()
    }

    /// Says whether the call was in flight.
    fn remove_in_flight(&mut self, call: u64) -> bool {
        self.index_of(call).and_then(|index| self.in_flight.remove(index)).is_some()
    }

    /// Keeps the answers that have arrived, but for those of cancelled calls.
    #[inline(always)]
    fn store_arrivals(&mut self) {
        if self.arrived.is_empty() {
            return;
        }
        let mut arrived = std::mem::take(&mut self.arrived);
        for (call, mut answer) in arrived.drain(..) {
            if self.remove_in_flight(call) {
                if let (Some(inspector), Ok(reply)) = (&mut self.inspector, &mut answer)
                    && let Err(error) = inspector.inspect(reply)
                {
                    answer = Err(error);
                }
                self.answered.insert(call, answer);
            }
        }
        self.arrived = arrived;
    }

    #[cold]
    fn too_many(&self) -> Error {
        let cause = if self.answered.len() >= self.most_answered {
            format!("{} answers have not been collected", self.most_answered)
        } else {
            format!("{MOST_OPEN} calls are open")
        };
        Error::new(ErrorKind::Exhausted, cause).remedy("wait for each call, or cancel it")
    }
}

impl Fetch for CallTable {
    /// The oldest call that has its answer.
    type Item = u64;

    fn fetch(&mut self, deadline: &mut Deadline) -> Result<u64> {
        loop {
            if let Some((&call, _)) = self.answered.first_key_value() {
                return Ok(call);
            }
            self.drive(|transport, answers| transport.receive(deadline, answers))?;
        }
    }
}

impl Pollable for CallTable {
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.transport.arm()
    }

    fn may_be_ready(&mut self) -> bool {
        !self.answered.is_empty() || self.transport.may_be_ready()
    }

    fn shares_cpu(&self) -> Option<bool> {
        self.transport.shares_cpu()
    }
}
