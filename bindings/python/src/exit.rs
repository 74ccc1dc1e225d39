//! Closes or aborts what is still open when the process exits, by its exit status.
//!
//! The status is known only after the interpreter has gone, so nothing that runs then uses Python.
//! `nearwire._endings` reports the endings that the C library does not see.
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

use crate::message::Message;
use crate::outcome::Outcome;
use crate::{helpers, threads};

/// How long an exit may be held up before a sender that waits for its status is closed. A thread
/// or an `atexit` function may be waiting for that very close.
const STATUS_WAIT: Duration = Duration::from_secs(2);

/// An end that may be open when the process exits.
pub trait OpenEnd: Send + Sync {
    /// Decides how this end leaves, unless that is decided, and makes a blocked call return.
    fn stop(&self, outcome: Outcome);

    /// Lets go of an end that has been stopped, and reports what that loses.
    fn finish(&self);

    /// Makes this end abort if it was last used by `thread`, and no other goes on to use it.
    fn fail_with(&self, thread: u64);

    /// Whether this end takes messages from its own process.
    fn is_local_source(&self) -> bool;
}

#[derive(Default)]
struct Remains {
    /// By their numbers, and so in the order in which they were opened.
    ends: BTreeMap<u64, Arc<dyn OpenEnd>>,
    /// Each settles a job.
    jobs: Vec<Box<dyn FnOnce(Outcome) + Send>>,
    /// Whether the program was interrupted, which its exit status may not show.
    is_interrupted: bool,
    /// Whether a signal handler may have ended the program, with work on its jobs unfinished.
    keeps_jobs: bool,
    /// Whether a close has failed with nobody to raise to.
    has_lost: bool,
}

fn remains() -> MutexGuard<'static, Remains> {
    static REMAINS: PerProcess<Mutex<Remains>> = PerProcess::new();
    REMAINS.get().lock()
}

fn open_ends() -> Vec<Arc<dyn OpenEnd>> {
    remains().ends.values().cloned().collect()
}

pub fn add_end(number: u64, end: Arc<dyn OpenEnd>) {
    remains().ends.insert(number, end);
}

pub fn remove_end(number: u64) {
    let removed = remains().ends.remove(&number);
    // An end's drop can wait, so it comes after the lock's.
    drop(removed);
}

/// Leaves an end that the program has dropped to be finished by the exit status.
pub fn defer_end(end: Arc<dyn OpenEnd>) {
    if threads::is_finalizing() {
        return;
    }
    // Without this thread the end is still finished, unless the exit waits for that.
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
    remains().jobs.push(Box::new(settle));
}

/// Reports a close that failed with nobody to raise to. The exit status will not be 0.
pub fn report_loss(error: &nearwire::Error) {
    remains().has_lost = true;
    let _ = std::io::stderr().write_all(format!("nearwire: {error}\n").as_bytes());
}

/// Finishes all that remains, and gives the status to exit with.
fn finish(status: c_int) -> c_int {
    let outcome = Outcome::failed_if(status != 0 || remains().is_interrupted);
    let jobs = std::mem::take(&mut remains().jobs);
    let of_jobs = if remains().keeps_jobs { Outcome::Failed } else { outcome };
    jobs.into_iter().for_each(|settle| settle(of_jobs));

    let mut ends = open_ends();
    ends.iter().for_each(|end| end.stop(outcome));
    // A sender would wait in vain for a receiver of this process to make room.
    ends.sort_by_cached_key(|end| !end.is_local_source());
    ends.iter().for_each(|end| end.finish());
    if status == 0 && remains().has_lost { 1 } else { status }
}

/// Runs after the interpreter has gone. Python then ends an interrupted program with SIGINT, and
/// so without the C library's `exit`.
extern "C" fn after_interpreter() {
    if remains().is_interrupted || cfg!(not(target_env = "gnu")) {
        finish(0);
    }
}

/// Only glibc shows the exit status to a handler.
#[cfg(target_env = "gnu")]
fn watch_status() {
    use std::ffi::c_void;

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }

    extern "C" fn at_exit(status: c_int, _: *mut c_void) {
        let amended = finish(status);
        if amended != status {
            // SAFETY: glibc lets a handler call `exit`. It runs the handlers that remain, and
            // ends the process with the later status.
            unsafe { libc::exit(amended) }
        }
    }

    // SAFETY: Python never unloads an extension, so the handler stays.
    unsafe { on_exit(at_exit, std::ptr::null_mut()) };
}

pub fn install(_attached: Python<'_>) {
    // SAFETY: the handler does not use Python, which never unloads an extension.
    unsafe { pyo3::ffi::Py_AtExit(Some(after_interpreter)) };
    #[cfg(target_env = "gnu")]
    watch_status();
}

/// Like `os._exit`, but it first finishes all that remains. It keeps the GIL, so that no daemon
/// thread gets to complain of its closed end.
#[pyfunction]
pub fn _finish_and_exit(status: c_int) {
    let status = finish(status);
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

/// Makes the exit a failure, whatever its status.
#[pyfunction]
pub fn _set_interrupted() {
    remains().is_interrupted = true;
}

/// Makes the jobs that are left at the exit stay in their queues, whatever its status.
#[pyfunction]
pub fn _keep_jobs_at_exit() {
    remains().keeps_jobs = true;
}

/// Leaves a job that the program still has to be settled by the exit status.
#[pyfunction]
pub fn _settle_at_exit(job: Py<Message>) {
    defer_job(move |outcome| job.get().settle_at_exit(outcome));
}

/// Has the program looked at once, before its first job, for what `nearwire._endings` needs.
pub fn prepare_for_jobs(py: Python<'_>) -> PyResult<()> {
    static IS_PREPARED: AtomicBool = AtomicBool::new(false);
    if !IS_PREPARED.load(Relaxed) {
        helpers::signals(py)?.getattr("program")?.call_method0("watch")?;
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
