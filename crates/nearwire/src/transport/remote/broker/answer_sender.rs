//! The way back from a worker to its broker, on which any thread answers any request.
//!
//! Threads take turns, so that their frames do not mix. The turn is not a lock that they wait for
//! without end: a send can run a signal's handler, which may answer another request.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nearwire_wire::work::{DATA, ERROR};

use super::link::Writer;
use crate::address::Address;
use crate::error::{ErrorKind, Result};
use crate::message::alloc::reserve;
use crate::transport::calls::{Answer, ReplyRoute};
use crate::transport::remote::responder::reply_or_reason;
use crate::wait::deadline::Deadline;

/// After this long without its turn, a thread leaves a copy of its answer to the one that has it.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub struct AnswerSender {
    writer: Writer,
    address: Arc<str>,
    state: Mutex<State>,
    turn_is_free: Condvar,
}

struct State {
    /// The id of the request that the broker takes the next answer to be for. The thread whose turn
    /// it is has taken it.
    answers_next: Option<u64>,
    /// How many threads wait for the turn. Waking none would still cost a system call.
    waiters: usize,
    /// The ids, tags and payloads of the answers that were left, of at most `?prefetch` requests.
    left: VecDeque<(u64, u8, Vec<u8>)>,
}

impl AnswerSender {
    pub fn new(writer: Writer, address: &Address) -> Self {
        let state = Mutex::new(State { answers_next: Some(0), waiters: 0, left: VecDeque::new() });
        Self { writer, address: Arc::clone(&address.redacted), state, turn_is_free: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the state once the turn is free, or once this thread may wait no longer.
    fn await_turn(&self) -> MutexGuard<'_, State> {
        let state = self.state();
        if state.answers_next.is_some() {
            return state;
        }
        // Asking whether the call is interrupted may run a signal's handler.
        drop(state);
        let timeout = Deadline::Never.within(LONGEST_WAIT);
        let mut state = self.state();
        state.waiters += 1;
        let is_taken = |state: &mut State| state.answers_next.is_none();
        let waited = self.turn_is_free.wait_timeout_while(state, timeout, is_taken);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.waiters -= 1;
        state
    }

    /// Sends the answers that other threads have left, and frees the turn.
    fn end_turn(&self, mut answers_next: u64) {
        let mut state = self.state();
        while let Some((id, tag, payload)) = state.left.pop_front() {
            drop(state);
            if self.write(&mut answers_next, id, tag, &payload).is_err() {
                // Nobody is there to be told that memory has run out, so it waits for later calls.
                let _ = self.writer.queue(tag, &payload);
                answers_next = id + 1;
            }
            state = self.state();
        }
        state.answers_next = Some(answers_next);
        if state.waiters > 0 {
            self.turn_is_free.notify_one();
        }
    }

    /// A lost connection is no error, since the broker then gives the request to another worker.
    fn write(&self, answers_next: &mut u64, id: u64, tag: u8, payload: &[u8]) -> Result<()> {
        let is_in_order = std::mem::replace(answers_next, id) == id;
        match self.writer.send_answer((!is_in_order).then_some(id), tag, payload) {
            Err(error) if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::TooLarge) => {
                Err(error)
            }
            _ => {
                *answers_next = id + 1;
                Ok(())
            }
        }
    }
}

impl ReplyRoute for AnswerSender {
    fn address(&self) -> &Arc<str> {
        &self.address
    }

    fn send(&self, id: u64, answer: Answer<'_>) -> Result<()> {
        let (tag, payload) = match reply_or_reason(&answer) {
            Ok(reply) => (DATA, reply),
            Err(reason) => (ERROR, reason.as_bytes()),
        };
        let mut state = self.await_turn();
        let Some(mut answers_next) = state.answers_next.take() else {
            let mut copy = Vec::new();
            reserve(&mut copy, payload.len())?;
            copy.extend_from_slice(payload);
            state.left.push_back((id, tag, copy));
            return Ok(());
        };
        drop(state);
        let sent = self.write(&mut answers_next, id, tag, payload);
        self.end_turn(answers_next);
        sent
    }

    fn may_wait(&self) -> bool {
        true
    }
}
