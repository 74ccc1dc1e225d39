//! Wake-ups, from this thread or any other.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use rustix::event::{EventfdFlags, eventfd};

use crate::fd::{Fd, Kind};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sleeper {
    /// The future of `block_on`.
    Main,
    Task(usize),
    Handler {
        id: u64,
        tag: u64,
    },
}

#[derive(Default)]
pub struct Bell(Mutex<State>);

#[derive(Default)]
struct State {
    woken: BTreeSet<Sleeper>,
    /// Only a thread that waits in the kernel needs the eventfd.
    asleep: bool,
    /// It closes with the proactor, which wakers may outlive.
    eventfd: Option<Fd>,
}

struct Rope(Arc<Bell>, Sleeper);

impl Bell {
    /// Also gives the descriptor to poll.
    pub fn new() -> io::Result<(Arc<Self>, Fd)> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let eventfd = Fd::of_kind(eventfd(0, flags)?, Kind::Other);
        let state = State { eventfd: Some(eventfd.clone()), ..State::default() };
        Ok((Arc::new(Self(Mutex::new(state))), eventfd))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn waker(self: &Arc<Self>, sleeper: Sleeper) -> Waker {
        Arc::new(Rope(Arc::clone(self), sleeper)).into()
    }

    /// False if someone has been woken already.
    pub fn fall_asleep(&self) -> bool {
        let mut state = self.state();
        state.asleep = state.woken.is_empty();
        state.asleep
    }

    pub fn get_up(&self) {
        self.state().asleep = false;
    }

    pub fn take(&self) -> BTreeSet<Sleeper> {
        std::mem::take(&mut self.state().woken)
    }

    pub fn close(&self) {
        *self.state() = State::default();
    }
}

impl Wake for Rope {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut state = self.0.state();
        state.woken.insert(self.1);
        if let (true, Some(eventfd)) = (std::mem::take(&mut state.asleep), &state.eventfd) {
            // It fails only if it has been rung 2^64 times since it was read.
            let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
        }
    }
}
