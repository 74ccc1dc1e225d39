//! The way back from a server to one client.
//!
//! It never waits for room. A client has at most [`MOST_CALLS`](layout::MOST_CALLS) calls open, and
//! the ring always has [`ANSWER_LINES`] for their answers. A reply that would take more than its
//! share of those goes through the pool.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nearwire_sys::fork::Origin;

use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{self, ANSWER_LINES, FIRST_LINE, LINE, answer, kind};
use crate::memory::pool::Pool;
use crate::message::loan::Loan;
use crate::transport::Outgoing;
use crate::transport::calls::{Answer, ReplyRoute};
use crate::transport::shm::channel::sender::{POOLED_LINES, Pooled, RingSender};
use crate::transport::shm::connection::link::Link;
use crate::wait::deadline::Deadline;

/// It closes when the server and every request have dropped it.
pub struct AnswerSender {
    ring: Mutex<AnswerRing>,
    address: Arc<str>,
    origin: Origin,
}

impl AnswerSender {
    pub fn new(link: Link, options: &Options, address: Arc<str>) -> Self {
        let mut sender = RingSender::new(link, Pool::for_admitted_peer(options), options);
        sender.reserved_lines = ANSWER_LINES;
        Self { ring: Mutex::new(AnswerRing { sender, next: 0 }), address, origin: Origin::here() }
    }

    /// Tells the client that the server has closed after it took this many requests.
    pub fn announce_close(&self, taken: u64) {
        let _ = self.lock().push(answer::CLOSING, &taken.to_ne_bytes());
    }

    fn lock(&self) -> MutexGuard<'_, AnswerRing> {
        self.ring.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ReplyRoute for AnswerSender {
    fn address(&self) -> &Arc<str> {
        &self.address
    }

    fn send(&self, request: u64, answer: Answer<'_>) -> Result<()> {
        let mut ring = self.lock();
        let sent = ring.answer(request, answer);
        // Nobody waits for an answer to a client that has gone.
        if sent.is_err() && ring.sender.has_failed() { Ok(()) } else { sent }
    }

    fn loan(&self, len: usize) -> Result<Loan> {
        let sender = &mut self.lock().sender;
        let loan = sender.loan(len);
        if loan.is_err() && sender.has_failed() { Loan::private(len) } else { loan }
    }

    fn may_wait(&self) -> bool {
        false
    }
}

impl Drop for AnswerSender {
    fn drop(&mut self) {
        if self.origin.is_here() {
            let _ = self.lock().sender.close();
        }
    }
}

struct AnswerRing {
    sender: RingSender,
    /// The request that the client takes the next answer to be for, unless a `SEEK` comes first.
    next: u64,
}

impl AnswerRing {
    #[inline(always)]
    fn answer(&mut self, request: u64, answer: Answer<'_>) -> Result<()> {
        if self.next != request {
            self.push(answer::SEEK, &request.to_ne_bytes())?;
            self.next = request;
        }
        match answer {
            Answer::Reply(bytes) => self.push(answer::REPLY, bytes),
            Answer::Loan(loan) => self.push_loan(loan),
            Answer::Rejected(reason) => self.push(answer::ERROR, reason.as_bytes()),
            Answer::Dropped => self.push(answer::DROPPED, &[]),
        }?;
        self.next = request + 1;
        Ok(())
    }

    #[inline]
    fn push(&mut self, tag: u8, payload: &[u8]) -> Result<()> {
        self.sender.check()?;
        // A record that does not fit the end of the ring wastes less than its own size there.
        let most_lines = 2 * layout::footprint(payload.len()) / LINE;
        let fits_ring = payload.len() <= FIRST_LINE
            || (payload.len() <= self.sender.longest_in_ring
                && self.has_lines(most_lines + ANSWER_LINES)?);
        if !fits_ring {
            let pooled = self.sender.copy_to_pool(payload)?;
            return self.push_pooled(tag, pooled);
        }
        self.require_lines(1)?;
        let writer = &mut self.sender.writer;
        assert!(writer.push_message(kind::PLAIN | writer.flags, tag, payload), "there is room");
        Ok(())
    }

    fn push_loan(&mut self, mut loan: Loan) -> Result<()> {
        match self.sender.segment_of(&loan).and_then(|_| Pooled::of(&mut loan)) {
            Some(pooled) => self.push_pooled(answer::REPLY, pooled),
            None => self.push(answer::REPLY, &loan),
        }
    }

    fn push_pooled(&mut self, tag: u8, pooled: Pooled) -> Result<()> {
        self.sender.check()?;
        self.require_lines(POOLED_LINES)?;
        match self.sender.push_pooled(tag, pooled, &[], &mut Deadline::Now) {
            Err(error) if error.is_wait() => {
                let cause = "too many descriptors are in flight to the client";
                Err(Error::new(ErrorKind::Exhausted, cause))
            }
            pushed => pushed,
        }
    }

    fn has_lines(&mut self, count: usize) -> Result<bool> {
        let writer = &mut self.sender.writer;
        writer.has_taken(writer.ring.room_for_lines_at(count))
    }

    /// Fails unless `count` lines are free. Only a client with too many calls open fills the ring.
    fn require_lines(&mut self, count: usize) -> Result<()> {
        if self.has_lines(count)? {
            return Ok(());
        }
        Err(self.sender.writer.receiver.fail(Error::corrupt("count of calls")))
    }
}
