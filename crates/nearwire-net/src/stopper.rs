//! Stopping a server's threads.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

/// Stops a server from any thread.
#[derive(Clone, Default)]
pub struct Stopper(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    stops: usize,
    wakers: Vec<Waker>,
}

impl Stopper {
    /// Closes the listeners, and lets what is under way finish within `stop_timeout`. Called again,
    /// it cuts that short.
    pub fn stop(&self) {
        let mut state = self.state();
        state.stops += 1;
        state.wakers.iter().for_each(Waker::wake_by_ref);
    }

    /// How often it has been told to stop.
    pub fn count(&self) -> usize {
        self.state().stops
    }

    /// Has `waker` woken by each stop, and at once if there has been one.
    pub fn register(&self, waker: Waker) {
        let mut state = self.state();
        if state.stops > 0 {
            waker.wake_by_ref();
        }
        state.wakers.push(waker);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
