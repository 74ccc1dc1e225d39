//! The textbook bounded buffers, with one producer and one consumer.
#![allow(unsafe_code)]

use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};

use crate::worker::Shared;

/// Slots in shared memory, with POSIX semaphores for those that are free, for those that are
/// filled, and as the lock.
#[derive(Clone, Copy)]
pub struct Semaphores {
    memory: Shared,
    slots: usize,
    size: usize,
    /// This side's next slot.
    next: usize,
}

const FREE: usize = 0;
const FILLED: usize = 128;
const LOCK: usize = 256;
const SLOTS: usize = 384;

impl Semaphores {
    /// Each side takes one copy.
    pub fn new(slots: usize, size: usize, between_processes: bool) -> Result<Self> {
        let memory = Shared::new(None, SLOTS + slots * size)?;
        for (at, value) in [(FREE, slots), (FILLED, 0), (LOCK, 1)] {
            // SAFETY: the place is aligned, large enough, and not in use yet.
            let made = unsafe {
                libc::sem_init(memory.at(at).cast(), between_processes.into(), value.try_into()?)
            };
            ensure!(made == 0, "cannot make a semaphore: {}", std::io::Error::last_os_error());
        }
        Ok(Self { memory, slots, size, next: 0 })
    }

    /// Runs `copy` on the next slot, between taking one semaphore and giving the other.
    fn with_slot(&mut self, [take, give]: [usize; 2], copy: impl FnOnce(&mut [u8])) {
        let at = |offset| self.memory.at(offset).cast();
        // SAFETY: `new` made the semaphores, and they make the slot this side's alone.
        unsafe {
            while libc::sem_wait(at(take)) != 0 {}
            while libc::sem_wait(at(LOCK)) != 0 {}
            copy(std::slice::from_raw_parts_mut(
                self.memory.at(SLOTS + self.next * self.size),
                self.size,
            ));
            libc::sem_post(at(LOCK));
            libc::sem_post(at(give));
        }
        self.next = (self.next + 1) % self.slots;
    }

    pub fn put(&mut self, item: &[u8]) -> Result<()> {
        self.with_slot([FREE, FILLED], |slot| slot.copy_from_slice(item));
        Ok(())
    }

    pub fn get(&mut self, into: &mut [u8]) -> Result<()> {
        self.with_slot([FILLED, FREE], |slot| into.copy_from_slice(slot));
        Ok(())
    }
}

/// Slots behind a mutex, with a condition variable for each side.
pub struct Monitor {
    state: Mutex<State>,
    /// Waited on by the producer, and by the consumer.
    changed: [Condvar; 2],
    slots: usize,
}

struct State {
    bytes: Vec<u8>,
    first: usize,
    filled: usize,
    /// Rust's condition variables make a system call even when nobody waits, and C's do not.
    waiting: [bool; 2],
}

impl Monitor {
    pub fn new(slots: usize, size: usize) -> Result<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(slots * size).context("no memory for the slots")?;
        bytes.resize(slots * size, 0);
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
        self.when_not(0, self.slots, |state| {
            let at = (state.first + state.filled) % self.slots * item.len();
            state.bytes[at..][..item.len()].copy_from_slice(item);
            state.filled += 1;
        });
        Ok(())
    }

    pub fn get(&self, into: &mut [u8]) -> Result<()> {
        self.when_not(1, 0, |state| {
            into.copy_from_slice(&state.bytes[state.first * into.len()..][..into.len()]);
            (state.first, state.filled) = ((state.first + 1) % self.slots, state.filled - 1);
        });
        Ok(())
    }
}
