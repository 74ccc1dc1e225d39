//! An end that Python threads share. Its waits release the GIL, and end at a signal or a close.

mod closing;

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use nearwire::embed::{interruptible, is_wait};
use nearwire::{Address, ErrorKind, Result, Scheme};
use parking_lot::{Mutex, MutexGuard};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pub use self::closing::{Ending, INTERRUPTED_LINGER, OwnedHandle};
use crate::error::{complain, raise};
use crate::link::Link;
use crate::signals::Signals;
use crate::threads;

/// How often a thread that waits for its turn looks for signals and for a close.
const TURN: Duration = Duration::from_millis(50);

pub const AT_ONCE: Option<Duration> = Some(Duration::ZERO);

/// A timeout in seconds. One that is negative has passed, and one that is infinite never does.
pub fn seconds(timeout: Option<f64>) -> PyResult<Option<Duration>> {
    match timeout {
        Some(timeout) if timeout.is_nan() => Err(PyValueError::new_err("the timeout is NaN")),
        _ => Ok(timeout.and_then(|timeout| Duration::try_from_secs_f64(timeout.max(0.0)).ok())),
    }
}

/// One of the library's ends.
pub trait End: Sized + Send + 'static {
    /// Whether messages go into it, so that its peer must learn how its program ended.
    const IS_SINK: bool = false;

    fn address(&self) -> &Address;

    /// What an end that was opened by this address shares with this process's other ends.
    fn link(&self) -> Link {
        Link::default()
    }

    /// Whether what it gives are jobs or requests, which await an `ack` or an answer.
    fn needs_settling(&self) -> bool {
        false
    }

    /// Numbers that can be read while another thread waits in the end.
    fn counts(&self) -> [u64; 2] {
        [0; 2]
    }

    fn close(self) -> Result<()> {
        Ok(())
    }

    /// Like [`close`](Self::close), after the close has stopped a call, which raised for it.
    fn close_after_stop(self) -> Result<()> {
        self.close()
    }

    /// Leaves for a program that has failed, and has its own error to report.
    fn abort(self) {}
}

enum Failure {
    Library(nearwire::Error),
    Raised(PyErr),
    Closed,
    Busy,
    Forked,
}

pub struct Handle<E: End> {
    /// Empty once it is closed. Nobody waits for it with the GIL.
    end: Mutex<Option<E>>,
    /// How it is to leave. Once this is set, no call begins and a blocked one returns.
    ending: OnceLock<Ending>,
    /// Whether the close has made a call fail.
    has_stopped_call: AtomicBool,
    /// Whether a signal handler closed it, and so left the rest to the call that it interrupted.
    is_closed_by_handler: AtomicBool,
    /// Whether its block has ended in a way that only the exit status can judge.
    is_left_to_exit: AtomicBool,
    /// The number of the thread that used it last, or 0 if an exception has ended that thread.
    last_user: AtomicU64,
    /// Whether the main thread has `end`, and is running signal handlers.
    is_in_handler: AtomicBool,
    counts: [AtomicU64; 2],
    descriptor: OnceLock<RawFd>,
    process: u32,
    /// No other end of this process has it, and it is never 0.
    pub number: u64,
    pub needs_settling: bool,
    pub link: Link,
    pub address: Address,
}

impl<E: End> Handle<E> {
    fn new(end: E, link: Link) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        Self {
            ending: OnceLock::new(),
            has_stopped_call: false.into(),
            is_closed_by_handler: false.into(),
            is_left_to_exit: false.into(),
            last_user: threads::current().into(),
            is_in_handler: false.into(),
            counts: end.counts().map(AtomicU64::new),
            descriptor: OnceLock::new(),
            process: std::process::id(),
            number: NEXT_NUMBER.fetch_add(1, Relaxed),
            needs_settling: end.needs_settling(),
            link,
            address: end.address().clone(),
            end: Mutex::new(Some(end)),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.ending.get().is_some()
    }

    pub fn is_memory(&self) -> bool {
        self.address.scheme() == Scheme::Shm
    }

    /// Notes that this thread is the one whose failure would leave the end's work unfinished.
    #[inline(always)]
    pub fn mark_used(&self) {
        self.last_user.store(threads::current(), Relaxed);
    }

    pub fn counts(&self) -> [u64; 2] {
        self.quickly(|end| end.counts())
            .unwrap_or_else(|| self.counts.each_ref().map(|count| count.load(Relaxed)))
    }

    /// It never changes, so only the first call needs a turn.
    pub fn descriptor(
        &self,
        py: Python<'_>,
        make: impl FnOnce(&mut E) -> Result<RawFd> + Send,
    ) -> PyResult<RawFd> {
        match self.descriptor.get() {
            Some(&fd) if !self.is_closed() => Ok(fd),
            _ => self.wait(py, None, |end, _| make(end)).inspect(|&fd| _ = self.descriptor.set(fd)),
        }
    }

    /// Makes a short call with the GIL held, unless the end is closed or in use.
    #[inline(always)]
    pub fn quickly<T>(&self, call: impl FnOnce(&mut E) -> T) -> Option<T> {
        self.end.try_lock()?.as_mut().map(call)
    }

    /// Makes a call without the GIL, and gives it what is left of `timeout`.
    pub fn wait<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        call: impl FnOnce(&mut E, Option<Duration>) -> Result<T> + Send,
    ) -> PyResult<T> {
        self.wait_or_undo(py, timeout, call, |_, _| ())
    }

    /// Like [`wait`](Self::wait). If a signal handler raises, `undo` gets the call's outcome.
    pub fn wait_or_undo<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        call: impl FnOnce(&mut E, Option<Duration>) -> Result<T> + Send,
        undo: impl FnOnce(&mut E, Result<T>) + Send,
    ) -> PyResult<T> {
        py.detach(|| self.run(timeout, call, undo)).map_err(|failure| self.raise(py, failure))
    }

    /// Like [`wait_or_undo`](Self::wait_or_undo), but `None` if the time runs out.
    pub fn attempt<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        call: impl FnOnce(&mut E, Option<Duration>) -> Result<T> + Send,
        undo: impl FnOnce(&mut E, Result<T>) + Send,
    ) -> PyResult<Option<T>> {
        match py.detach(|| self.run(timeout, call, undo)) {
            Err(Failure::Busy) => Ok(None),
            Err(Failure::Library(error)) if is_wait(&error) => Ok(None),
            done => done.map(Some).map_err(|failure| self.raise(py, failure)),
        }
    }

    fn run<T>(
        &self,
        timeout: Option<Duration>,
        call: impl FnOnce(&mut E, Option<Duration>) -> Result<T>,
        undo: impl FnOnce(&mut E, Result<T>),
    ) -> Result<T, Failure> {
        self.mark_used();
        let mut signals = Signals::default();
        let locked = self.lock(timeout, || self.is_closed() || signals.have_raised());
        let (mut slot, timeout) =
            locked.map_err(|failure| signals.0.take().map_or(failure, Failure::Raised))?;
        let end = slot.as_mut().filter(|_| !self.is_closed()).ok_or(Failure::Closed)?;
        self.counts.iter().zip(end.counts()).for_each(|(kept, count)| kept.store(count, Relaxed));
        let should_stop = || self.handle_signals(&mut signals) || self.is_closed();
        let result = match (interruptible(should_stop, || call(end, timeout)), signals.0) {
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
            // The handler's `close` has returned, and a loop would take this error for its end.
            match self.leave(&mut slot) {
                Err(Failure::Library(error)) => self.report_loss(&error),
                left => left?,
            }
        }
        result
    }

    /// True if a handler has raised. The end must be locked.
    fn handle_signals(&self, signals: &mut Signals) -> bool {
        self.is_in_handler.store(threads::is_main(), Relaxed);
        let has_raised = signals.have_raised();
        self.is_in_handler.store(false, Relaxed);
        has_raised
    }

    fn is_reentered(&self) -> bool {
        self.is_in_handler.load(Relaxed) && threads::is_main()
    }

    /// Waits for this thread's turn, and gives what is left of `timeout`.
    #[inline]
    fn lock(
        &self,
        timeout: Option<Duration>,
        mut should_stop: impl FnMut() -> bool,
    ) -> Result<(MutexGuard<'_, Option<E>>, Option<Duration>), Failure> {
        if let Some(end) = self.end.try_lock() {
            return Ok((end, timeout));
        }
        // The thread that had it did not come along.
        if self.process != std::process::id() {
            return Err(Failure::Forked);
        }
        if self.is_reentered() {
            let cause = "a signal handler cannot use the end whose call it interrupted";
            return Err(Failure::Raised(PyRuntimeError::new_err(cause)));
        }
        let start = Instant::now();
        let left = || timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        loop {
            match self.end.try_lock_for(left().map_or(TURN, |left| left.min(TURN))) {
                Some(end) => return Ok((end, left())),
                None if should_stop() => return Err(Failure::Closed),
                None if left() == AT_ONCE => return Err(Failure::Busy),
                None => {}
            }
        }
    }

    #[cold]
    fn raise(&self, py: Python<'_>, failure: Failure) -> PyErr {
        let (kind, cause) = match failure {
            Failure::Library(error) => return raise(py, error),
            Failure::Raised(raised) => return raised,
            Failure::Closed => (ErrorKind::Closed, "this end is closed"),
            Failure::Busy => (ErrorKind::TimedOut, "another thread is using this end"),
            Failure::Forked => (ErrorKind::Forked, "this end belongs to the parent process"),
        };
        complain(py, kind, format_args!("{}: {cause}", self.address.redacted().escape_debug()))
    }
}
