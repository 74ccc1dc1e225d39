//! An end that Python threads share. Its waits release the GIL, and stop for a signal or a close.

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use nearwire::embed::{interruptible, is_wait, without_waiting};
use nearwire::{Address, ErrorKind, Result, Scheme};
use parking_lot::{Mutex, MutexGuard};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::end::End;
use super::local_peer::LocalPeer;
use super::timeout::{AT_ONCE, Deadline};
use crate::interpreter::threads;
use crate::jobs::copied::CopiedJobs;
use crate::outcome::Outcome;
use crate::signals::Signals;
use crate::{error, exit};

/// How often a thread that waits for an end's lock checks for signals and for a close.
pub const LOCK_RETRY: Duration = Duration::from_millis(50);

/// How long an end that is closed by Ctrl-C waits for its peer.
pub const INTERRUPTED_LINGER: Duration = Duration::from_secs(1);

/// How an end is to be closed.
#[derive(Clone, Copy)]
pub struct Ending {
    pub outcome: Outcome,
    /// How long it may wait for its peer to take what is left, if less than the library's limit.
    pub linger: Option<Duration>,
}

impl Ending {
    pub const fn of(outcome: Outcome) -> Self {
        Self { outcome, linger: None }
    }
}

/// Why a call failed. It becomes an exception once the thread has the GIL again.
pub(super) enum Failure {
    Library(nearwire::Error),
    Raised(PyErr),
    Closed,
    /// Another thread had the lock for the whole timeout.
    Busy,
    Forked,
}

pub struct Handle<E: End> {
    /// Empty once the end is closed. No thread waits for this lock while it holds the GIL.
    pub(super) end: Mutex<Option<E>>,
    /// Set by the first close. From then on no call begins, and a blocked one returns.
    pub(super) ending: OnceLock<Ending>,
    /// Whether the close has made a call fail.
    has_stopped_call: AtomicBool,
    /// Whether the main thread holds the lock of `end`, and is running signal handlers.
    pub(super) is_in_handler: AtomicBool,
    /// Whether such a handler called `close`. It cannot get the lock, so the interrupted call
    /// finishes the close.
    pub(super) is_closed_by_handler: AtomicBool,
    /// Whether its `with` block ended in a way that only the exit status can judge.
    pub(super) is_left_to_exit: AtomicBool,
    /// The number of the thread that used it last, or 0 if an exception has ended that thread.
    pub(super) last_user: AtomicU64,
    /// What [`End::counts`] gave when the latest wait began.
    counts: [AtomicU64; 2],
    descriptor: OnceLock<RawFd>,
    process: u32,
    /// Tells this end from the process's others. It is never 0.
    pub number: u64,
    pub needs_settling: bool,
    /// Whether it was opened by its address alone, and is no half of a connection.
    pub is_named: AtomicBool,
    /// Empty except in a receiver of a file queue.
    pub copied: CopiedJobs,
    pub local_peer: LocalPeer,
    pub address: Address,
}

impl<E: End> Handle<E> {
    pub(super) fn new(end: E, local_peer: LocalPeer) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        Self {
            ending: OnceLock::new(),
            has_stopped_call: false.into(),
            is_in_handler: false.into(),
            is_closed_by_handler: false.into(),
            is_left_to_exit: false.into(),
            last_user: threads::current().into(),
            counts: end.counts().map(AtomicU64::new),
            descriptor: OnceLock::new(),
            process: std::process::id(),
            number: NEXT_NUMBER.fetch_add(1, Relaxed),
            needs_settling: end.needs_settling(),
            is_named: false.into(),
            copied: CopiedJobs::default(),
            local_peer,
            address: end.address().clone(),
            end: Mutex::new(Some(end)),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.ending.get().is_some()
    }

    pub fn is_shm(&self) -> bool {
        self.address.scheme() == Scheme::Shm
    }

    /// Whether this process is a forked child of the one that opened the end.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Notes that this thread is the one whose failure would leave the end's work unfinished.
    #[inline(always)]
    pub fn mark_used(&self) {
        self.last_user.store(threads::current(), Relaxed);
    }

    pub fn counts(&self) -> [u64; 2] {
        self.try_with_gil(|end| end.counts())
            .unwrap_or_else(|| self.counts.each_ref().map(|count| count.load(Relaxed)))
    }

    pub(super) fn save_counts(&self, end: &E) {
        for (saved, count) in self.counts.iter().zip(end.counts()) {
            saved.store(count, Relaxed);
        }
    }

    /// The end's descriptor for `select`. It never changes, so only the first call needs the lock.
    pub fn descriptor(
        &self,
        py: Python<'_>,
        make: impl FnOnce(&mut E) -> Result<RawFd> + Send,
    ) -> PyResult<RawFd> {
        if let Some(&fd) = self.descriptor.get().filter(|_| !self.is_closed()) {
            return Ok(fd);
        }
        let fd = self.wait(py, None, |end, _| make(end))?;
        Ok(*self.descriptor.get_or_init(|| fd))
    }

    /// Makes a short call without releasing the GIL. `None` if the end is closed or in use.
    #[inline(always)]
    pub fn try_with_gil<T>(&self, call: impl FnOnce(&mut E) -> T) -> Option<T> {
        self.end.try_lock()?.as_mut().map(call)
    }

    /// Releases the GIL, locks the end, and makes a call with what is then left of `timeout`.
    pub fn wait<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        call: impl FnOnce(&mut E, Option<Duration>) -> Result<T> + Send,
    ) -> PyResult<T> {
        self.wait_or_undo(py, timeout, call, |_, _| ())
    }

    /// Like [`wait`](Self::wait). If a signal handler raises, the caller never sees the call's
    /// result, so `undo` gets it and can put it back.
    pub fn wait_or_undo<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        call: impl FnOnce(&mut E, Option<Duration>) -> Result<T> + Send,
        undo: impl FnOnce(&mut E, Result<T>) + Send,
    ) -> PyResult<T> {
        py.detach(|| self.run(timeout, call, undo)).map_err(|failure| self.raise(py, failure))
    }

    /// Like [`wait_or_undo`](Self::wait_or_undo), for a call that sends. If it may not wait, an end
    /// that another thread is using is `Full`, like one with no room.
    pub fn wait_for_room<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        call: impl FnOnce(&mut E, Option<Duration>) -> Result<T> + Send,
        undo: impl FnOnce(&mut E, Result<T>) + Send,
    ) -> PyResult<T> {
        py.detach(|| self.run(timeout, call, undo)).map_err(|failure| match failure {
            Failure::Busy if timeout == AT_ONCE => self.error(py, ErrorKind::Full, IN_USE),
            failure => self.raise(py, failure),
        })
    }

    /// Like [`wait_or_undo`](Self::wait_or_undo), but gives `None` if the time runs out.
    pub fn attempt<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        call: impl FnOnce(&mut E, Option<Duration>) -> Result<T> + Send,
        undo: impl FnOnce(&mut E, Result<T>) + Send,
    ) -> PyResult<Option<T>> {
        match py.detach(|| self.run(timeout, call, undo)) {
            Ok(value) => Ok(Some(value)),
            Err(Failure::Busy) => Ok(None),
            Err(Failure::Library(error)) if is_wait(&error) => Ok(None),
            Err(failure) => Err(self.raise(py, failure)),
        }
    }

    /// The part of a wait that runs without the GIL.
    fn run<T>(
        &self,
        timeout: Option<Duration>,
        call: impl FnOnce(&mut E, Option<Duration>) -> Result<T>,
        undo: impl FnOnce(&mut E, Result<T>),
    ) -> Result<T, Failure> {
        self.mark_used();
        let mut signals = Signals::default();
        let (mut slot, timeout) =
            match self.lock(timeout, || self.is_closed() || signals.run_handlers()) {
                Ok(locked) => locked,
                Err(failure) => return Err(signals.raised.map_or(failure, Failure::Raised)),
            };
        let end = slot.as_mut().filter(|_| !self.is_closed()).ok_or(Failure::Closed)?;
        self.save_counts(end);

        let should_stop = || self.run_handlers(&mut signals) || self.is_closed();
        let result = interruptible(should_stop, || call(end, timeout));
        let result = match (result, signals.raised) {
            (result, Some(raised)) => {
                undo(end, result);
                Err(Failure::Raised(raised))
            }
            (Err(_), None) if self.is_closed() => Err(Failure::Closed),
            (result, None) => result.map_err(Failure::Library),
        };

        if self.is_closed() {
            self.has_stopped_call.fetch_or(result.is_err(), Relaxed);
        }
        if self.is_closed_by_handler.load(Relaxed) {
            // A loss is printed and not raised. The handler's `close` has returned already, and a
            // `for` loop would take a `Closed` from this call for its normal end.
            match self.close_interruptibly(&mut slot) {
                Err(Failure::Library(error)) => self.report_loss(&error),
                closed => closed?,
            }
        }
        result
    }

    /// Runs signal handlers while this thread holds the lock. True if one has raised.
    pub fn run_handlers(&self, signals: &mut Signals) -> bool {
        self.is_in_handler.store(threads::is_main(), Relaxed);
        let has_raised = signals.run_handlers();
        self.is_in_handler.store(false, Relaxed);
        has_raised
    }

    /// Whether the caller is a signal handler that has interrupted a call on this very end.
    pub(super) fn is_reentered(&self) -> bool {
        self.is_in_handler.load(Relaxed) && threads::is_main()
    }

    /// Waits for the lock, and also gives what is then left of `timeout`.
    #[inline]
    pub(super) fn lock(
        &self,
        timeout: Option<Duration>,
        mut should_stop: impl FnMut() -> bool,
    ) -> Result<(MutexGuard<'_, Option<E>>, Option<Duration>), Failure> {
        if let Some(slot) = self.end.try_lock() {
            return Ok((slot, timeout));
        }
        // The thread that held the lock at the fork does not exist here, and will never unlock it.
        if self.is_inherited() {
            return Err(Failure::Forked);
        }
        if self.is_reentered() {
            let cause = "a signal handler cannot use the end whose call it interrupted";
            return Err(Failure::Raised(PyRuntimeError::new_err(cause)));
        }
        let deadline = Deadline::after(timeout);
        loop {
            match self.end.try_lock_for(deadline.left_up_to(LOCK_RETRY)) {
                Some(slot) => return Ok((slot, deadline.left())),
                None if should_stop() => return Err(Failure::Closed),
                None if deadline.has_passed() => return Err(Failure::Busy),
                None => {}
            }
        }
    }

    /// Calls [`close_locked`](Self::close_locked), and runs signal handlers while that waits.
    pub(super) fn close_interruptibly(&self, slot: &mut Option<E>) -> Result<(), Failure> {
        let mut signals = Signals::default();
        let closed = self.close_locked(slot, || self.run_handlers(&mut signals));
        match signals.raised {
            Some(raised) => Err(Failure::Raised(raised)),
            None => closed.map_err(Failure::Library),
        }
    }

    /// Takes the end out of `slot`, and closes or aborts it as `ending` says.
    pub(super) fn close_locked(
        &self,
        slot: &mut Option<E>,
        mut should_stop: impl FnMut() -> bool,
    ) -> Result<()> {
        let (Some(end), Some(ending)) = (slot.take(), self.ending.get()) else { return Ok(()) };
        let close = || match ending.outcome {
            Outcome::Done if self.has_stopped_call.load(Relaxed) => end.close_after_stop(),
            Outcome::Done => end.close(),
            Outcome::Failed => {
                end.abort();
                Ok(())
            }
        };
        if ending.linger == AT_ONCE {
            return without_waiting(close);
        }
        let deadline = Deadline::after(ending.linger);
        interruptible(|| should_stop() || deadline.has_passed(), close)
    }

    /// Reports a close that failed where no exception can be raised.
    pub(super) fn report_loss(&self, error: &nearwire::Error) {
        if !self.local_peer.exists() {
            exit::report_loss(error);
        }
    }

    #[cold]
    pub(super) fn raise(&self, py: Python<'_>, failure: Failure) -> PyErr {
        let (kind, cause) = match failure {
            Failure::Library(error) => return error::from_library(py, error),
            Failure::Raised(raised) => return raised,
            Failure::Closed => (ErrorKind::Closed, "this end is closed"),
            Failure::Busy => (ErrorKind::TimedOut, IN_USE),
            Failure::Forked => (ErrorKind::Forked, "this end belongs to the parent process"),
        };
        self.error(py, kind, cause)
    }

    fn error(&self, py: Python<'_>, kind: ErrorKind, cause: &str) -> PyErr {
        error::new(py, kind, format_args!("{}: {cause}", self.address.redacted().escape_debug()))
    }
}

const IN_USE: &str = "another thread is using this end";
