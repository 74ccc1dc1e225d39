//! A client's calls, whichever way they go.

use std::collections::{BTreeMap, BTreeSet};

use super::UNANSWERED;
use crate::deadline::Deadline;
use crate::waiting::Nap;
use crate::{Error, ErrorKind, Message, Result};

/// Those that are in flight, and those whose answers have not been collected.
const MOST_CALLS: usize = 1 << 20;

/// The way that requests go and answers come.
pub trait Line: Send + Sync {
    /// After an error the request has reached nobody. Answers that come meanwhile go in the book.
    fn send(
        &mut self,
        call: u64,
        request: &[u8],
        deadline: &mut Deadline,
        book: &mut Book,
    ) -> Result<()>;

    /// Waits for anything to happen, or fails with `TimedOut`.
    fn pump(&mut self, deadline: &mut Deadline, book: &mut Book) -> Result<()>;

    /// As for [`Fetch::arm`](crate::waiting::Fetch::arm).
    fn arm(&mut self) -> Option<Nap<'_>>;

    /// Says that a call's answer is no longer wanted.
    fn forget(&mut self, _call: u64) {}

    /// Why there is no connection, if there is none.
    fn absence(&self) -> Option<Error>;
}

#[derive(Default)]
pub struct Book {
    open: BTreeSet<u64>,
    done: BTreeMap<u64, Result<Message>>,
}

impl Book {
    pub fn failure(&self, call: u64) -> Option<Error> {
        self.done.get(&call)?.as_ref().err().cloned()
    }

    pub fn answer(&mut self, call: u64, answer: Result<Message>) {
        if self.open.remove(&call) {
            self.done.insert(call, answer);
        }
    }
}

/// The error for a reason that a server gave.
pub fn rejection(reason: &[u8]) -> Error {
    match String::from_utf8_lossy(reason) {
        reason if reason == UNANSWERED => Error::of(ErrorKind::Unanswered),
        reason => Error::rejected(reason.into()),
    }
}

pub struct Caller {
    pub line: Box<dyn Line>,
    book: Book,
    /// The number of the next call.
    calls: u64,
}

impl Caller {
    pub fn new(line: Box<dyn Line>) -> Self {
        Self { line, book: Book::default(), calls: 0 }
    }

    pub fn start(&mut self, request: &[u8], deadline: &mut Deadline) -> Result<u64> {
        if self.book.open.len() + self.book.done.len() >= MOST_CALLS {
            let error = Error::new(ErrorKind::Exhausted, format!("{MOST_CALLS} calls are open"));
            return Err(error.remedy("wait for each call, or cancel it"));
        }
        // Its answer can come before the send returns.
        let call = self.calls;
        self.book.open.insert(call);
        self.calls += 1;
        self.line
            .send(call, request, deadline, &mut self.book)
            .map(|()| call)
            .inspect_err(|_| self.cancel(call))
    }

    /// After a timeout the call stays open.
    pub fn wait(&mut self, call: u64, deadline: &mut Deadline) -> Result<Message> {
        while self.book.open.contains(&call) {
            self.line.pump(deadline, &mut self.book)?;
        }
        self.book.done.remove(&call).unwrap_or_else(|| Err(Error::no_such_call()))
    }

    pub fn wait_any(&mut self, deadline: &mut Deadline) -> Result<u64> {
        loop {
            if let Some((&call, _)) = self.book.done.first_key_value() {
                return Ok(call);
            }
            self.line.pump(deadline, &mut self.book)?;
        }
    }

    pub fn put_back(&mut self, call: u64, answer: Result<Message>) {
        if !self.book.open.contains(&call) {
            self.book.done.insert(call, answer);
        }
    }

    pub fn has_answers(&self) -> bool {
        !self.book.done.is_empty()
    }

    pub fn has_calls(&self) -> bool {
        self.has_answers() || !self.book.open.is_empty()
    }

    pub fn cancel(&mut self, call: u64) {
        self.book.open.remove(&call);
        self.book.done.remove(&call);
        self.line.forget(call);
    }
}
