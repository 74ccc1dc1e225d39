//! The ring to a broker on shared memory, with a send buffer as a socket has.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nearwire_sys::fork::Origin;

use crate::error::{Error, ErrorKind, Result};
use crate::transport::Tx;
use crate::wait::deadline::Deadline;
use crate::wait::linger::{left_after, linger};

/// In the process that made it, a drop closes it, and during a panic aborts.
pub struct RingWriter {
    state: Mutex<State>,
    /// Whether `unsent` has any. It saves a receive the lock, which a long send may hold.
    has_unsent: AtomicBool,
    origin: Origin,
}

struct State {
    sender: Tx,
    /// The tags and payloads that found no room. They go before any other. A client has at most a
    /// cancel here for each open call, and a worker an id and an answer for each of its requests.
    unsent: VecDeque<(u8, Vec<u8>)>,
}

/// Whether a send that failed may succeed later.
fn is_passing(error: &Error) -> bool {
    error.is_wait() || error.kind() == ErrorKind::Exhausted
}

impl RingWriter {
    pub fn new(sender: Tx) -> Self {
        let state = Mutex::new(State { sender, unsent: VecDeque::new() });
        Self { state, has_unsent: false.into(), origin: Origin::here() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has_unsent(&self) -> bool {
        self.has_unsent.load(Relaxed)
    }

    pub fn send(&self, tag: u8, payload: &[u8], deadline: Deadline) -> Result<()> {
        let state = &mut *self.state();
        self.send_unsent(state, deadline)?;
        state.sender.send(tag, payload, &[], deadline)
    }

    /// Sends a message if there is room, and otherwise keeps it for later calls.
    pub fn queue(&self, tag: u8, payload: &[u8]) -> Result<()> {
        match self.send(tag, payload, Deadline::Now) {
            Err(error) if is_passing(&error) => {
                let state = &mut *self.state();
                state.unsent.push_back((tag, payload.into()));
                self.has_unsent.store(true, Relaxed);
                Ok(())
            }
            sent => sent,
        }
    }

    /// Sends what fits of the messages that were kept, and says whether that was all.
    pub fn flush(&self) -> Result<bool> {
        if !self.has_unsent() {
            return Ok(true);
        }
        match self.send_unsent(&mut self.state(), Deadline::Now) {
            Err(error) if is_passing(&error) => Ok(false),
            sent => sent.map(|()| true),
        }
    }

    /// For a close: sends the messages that were kept, for as long as the broker takes them. A broker
    /// that has gone is no error.
    pub fn linger(&self) -> Result<()> {
        let lingered = linger(|deadline| {
            let state = &mut *self.state();
            left_after(self.send_unsent(state, *deadline), state.unsent.len())
        });
        match lingered {
            Err(error) if is_passing(&error) => {
                let cause = "the broker has not taken all answers, so their requests may run again";
                Err(Error::new(error.kind(), cause).remedy("check the broker"))
            }
            _ => Ok(()),
        }
    }

    fn send_unsent(&self, state: &mut State, deadline: Deadline) -> Result<()> {
        while let Some((tag, payload)) = state.unsent.front() {
            state.sender.send(*tag, payload, &[], deadline)?;
            state.unsent.pop_front();
            self.has_unsent.store(!state.unsent.is_empty(), Relaxed);
        }
        Ok(())
    }
}

impl Drop for RingWriter {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            return;
        }
        let sender = &mut self.state.get_mut().unwrap_or_else(PoisonError::into_inner).sender;
        if std::thread::panicking() {
            sender.abort();
        } else {
            let _ = sender.close();
        }
    }
}
