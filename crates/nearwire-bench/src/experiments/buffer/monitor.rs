//! The textbook bounded buffer between two threads: slots behind a mutex.

use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::Result;

use crate::worker::payload::zeroes;

const PRODUCER: usize = 0;
const CONSUMER: usize = 1;

pub struct Monitor {
    state: Mutex<State>,
    /// What each side waits on.
    changed: [Condvar; 2],
    slots: usize,
}

struct State {
    bytes: Vec<u8>,
    first: usize,
    filled: usize,
    /// Whether each side must be woken. Rust's condition variables, unlike C's, make a system call
    /// even when nobody waits.
    waiting: [bool; 2],
}

impl Monitor {
    pub fn new(slots: usize, size: usize) -> Result<Self> {
        let bytes = zeroes(slots * size)?;
        let state = Mutex::new(State { bytes, first: 0, filled: 0, waiting: [false; 2] });
        Ok(Self { state, changed: Default::default(), slots })
    }

    /// Runs `change` for one side, once the number of filled slots is not `stuck`.
    fn when_not(&self, side: usize, stuck: usize, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        while state.filled == stuck {
            state.waiting[side] = true;
            state = self.changed[side].wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        change(&mut state);
        let wakes = std::mem::take(&mut state.waiting[1 - side]);
        drop(state);
        if wakes {
            self.changed[1 - side].notify_one();
        }
    }

    pub fn put(&self, item: &[u8]) -> Result<()> {
        self.when_not(PRODUCER, self.slots, |state| {
            let at = (state.first + state.filled) % self.slots * item.len();
            state.bytes[at..][..item.len()].copy_from_slice(item);
            state.filled += 1;
        });
        Ok(())
    }

    pub fn get(&self, into: &mut [u8]) -> Result<()> {
        self.when_not(CONSUMER, 0, |state| {
            into.copy_from_slice(&state.bytes[state.first * into.len()..][..into.len()]);
            state.first = (state.first + 1) % self.slots;
            state.filled -= 1;
        });
        Ok(())
    }
}
