//! What closes an end: a call, a `with` block, the loss of its last reference, or the exit.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pyo3::exceptions::{PyGeneratorExit, PyKeyboardInterrupt};
use pyo3::prelude::*;

use super::end::End;
use super::local_peer::LocalPeer;
use super::shared::{Ending, Failure, Handle, INTERRUPTED_LINGER};
use super::timeout::AT_ONCE;
use crate::exit::{self, OpenEnd};
use crate::interpreter::threads;
use crate::outcome::{DropReason, Outcome};
use crate::signals::Signals;

/// How long the exit waits for an end's lock. The thread that holds it may be closing the end.
const EXIT_LOCK_WAIT: Duration = Duration::from_secs(10);

/// Replaces the number of an end's last user once an exception has ended that thread.
const FAILED_THREAD: u64 = 0;

impl<E: End> Handle<E> {
    /// Stops any call that another thread is in, and returns once the end is closed. If it is
    /// called twice, the first `ending` counts.
    pub fn close(&self, py: Python<'_>, ending: Ending) -> PyResult<()> {
        self.ending.get_or_init(|| ending);
        self.copied.keep_all();
        if self.is_reentered() {
            self.is_closed_by_handler.store(true, Relaxed);
            return Ok(());
        }
        let closed = py.detach(|| {
            let mut signals = Signals::default();
            match self.lock(None, || signals.run_handlers()) {
                Ok((mut slot, _)) => self.close_interruptibly(&mut slot),
                // Either a handler has raised, or this is a forked child with nothing to close.
                Err(_) => signals.raised.map_or(Ok(()), |raised| Err(Failure::Raised(raised))),
            }
        });
        closed.map_err(|failure| self.raise(py, failure))
    }

    /// Closes at the end of a `with` block. `error` is the exception that leaves it, or `None`.
    pub fn close_block(&self, error: &Bound<'_, PyAny>) -> PyResult<()> {
        // While it exits, the interpreter closes every generator, also after a failure.
        if threads::is_finalizing() && error.is_instance_of::<PyGeneratorExit>() {
            self.is_left_to_exit.store(true, Relaxed);
            return Ok(());
        }
        let linger = error.is_instance_of::<PyKeyboardInterrupt>().then_some(INTERRUPTED_LINGER);
        self.close(error.py(), Ending { outcome: Outcome::of(error), linger })
    }

    /// Takes the end out for a new owner, which leaves this handle closed.
    pub fn take_end(&self, py: Python<'_>) -> PyResult<E> {
        let taken = py.detach(|| {
            let (mut slot, _) = self.lock(AT_ONCE, || false)?;
            self.ending.set(Ending::of(Outcome::Done)).map_err(|_| Failure::Closed)?;
            slot.take().ok_or(Failure::Closed)
        });
        let end = taken.map_err(|failure| self.raise(py, failure))?;
        self.settle_copied(Outcome::Done);
        Ok(end)
    }
}

impl<E: End> OpenEnd for Handle<E> {
    fn stop(&self, outcome: Outcome) {
        let has_user_failed = E::IS_SINK && self.last_user.load(Relaxed) == FAILED_THREAD;
        let outcome = if has_user_failed || E::MUST_BE_CLOSED { Outcome::Failed } else { outcome };
        self.ending.get_or_init(|| Ending::of(outcome));
    }

    fn finish(&self) {
        // If a thread held the lock at a fork, it will never unlock it in the child, and may have
        // left the end half changed.
        let lock_wait = if self.is_inherited() { Duration::ZERO } else { EXIT_LOCK_WAIT };
        let Some(mut slot) = self.end.try_lock_for(lock_wait) else { return };
        if let Err(error) = self.close_locked(&mut slot, || false) {
            self.report_loss(&error);
        }
    }

    fn settle_copied(&self, outcome: Outcome) {
        // The worst that a failure can cause is a job that comes again.
        let _ = self.copied.settle(outcome);
    }

    fn fail_with(&self, thread: u64) {
        self.copied.fail_thread(thread);
        let _ = self.last_user.compare_exchange(thread, FAILED_THREAD, Relaxed, Relaxed);
    }

    fn is_local_source(&self) -> bool {
        !E::IS_SINK && self.local_peer.exists()
    }
}

/// A Python object's reference to a handle. Dropping it closes the end. The exit's list of open
/// ends has a second reference, in case the object is never freed.
pub struct OwnedHandle<E: End>(Arc<Handle<E>>);

impl<E: End> OwnedHandle<E> {
    pub fn new(end: E, local_peer: LocalPeer) -> Self {
        let handle = Arc::new(Handle::new(end, local_peer));
        exit::add_end(handle.number, handle.clone());
        Self(handle)
    }

    /// How to close an end that has lost its last reference. `None` if the exit status decides.
    fn outcome_of_drop(&self, py: Python<'_>) -> Option<Outcome> {
        if !E::IS_SINK || E::MUST_BE_CLOSED || self.is_closed() || self.is_inherited() {
            return Some(Outcome::Done);
        }
        match DropReason::find(py, Outcome::of) {
            _ if self.is_left_to_exit.load(Relaxed) => None,
            DropReason::Ended(outcome) => Some(outcome),
            DropReason::Caught if !threads::is_finalizing() => Some(Outcome::Done),
            DropReason::Caught | DropReason::Exit => None,
        }
    }
}

impl<E: End> Deref for OwnedHandle<E> {
    type Target = Handle<E>;

    #[inline(always)]
    fn deref(&self) -> &Handle<E> {
        &self.0
    }
}

impl<E: End> Drop for OwnedHandle<E> {
    fn drop(&mut self) {
        // If the interpreter has gone, the end stays in the exit's list, and is closed from there.
        Python::try_attach(|py| {
            self.copied.drop_receiver(py);
            let Some(outcome) = self.outcome_of_drop(py) else {
                return exit::defer_end(self.0.clone());
            };
            self.stop(outcome);
            // Closing may wait for the peer, which can be another thread of this process.
            py.detach(|| self.finish());
            exit::remove_end(self.number);
        });
    }
}
