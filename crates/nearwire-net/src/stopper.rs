//! Stopping a server's threads.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

/// Stops a server from any thread.
#[derive(Clone, Default)]
pub struct Stopper(Arc<Mutex<(usize, Vec<Waker>)>>);

impl Stopper {
    /// Closes the listeners, and lets what is under way finish within `stop_timeout`. Called again,
    /// it cuts that short.
    pub fn stop(&self) {
        let (count, wakers) = &mut *self.state();
        *count += 1;
        wakers.iter().for_each(Waker::wake_by_ref);
    }

    /// How often it has been told to stop.
    pub fn count(&self) -> usize {
        self.state().0
    }

    /// Has `waker` woken by each stop, and at once if there has been one.
    pub fn register(&self, waker: Waker) {
        let (count, wakers) = &mut *self.state();
        if *count > 0 {
            waker.wake_by_ref();
        }
        wakers.push(waker);
    }

    fn state(&self) -> MutexGuard<'_, (usize, Vec<Waker>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
