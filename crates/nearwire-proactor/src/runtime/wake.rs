//! Wake-ups, from this thread or any other.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use rustix::event::{EventfdFlags, eventfd};

use crate::op::fd::{Fd, Kind};

/// What a waker wakes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WakeTarget {
    /// The future of `block_on`.
    Main,
    Task(usize),
    Handler {
        id: u64,
        tag: u64,
    },
}

/// The targets that have been woken and have not run yet.
#[derive(Default)]
pub struct WakeQueue(Mutex<State>);

#[derive(Default)]
struct State {
    woken: BTreeSet<WakeTarget>,
    /// Whether the proactor may be waiting in the kernel. Only then does a waker write the eventfd.
    asleep: bool,
    /// `None` once the proactor is gone, so that wakers which outlive it keep no descriptor open.
    eventfd: Option<Fd>,
}

struct QueueWaker {
    queue: Arc<WakeQueue>,
    target: WakeTarget,
}

impl WakeQueue {
    /// Also gives the eventfd, which the proactor must poll.
    pub fn new() -> io::Result<(Arc<Self>, Fd)> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let eventfd = Fd::of_kind(eventfd(0, flags)?, Kind::Other);
        let state = State { eventfd: Some(eventfd.clone()), ..State::default() };
        Ok((Arc::new(Self(Mutex::new(state))), eventfd))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn waker(self: &Arc<Self>, target: WakeTarget) -> Waker {
        Arc::new(QueueWaker { queue: Arc::clone(self), target }).into()
    }

    /// Has wakers write the eventfd from now on. False if a target has been woken already, and the
    /// proactor must not sleep.
    pub fn begin_sleep(&self) -> bool {
        let mut state = self.state();
        state.asleep = state.woken.is_empty();
        state.asleep
    }

    pub fn end_sleep(&self) {
        self.state().asleep = false;
    }

    pub fn take(&self) -> BTreeSet<WakeTarget> {
        std::mem::take(&mut self.state().woken)
    }

    pub fn close(&self) {
        *self.state() = State::default();
    }
}

impl Wake for QueueWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let mut state = self.queue.state();
        state.woken.insert(self.target);
        let was_asleep = std::mem::take(&mut state.asleep);
        if was_asleep && let Some(eventfd) = &state.eventfd {
            // The write fails only if the counter is full, and then the eventfd is readable.
            let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
        }
    }
}
