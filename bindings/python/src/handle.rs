//! An end that Python threads share. Its waits release the GIL, and end at a signal or a close.

use std::any::TypeId;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use nearwire::embed::{interruptible, without_waiting};
use nearwire::{Address, ErrorKind, Result, Scheme};
use parking_lot::{Mutex, MutexGuard};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::error::{complain, raise};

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

/// Runs Python's signal handlers from inside a wait, and keeps what one of them raises.
#[derive(Default)]
struct Signals(Option<PyErr>);

impl Signals {
    fn have_raised(&mut self) -> bool {
        if self.0.is_none() && is_main_thread() {
            self.0 = Python::try_attach(|py| py.check_signals().err()).flatten();
        }
        self.0.is_some()
    }
}

/// Only this thread runs signal handlers, so no other needs the GIL while it waits.
fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Makes a call that needs no handle. What it gives is dropped if a signal handler raises.
pub fn blocking<T: Send>(py: Python<'_>, call: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let mut signals = Signals::default();
    let result = py.detach(|| interruptible(|| signals.have_raised(), call));
    signals.0.map_or_else(|| result.map_err(|error| raise(py, error)), Err)
}

pub trait End: Send + 'static {
    fn address(&self) -> &Address;

    /// Numbers that can be read while another thread waits in the end.
    fn counts(&self) -> [u64; 2] {
        [0; 2]
    }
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
    is_closed: AtomicBool,
    /// Whether the main thread has `end`, and is running signal handlers.
    is_in_handler: AtomicBool,
    counts: [AtomicU64; 2],
    descriptor: OnceLock<RawFd>,
    process: u32,
    pub address: Address,
}

impl<E: End> Handle<E> {
    pub fn new(end: E) -> Self {
        Self {
            is_closed: false.into(),
            is_in_handler: false.into(),
            counts: end.counts().map(AtomicU64::new),
            descriptor: OnceLock::new(),
            process: std::process::id(),
            address: end.address().clone(),
            end: Mutex::new(Some(end)),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    pub fn is_memory(&self) -> bool {
        self.address.scheme() == Scheme::Shm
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

    /// Like [`wait_or_undo`](Self::wait_or_undo) with no time to wait. `None` if it would have to.
    pub fn attempt<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut E) -> Result<T> + Send,
        undo: impl FnOnce(&mut E, Result<T>) + Send,
    ) -> PyResult<Option<T>> {
        match py.detach(|| self.run(AT_ONCE, |end, _| call(end), undo)) {
            Err(Failure::Busy) => Ok(None),
            Err(Failure::Library(error)) if crate::error::is_wait(&error) => Ok(None),
            done => done.map(Some).map_err(|failure| self.raise(py, failure)),
        }
    }

    /// Ends a call that another thread is in, and returns once the end has gone. Unless it
    /// `lingers`, it gives up what a peer has yet to take.
    pub fn close(&self, py: Python<'_>, lingers: bool) -> PyResult<()> {
        self.is_closed.store(true, Relaxed);
        // The call that this signal handler interrupted drops the end.
        if self.is_reentered() {
            return Ok(());
        }
        let mut signals = Signals::default();
        py.detach(|| {
            if let Ok((mut end, _)) = self.lock(None, || signals.have_raised()) {
                self.discard(&mut end, lingers, &mut signals);
            }
        });
        signals.0.map_or(Ok(()), Err)
    }

    /// Takes the end out, which leaves the handle closed.
    pub fn detach(&self, py: Python<'_>) -> PyResult<E> {
        let taken = py.detach(|| {
            let end = self.lock(AT_ONCE, || false)?.0.take().ok_or(Failure::Closed)?;
            self.is_closed.store(true, Relaxed);
            Ok(end)
        });
        taken.map_err(|failure| self.raise(py, failure))
    }

    fn run<T>(
        &self,
        timeout: Option<Duration>,
        call: impl FnOnce(&mut E, Option<Duration>) -> Result<T>,
        undo: impl FnOnce(&mut E, Result<T>),
    ) -> Result<T, Failure> {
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
            // A sender would otherwise go on waiting for the room that its call did not get.
            let lingers = result.is_ok() || TypeId::of::<E>() != TypeId::of::<nearwire::Sender>();
            let mut signals = Signals::default();
            self.discard(&mut slot, lingers, &mut signals);
            return signals.0.map_or(result, |raised| Err(Failure::Raised(raised)));
        }
        result
    }

    fn discard(&self, end: &mut Option<E>, lingers: bool, signals: &mut Signals) {
        match lingers {
            true => interruptible(|| self.handle_signals(signals), || *end = None),
            false => without_waiting(|| *end = None),
        }
    }

    /// True if a handler has raised. The end must be locked.
    fn handle_signals(&self, signals: &mut Signals) -> bool {
        self.is_in_handler.store(is_main_thread(), Relaxed);
        let has_raised = signals.have_raised();
        self.is_in_handler.store(false, Relaxed);
        has_raised
    }

    fn is_reentered(&self) -> bool {
        self.is_in_handler.load(Relaxed) && is_main_thread()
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

impl<E: End> Drop for Handle<E> {
    fn drop(&mut self) {
        // Only a fork leaves it locked, and then the end may be in the middle of a change.
        let is_whole = !self.end.is_locked();
        let mut end = self.end.get_mut().take();
        if !is_whole {
            std::mem::forget(end);
        } else if end.is_some() {
            // Closing may wait for the peer, which can be another thread of this process.
            Python::try_attach(|py| py.detach(|| end = None));
        }
    }
}
