//! A server: takes requests from its clients in turn, and answers them from any thread.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::deadline::Deadline;
use crate::end::{Limit, Turn};
use crate::options::Options;
use crate::shm::layout::answer;
use crate::shm::name::{Name, SERVICE};
use crate::shm::{Door, Inbox, Outlet};
use crate::sys::fork::Origin;
use crate::{Address, Error, ErrorKind, Loan, Message, Result};

/// The longest reason of an error reply, in bytes.
const LONGEST_REASON: usize = 4096;

/// The way back to one client. It closes when the server and every request have let go of it.
struct Return {
    way: Mutex<Way>,
    limit: Limit,
    address: Arc<str>,
    origin: Origin,
}

struct Way {
    outlet: Outlet,
    /// The request that the next answer is taken to be for.
    next: u64,
}

impl Return {
    fn way(&self) -> MutexGuard<'_, Way> {
        self.way.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Return {
    fn drop(&mut self) {
        if self.origin.is_here() {
            let _ = self.way().outlet.close();
        }
    }
}

struct Customer {
    back: Arc<Return>,
    /// How many of its requests were taken.
    taken: u64,
}

pub struct Desk {
    pub inbox: Inbox,
    /// By the key in the inbox.
    customers: Vec<Option<Customer>>,
    options: Options,
    address: Arc<str>,
}

impl Desk {
    pub fn open(address: &Address) -> Result<Self> {
        let (mut name, options) = (Name::resolve(address.name())?, address.options);
        name.socket = SERVICE;
        let mut inbox = Inbox::with_door(Door::open(name.claim()?, true, &options)?, &options)?;
        inbox.returns = Some(Vec::new());
        Ok(Self { inbox, customers: Vec::new(), options, address: Arc::clone(&address.text) })
    }

    /// What goes wrong with one client is that client's to report, and the server goes on.
    #[inline(always)]
    pub fn recv(&mut self, deadline: &mut Deadline) -> Result<(Message, Slip)> {
        loop {
            let turn = self.inbox.recv_keyed(deadline);
            if self.inbox.returns.as_ref().is_some_and(|returns| !returns.is_empty()) {
                self.welcome();
            }
            match turn {
                Ok((key, Ok(Turn::Message(message)))) => match self.slip(key) {
                    Some(slip) => return Ok((message, slip)),
                    None => self.inbox.remove(key),
                },
                Ok((_, Ok(Turn::Nothing))) => {}
                Ok((key, Ok(Turn::Closed | Turn::Failed(_)))) => self.customers[key] = None,
                Ok((key, Err(error))) if error.kind() == ErrorKind::TooLarge => {
                    let reason = format!(
                        "the request is over the server's ?max_message of {} bytes",
                        self.options.max_message
                    );
                    let _ = self.slip(key).map(|slip| slip.answer(Answer::Error(&reason)));
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Incompatible) => {}
                Ok((_, Err(error))) | Err(error) => return Err(error),
            }
        }
    }

    #[inline(always)]
    fn slip(&mut self, key: usize) -> Option<Slip> {
        let customer = self.customers[key].as_mut()?;
        customer.taken += 1;
        Some(Slip {
            back: Arc::clone(&customer.back),
            number: customer.taken - 1,
            answered: false.into(),
        })
    }

    #[cold]
    fn welcome(&mut self) {
        for (key, link) in self.inbox.returns.iter_mut().flat_map(|returns| returns.drain(..)) {
            self.customers.resize_with(self.customers.len().max(key + 1), || None);
            self.customers[key] = link.map(|link| {
                let way =
                    Mutex::new(Way { outlet: Outlet::for_answers(link, &self.options), next: 0 });
                let (limit, address) = (Limit::of(&self.options), Arc::clone(&self.address));
                Customer {
                    back: Arc::new(Return { way, limit, address, origin: Origin::here() }),
                    taken: 0,
                }
            });
        }
    }

    pub fn close(&mut self) {
        self.welcome();
        // The clients of requests that were not taken see their calls fail.
        let _ = self.inbox.close();
        for Customer { back, taken } in self.customers.drain(..).flatten() {
            // Its other calls must not wait for the requests that are still being worked on.
            if Arc::strong_count(&back) > 1 {
                let _ = back.way().outlet.answer(answer::FAREWELL, &taken.to_ne_bytes());
            }
        }
    }
}

pub enum Answer<'a> {
    Reply(&'a [u8]),
    Loan(Loan),
    Error(&'a str),
}

/// The duty to answer one request. Dropping it fails the call.
pub struct Slip {
    back: Arc<Return>,
    number: u64,
    /// Written only while the way back is locked.
    answered: AtomicBool,
}

impl Slip {
    pub fn loan(&self, len: usize) -> Result<Loan> {
        let loan = self.vet(len).and_then(|()| {
            let outlet = &mut self.back.way().outlet;
            outlet
                .loan(len)
                .or_else(|error| if outlet.has_failed() { Loan::private(len) } else { Err(error) })
        });
        loan.map_err(|error| error.at(&self.back.address, "loan"))
    }

    /// If the answer cannot be sent, the client gets the same error as the caller.
    #[inline(always)]
    pub fn answer(&self, answer: Answer<'_>) -> Result<()> {
        let sent = match answer {
            Answer::Reply(bytes) => self
                .vet(bytes.len())
                .and_then(|()| self.send(|outlet| outlet.answer(answer::REPLY, bytes))),
            Answer::Loan(loan) => self
                .vet(loan.len())
                .and_then(|()| self.send(|outlet| outlet.answer_loan(answer::REPLY, loan))),
            Answer::Error(reason) => self.reject(reason),
        };
        sent.map_err(|error| self.fail(error))
    }

    pub fn dismiss(&self) {
        if self.back.origin.is_here() {
            let _ = self.send(|outlet| outlet.answer(answer::DROPPED, &[]));
        }
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        let _ = self.reject(&format!("it could not send its reply: {}", error.cause()));
        error.at(&self.back.address, "reply")
    }

    fn reject(&self, reason: &str) -> Result<()> {
        let end = (0..=LONGEST_REASON.min(reason.len())).rfind(|&end| reason.is_char_boundary(end));
        self.vet(0)?;
        self.send(|outlet| outlet.answer(answer::ERROR, &reason.as_bytes()[..end.unwrap_or(0)]))
    }

    #[inline(always)]
    fn vet(&self, len: usize) -> Result<()> {
        self.back.origin.check()?;
        if len <= self.back.limit.bytes { Ok(()) } else { Err(self.back.limit.error(len as u64)) }
    }

    #[inline(always)]
    fn send(&self, push: impl FnOnce(&mut Outlet) -> Result<()>) -> Result<()> {
        let way = &mut *self.back.way();
        if self.answered.load(Relaxed) {
            return Err(Error::new(ErrorKind::InvalidData, "this request has been answered"));
        }
        let mut sent = Ok(());
        if std::mem::replace(&mut way.next, self.number) != self.number {
            sent = way.outlet.answer(answer::SEEK, &self.number.to_ne_bytes());
        }
        match sent.and_then(|()| push(&mut way.outlet)) {
            // Nobody waits for an answer to a client that has gone.
            Err(error) if !way.outlet.has_failed() => return Err(error),
            _ => way.next = self.number + 1,
        }
        self.answered.store(true, Relaxed);
        Ok(())
    }
}

impl Drop for Slip {
    #[inline]
    fn drop(&mut self) {
        if !*self.answered.get_mut() {
            self.dismiss();
        }
    }
}
