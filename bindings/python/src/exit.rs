//! Closes or aborts what is still open when the process exits, by its exit status.
//!
//! The status is known only after the interpreter has gone, so nothing that runs then uses Python.
//! `nearwire._exit_hooks` reports the endings that the C library does not see.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nearwire::embed::PerProcess;
use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::interpreter::{modules, threads};
use crate::outcome::Outcome;

/// How long an exit may be held up before a sender that waits for its status is closed. A thread
/// or an `atexit` function may be waiting for that very close.
const STATUS_WAIT: Duration = Duration::from_secs(2);

/// An end that may be open when the process exits.
pub trait OpenEnd: Send + Sync {
    /// Decides whether this end closes or aborts, unless that is decided already, and makes a
    /// blocked call return.
    fn stop(&self, outcome: Outcome);

    /// Closes or aborts an end that has been stopped, and reports what that loses.
    fn finish(&self);

    /// Settles the jobs that `recv_into` has copied, by the outcome of the program.
    fn settle_copied(&self, outcome: Outcome);

    /// Makes this end abort if it was last used by `thread`, and no other goes on to use it. A job
    /// that `thread` has copied from it stays in its queue.
    fn fail_with(&self, thread: u64);

    /// Whether this end takes messages from its own process.
    fn is_local_source(&self) -> bool;
}

/// What is left for the exit to do, and what it must know.
#[derive(Default)]
struct Pending {
    /// By their numbers, and so in the order in which they were opened.
    ends: BTreeMap<u64, Arc<dyn OpenEnd>>,
    /// Each settles one job by the outcome of the program.
    jobs: Vec<Box<dyn FnOnce(Outcome) + Send>>,
    /// Whether the program has failed in a way that no exit status may show, as by Ctrl-C.
    has_failed: bool,
    /// Whether a signal handler may have ended the program, with work on its jobs unfinished.
    keeps_jobs: bool,
    /// Whether a close has failed where no exception could be raised.
    has_lost: bool,
}

fn pending() -> MutexGuard<'static, Pending> {
    static PENDING: PerProcess<Mutex<Pending>> = PerProcess::new();
    PENDING.get().lock()
}

fn open_ends() -> Vec<Arc<dyn OpenEnd>> {
    pending().ends.values().cloned().collect()
}

pub fn add_end(number: u64, end: Arc<dyn OpenEnd>) {
    pending().ends.insert(number, end);
}

pub fn remove_end(number: u64) {
    let removed = pending().ends.remove(&number);
    // Dropping an end can wait, so that is done only now that the lock is released.
    drop(removed);
}

/// Leaves an end that the program has dropped to be finished by the exit status.
pub fn defer_end(end: Arc<dyn OpenEnd>) {
    if threads::is_finalizing() {
        return;
    }
    // If the thread cannot start, the exit still finishes the end. Only a program that waits for
    // this very close before it exits would then hang.
    let _ = std::thread::Builder::new().name("nearwire-exit".into()).spawn(move || {
        std::thread::sleep(STATUS_WAIT);
        if !threads::is_finalizing() {
            end.stop(Outcome::Done);
            end.finish();
        }
    });
}

/// Leaves a job that the program has dropped to be settled by the exit status.
pub fn defer_job(settle: impl FnOnce(Outcome) + Send + 'static) {
    pending().jobs.push(Box::new(settle));
}

/// Reports a close that failed where no exception can be raised. The exit status will not be 0.
pub fn report_loss(error: &nearwire::Error) {
    pending().has_lost = true;
    let _ = std::io::stderr().write_all(format!("nearwire: {error}\n").as_bytes());
}

/// Finishes all that remains, and gives the status to exit with.
fn finish(status: c_int) -> c_int {
    let outcome = Outcome::failed_if(status != 0 || pending().has_failed);
    let jobs = std::mem::take(&mut pending().jobs);
    let job_outcome = if pending().keeps_jobs { Outcome::Failed } else { outcome };
    jobs.into_iter().for_each(|settle| settle(job_outcome));

    let mut ends = open_ends();
    ends.iter().for_each(|end| end.settle_copied(job_outcome));
    ends.iter().for_each(|end| end.stop(outcome));
    // Receivers whose senders are in this process go first. Otherwise those senders would wait in
    // vain for them to make room.
    ends.sort_by_cached_key(|end| !end.is_local_source());
    ends.iter().for_each(|end| end.finish());
    if status == 0 && pending().has_lost { 1 } else { status }
}

/// Runs after the interpreter has gone, and finishes in the two cases in which the handler for the
/// exit status will not run: Python ends an interrupted program with SIGINT and not with `exit`,
/// and only glibc has such handlers.
extern "C" fn after_interpreter() {
    if pending().has_failed {
        finish(0);
    } else if !_sees_exit_status() && finish(0) != 0 {
        nearwire_sys::exit::fail_at_exit();
    }
}

pub fn install(_attached: Python<'_>) {
    // SAFETY: the handler does not use Python, which never unloads an extension.
    unsafe { pyo3::ffi::Py_AtExit(Some(after_interpreter)) };
    #[cfg(target_env = "gnu")]
    nearwire_sys::exit::on_exit(finish);
}

/// Like `os._exit`, but it first finishes all that remains. It keeps the GIL, so that no daemon
/// thread runs on and prints an error about its closed end.
#[pyfunction]
pub fn _finish_and_exit(status: c_int) {
    nearwire_sys::exit::exit_now(finish(status))
}

/// Makes the exit a failure, whatever its status.
#[pyfunction]
pub fn _set_failed() {
    pending().has_failed = true;
}

/// Whether the C library shows the exit status. If not, `nearwire._exit_hooks` reports each failure.
#[pyfunction]
pub fn _sees_exit_status() -> bool {
    cfg!(target_env = "gnu")
}

/// Makes Python forget what it has cached of a class whose attributes were changed directly.
#[pyfunction]
pub fn _note_changed_class(kind: &Bound<'_, PyType>) {
    // SAFETY: the pointer is that of a live class, and this thread has the GIL.
    unsafe { pyo3::ffi::PyType_Modified(kind.as_type_ptr()) }
}

/// Makes the jobs that are left at the exit stay in their queues, whatever its status.
#[pyfunction]
pub fn _keep_jobs_at_exit() {
    pending().keeps_jobs = true;
}

/// Before the program's first job, has `nearwire._signals` note its signal handlers.
pub fn prepare_for_jobs(py: Python<'_>) -> PyResult<()> {
    static IS_PREPARED: AtomicBool = AtomicBool::new(false);
    if !IS_PREPARED.load(Relaxed) {
        modules::signals(py)?.getattr("program")?.call_method0("watch")?;
        IS_PREPARED.store(true, Relaxed);
    }
    Ok(())
}

/// Reports the exception that is ending this thread.
#[pyfunction]
pub fn _end_thread(error: &Bound<'_, PyAny>) {
    let outcome = Outcome::of(error);
    outcome.set_for_thread();
    if outcome == Outcome::Failed {
        open_ends().iter().for_each(|end| end.fail_with(threads::current()));
    }
}
