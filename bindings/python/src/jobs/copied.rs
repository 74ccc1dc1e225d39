//! Holds the jobs that `recv_into` has copied or `recv_object` has unpickled, for which the program has no `Message`.
//!
//! Such a job belongs to the thread or the task that received it. It is done when that comes back
//! for the next, or closes the receiver in the normal course of things. The library would finish it
//! at anybody's receive and at any close, since it sees neither tasks nor exceptions.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use nearwire::ErrorKind;
use parking_lot::Mutex;
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;

use super::caught_loops::{self, Iteration};
use crate::error::OrRaise;
use crate::exit;
use crate::interpreter::{frames, modules, native_stack, threads};
use crate::outcome::{DropReason, Outcome, while_dropping};

/// The task of a job that was received outside `nearwire.aio`, or that its task has let go of.
pub const NO_TASK: u64 = 0;

thread_local! {
    /// A weak reference to this shows other threads whether this one has ended.
    static LIFE: Arc<()> = Arc::new(());
}

/// A job that stays in its queue if it is dropped.
struct CopiedJob {
    job: nearwire::Message,
    thread: u64,
    thread_life: Weak<()>,
    /// The `id` of the asyncio task that is working on it.
    task: AtomicU64,
    iteration: Option<Iteration>,
}

impl CopiedJob {
    /// Whether a thread other than the calling one, or a task, may still be working on it.
    fn is_in_other_hands(&self) -> bool {
        let is_with_thread =
            self.thread != threads::current() && self.thread_life.strong_count() > 0;
        is_with_thread || self.task.load(Relaxed) != NO_TASK
    }

    /// For a receiver that is ending. A job in doubt stays.
    fn settle(&self, outcome: Outcome) -> nearwire::Result<()> {
        let is_cut_short = self.iteration.as_ref().is_some_and(Iteration::is_unfinished);
        if outcome == Outcome::Failed || is_cut_short || self.is_in_other_hands() {
            return Ok(());
        }
        match self.job.ack() {
            // In a forked child the job is the parent's to settle.
            Err(error) if error.kind() == ErrorKind::Forked => Ok(()),
            acked => acked,
        }
    }
}

impl Drop for CopiedJob {
    fn drop(&mut self) {
        // This does nothing after an `ack`. If it fails, the job stays all the same.
        let _ = self.job.nack();
    }
}

/// The unsettled jobs that one receiver has copied. The lock is never held across a call into Python
/// or into a queue. Until the exit it is taken only with the GIL, so a fork cannot leave it held.
#[derive(Default)]
pub struct CopiedJobs(Mutex<Vec<Arc<CopiedJob>>>);

impl CopiedJobs {
    /// Holds a job that has just been copied.
    pub fn hold(
        &self,
        py: Python<'_>,
        job: nearwire::Message,
        task: u64,
    ) -> PyResult<FailureWatch> {
        let thread_life = LIFE.try_with(Arc::downgrade).unwrap_or_default();
        let (thread, task) = (threads::current(), task.into());
        // After an error below the program never gets the job, and dropping this keeps it.
        let mut copied = CopiedJob { job, thread, thread_life, task, iteration: None };
        exit::prepare_for_jobs(py)?;
        copied.iteration = caught_loops::next_iteration(py)?;

        let copied = Arc::new(copied);
        let watch = FailureWatch::on(&copied);
        self.0.lock().push(copied);
        Ok(watch)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    fn remove_if(&self, is_removed: impl Fn(&CopiedJob) -> bool) -> Vec<Arc<CopiedJob>> {
        self.0.lock().extract_if(.., |job| is_removed(job)).collect()
    }

    /// Finishes the job of a caller that is back at a receive or a wait.
    pub fn finish(&self, py: Python<'_>) {
        let finished = self.remove_if(|job| !job.is_in_other_hands());
        if !finished.is_empty() {
            // The worst that a failure can cause is a job that comes again.
            py.detach(|| finished.into_iter().for_each(|copied| drop(copied.job.ack())));
        }
    }

    /// Leaves every job in its queue.
    pub fn keep_all(&self) {
        drop(self.remove_if(|_| true));
    }

    /// Leaves in its queue the job of a thread that an exception has ended.
    pub fn fail_thread(&self, thread: u64) {
        drop(self.remove_if(|job| job.thread == thread));
    }

    /// Notes that a task has finished with its job, which the next receive or a close then settles.
    pub fn release_task(&self, task: u64, outcome: Outcome) {
        if outcome == Outcome::Failed {
            return drop(self.remove_if(|job| job.task.load(Relaxed) == task));
        }
        for job in self.0.lock().iter().filter(|job| job.task.load(Relaxed) == task) {
            job.task.store(NO_TASK, Relaxed);
        }
    }

    /// Settles every job, for a receiver whose user has ended with `outcome`. It uses no Python.
    pub fn settle(&self, outcome: Outcome) -> nearwire::Result<()> {
        self.remove_if(|_| true).iter().try_for_each(|job| job.settle(outcome))
    }

    /// Settles every job at the end of a `with` block. `error` is what leaves it, or `None`.
    pub fn leave_block(&self, error: &Bound<'_, PyAny>) -> PyResult<()> {
        if self.is_empty() {
            return Ok(());
        }
        let outcome = Outcome::of_job(error);
        if outcome == Outcome::Done && error.is_instance_of::<PySystemExit>() {
            caught_loops::end_iteration_by_exit(error)?;
        }
        let (py, jobs) = (error.py(), self.remove_if(|_| true));
        py.detach(|| jobs.into_iter().try_for_each(|job| job.settle(outcome))).or_raise(py)
    }

    /// Settles every job before a call of `close`, which may be cleaning up after a failure.
    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_empty() || threads::is_finalizing() {
            return Ok(());
        }
        if modules::settling(py)?.call_method0("is_in_signal_handler")?.is_truthy()? {
            return Ok(());
        }
        self.leave_block(&py.import("sys")?.call_method0("exception")?)
    }

    /// Settles every job by why the receiver has lost its last reference.
    pub fn drop_receiver(&self, py: Python<'_>) {
        if self.is_empty() {
            return;
        }
        match DropReason::find_for_job(py) {
            DropReason::Ended(outcome) => drop(self.settle(outcome)),
            DropReason::Caught => self.keep_all(),
            DropReason::Exit => {
                for job in self.remove_if(|_| true) {
                    exit::defer_job(move |outcome| drop(job.settle(outcome)));
                }
            }
        }
    }
}

/// Stands in for the `Message` that `recv` gives: in a job's length, or in the frame that has
/// received an object. If an exception leaves the function that holds it, that frees it too, and
/// the job stays.
#[pyclass(frozen, name = "_FailureWatch", module = "nearwire._native")]
pub struct FailureWatch {
    job: Weak<CopiedJob>,
    /// Whether the frame object holds it, and not one of the function's variables.
    is_in_frame: AtomicBool,
}

impl FailureWatch {
    fn on(job: &Arc<CopiedJob>) -> Self {
        Self { job: Arc::downgrade(job), is_in_frame: false.into() }
    }

    /// Gives the watch to the frame of the Python code that is running.
    pub fn put_in_frame(self, py: Python<'_>) -> PyResult<()> {
        modules::settling(py)?.call_method1("watch_frame", (frames::current(py), self)).map(drop)
    }
}

#[pymethods]
impl FailureWatch {
    /// Whether its job is still held.
    #[getter]
    fn has_job(&self) -> bool {
        self.job.strong_count() > 0
    }

    /// Notes that a frame holds it.
    fn enter_frame(&self) {
        self.is_in_frame.store(true, Relaxed);
    }
}

impl Drop for FailureWatch {
    fn drop(&mut self) {
        let Some(copied) = self.job.upgrade() else { return };
        Python::try_attach(|py| {
            if self.is_in_frame.load(Relaxed) && !native_stack::is_freeing_traceback(py) {
                if copied.thread == threads::current() && !threads::is_finalizing() {
                    // The function may have returned the object, for its caller to work on.
                    while_dropping(py, |_| drop(Self::on(&copied).put_in_frame(py)));
                }
                return;
            }
            let reason = DropReason::find_for_job(py);
            if matches!(reason, DropReason::Caught | DropReason::Ended(Outcome::Failed)) {
                // A job that cannot be settled stays in its queue all the same.
                let _ = copied.job.nack();
            }
        });
    }
}
