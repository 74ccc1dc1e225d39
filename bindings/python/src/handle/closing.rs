//! The ways in which an end goes: a call, a `with` block, its last reference, or the exit.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nearwire::Result;
use nearwire::embed::{interruptible, without_waiting};
use pyo3::exceptions::{PyGeneratorExit, PyKeyboardInterrupt};
use pyo3::prelude::*;

use super::{AT_ONCE, End, Failure, Handle};
use crate::exit::{self, OpenEnd};
use crate::link::Link;
use crate::outcome::{Outcome, Release};
use crate::signals::Signals;
use crate::threads;

/// How long the exit waits for another thread to come out of an end, which may be closing it.
const EXIT_TURN: Duration = Duration::from_secs(10);

/// How long an end waits for its peer after Ctrl-C.
pub const INTERRUPTED_LINGER: Duration = Duration::from_secs(1);

/// Stands for the last user of an end once an exception has ended that thread.
const FAILED_THREAD: u64 = 0;

/// How an end leaves.
#[derive(Clone, Copy)]
pub struct Ending {
    pub outcome: Outcome,
    /// How long it may wait for what its peer has yet to take, if less than the library's limit.
    pub patience: Option<Duration>,
}

impl Ending {
    pub const fn of(outcome: Outcome) -> Self {
        Self { outcome, patience: None }
    }
}

impl<E: End> Handle<E> {
    /// Ends a call that another thread is in, and returns once the end has gone. If it is called
    /// twice, the first ending counts.
    pub fn close(&self, py: Python<'_>, ending: Ending) -> PyResult<()> {
        self.ending.get_or_init(|| ending);
        if self.is_reentered() {
            self.is_closed_by_handler.store(true, Relaxed);
            return Ok(());
        }
        let closed = py.detach(|| {
            let mut signals = Signals::default();
            match self.lock(None, || signals.have_raised()) {
                Ok((mut slot, _)) => self.leave(&mut slot),
                Err(_) => signals.0.map_or(Ok(()), |raised| Err(Failure::Raised(raised))),
            }
        });
        closed.map_err(|failure| self.raise(py, failure))
    }

    /// Closes at the end of a `with` block that `error` is leaving, unless that is `None`.
    pub fn close_block(&self, error: &Bound<'_, PyAny>) -> PyResult<()> {
        // The interpreter closes the generators that are left however the program ended.
        if threads::is_finalizing() && error.is_instance_of::<PyGeneratorExit>() {
            self.is_left_to_exit.store(true, Relaxed);
            return Ok(());
        }
        let patience = error.is_instance_of::<PyKeyboardInterrupt>().then_some(INTERRUPTED_LINGER);
        self.close(error.py(), Ending { outcome: Outcome::of(error), patience })
    }

    /// Takes the end out, which leaves the handle closed.
    pub fn detach(&self, py: Python<'_>) -> PyResult<E> {
        let taken = py.detach(|| {
            let (mut slot, _) = self.lock(AT_ONCE, || false)?;
            self.ending.set(Ending::of(Outcome::Done)).map_err(|_| Failure::Closed)?;
            slot.take().ok_or(Failure::Closed)
        });
        taken.map_err(|failure| self.raise(py, failure))
    }

    /// Lets go of the end in `slot`, and runs signal handlers while that waits.
    pub(super) fn leave(&self, slot: &mut Option<E>) -> Result<(), Failure> {
        let mut signals = Signals::default();
        let left = self.let_go(slot, || self.handle_signals(&mut signals));
        signals.0.map_or(left.map_err(Failure::Library), |raised| Err(Failure::Raised(raised)))
    }

    fn let_go(&self, slot: &mut Option<E>, mut should_stop: impl FnMut() -> bool) -> Result<()> {
        let (Some(end), Some(ending)) = (slot.take(), self.ending.get()) else { return Ok(()) };
        let leave = || match ending.outcome {
            Outcome::Done if self.has_stopped_call.load(Relaxed) => end.close_after_stop(),
            Outcome::Done => end.close(),
            Outcome::Failed => {
                end.abort();
                Ok(())
            }
        };
        if ending.patience == AT_ONCE {
            return without_waiting(leave);
        }
        let start = Instant::now();
        let is_late = || ending.patience.is_some_and(|patience| start.elapsed() >= patience);
        interruptible(|| should_stop() || is_late(), leave)
    }

    /// For a close that failed with nobody to raise to.
    pub(super) fn report_loss(&self, error: &nearwire::Error) {
        if !self.link.has_both_ends() {
            exit::report_loss(error);
        }
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl<E: End> OpenEnd for Handle<E> {
    fn stop(&self, outcome: Outcome) {
        let has_user_failed = E::IS_SINK && self.last_user.load(Relaxed) == FAILED_THREAD;
        let outcome = if has_user_failed { Outcome::Failed } else { outcome };
        self.ending.get_or_init(|| Ending::of(outcome));
    }

    fn finish(&self) {
        // A thread that had it at a fork did not come along, and may have been changing it.
        let turn = if self.is_inherited() { Duration::ZERO } else { EXIT_TURN };
        let Some(mut slot) = self.end.try_lock_for(turn) else { return };
        if let Err(error) = self.let_go(&mut slot, || false) {
            self.report_loss(&error);
        }
    }

    fn fail_with(&self, thread: u64) {
        let _ = self.last_user.compare_exchange(thread, FAILED_THREAD, Relaxed, Relaxed);
    }

    fn is_local_source(&self) -> bool {
        !E::IS_SINK && self.link.has_both_ends()
    }
}

/// A Python object's share of a handle. The exit has the other, for as long as the end is open.
pub struct OwnedHandle<E: End>(Arc<Handle<E>>);

impl<E: End> OwnedHandle<E> {
    pub fn new(end: E, link: Link) -> Self {
        let handle = Arc::new(Handle::new(end, link));
        exit::add_end(handle.number, handle.clone());
        Self(handle)
    }

    /// How an end that has lost its last reference leaves. `None` if the exit will tell.
    fn outcome_of_drop(&self, py: Python<'_>) -> Option<Outcome> {
        if !E::IS_SINK || self.is_closed() || self.is_inherited() {
            return Some(Outcome::Done);
        }
        match Release::now(py, Outcome::of) {
            _ if self.is_left_to_exit.load(Relaxed) => None,
            Release::Ended(outcome) => Some(outcome),
            Release::Caught if !threads::is_finalizing() => Some(Outcome::Done),
            Release::Caught | Release::Exit => None,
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
        // Without Python, the end is left to the exit.
        Python::try_attach(|py| {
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
