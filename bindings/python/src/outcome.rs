//! Whether the code that used an end or a job ended well, as far as Python lets that be seen.

use std::cell::Cell;

use pyo3::exceptions::{PyGeneratorExit, PyStopIteration, PySystemExit};
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::interpreter::frames::{self, Instruction};
use crate::interpreter::{modules, native_stack, threads};

/// `Done` closes a sender and acknowledges a job. `Failed` aborts the one and keeps the other.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Done,
    Failed,
}

thread_local! {
    /// Set once an exception has ended this thread's code.
    static THREAD_OUTCOME: Cell<Option<Outcome>> = const { Cell::new(None) };
}

/// Asks `nearwire._settling` a question about `argument`. `None` if that itself fails.
fn ask<'py>(py: Python<'py>, question: &str, argument: impl IntoPyObject<'py>) -> Option<bool> {
    let answer = modules::settling(py).ok()?.call_method1(question, (argument,)).ok()?;
    answer.is_truthy().ok()
}

impl Outcome {
    pub fn failed_if(has_failed: bool) -> Self {
        if has_failed { Self::Failed } else { Self::Done }
    }

    /// The outcome of code that ended with `error`, which is an exception or `None`.
    pub fn of(error: &Bound<'_, PyAny>) -> Self {
        threads::allow_exit();
        let is_zero = |code: Bound<'_, PyAny>| {
            code.is_none() || code.is_instance_of::<PyInt>() && code.eq(0).unwrap_or(false)
        };
        let is_done = error.is_none()
            || error.is_instance_of::<PyGeneratorExit>()
            || error.is_instance_of::<PySystemExit>() && error.getattr("code").is_ok_and(is_zero);
        Self::failed_if(!is_done)
    }

    /// The outcome of the work on a job. It is stricter than [`of`](Self::of), because a
    /// `GeneratorExit` or a signal handler's `sys.exit(0)` can cut that work short.
    pub fn of_job(error: &Bound<'_, PyAny>) -> Self {
        let py = error.py();
        if error.is_instance_of::<PyGeneratorExit>() {
            return Self::of_consumer(py, Some(error));
        }
        if error.is_instance_of::<PySystemExit>() && Self::of(error) == Self::Done {
            return Self::failed_if(ask(py, "is_from_signal_handler", error) != Some(false));
        }
        Self::of(error)
    }

    /// The outcome of a loop over jobs whose iterator is being dropped. `error` is the exception
    /// that is leaving the loop, and `next` the instruction that asked for each job. In doubt the
    /// loop has failed.
    pub fn of_loop(
        py: Python<'_>,
        error: Option<&Bound<'_, PyAny>>,
        next: Option<&Instruction>,
    ) -> Self {
        if let Some(error) = error {
            return Self::of_job(error);
        }
        let freeing = native_stack::freeing(py);
        if freeing.generator {
            return Self::of_consumer(py, None);
        }
        let has_failed = freeing.traceback
            || threads::is_finalizing()
            || ask(py, "is_end_of_loop", next) != Some(true);
        Self::failed_if(has_failed)
    }

    /// The outcome of the code that consumed a generator which is being closed. Python closes one
    /// both when its consumer has had enough and when that has raised. In doubt it has failed.
    fn of_consumer(py: Python<'_>, generator_exit: Option<&Bound<'_, PyAny>>) -> Self {
        let has_failed = threads::is_finalizing()
            || native_stack::freeing(py).traceback
            || ask(py, "is_consumer_raising", generator_exit) != Some(false);
        Self::failed_if(has_failed)
    }

    pub fn set_for_thread(self) {
        THREAD_OUTCOME.set(Some(self));
    }
}

/// Why an object has lost its last reference.
#[derive(Clone, Copy, PartialEq)]
pub enum DropReason {
    /// The code that had it has ended, or has let go of it.
    Ended(Outcome),
    /// A function that had it raised, and the program has caught the exception. Or a generator
    /// that had it was closed, perhaps for that reason.
    Caught,
    /// The program is ending, and only its exit status will tell how.
    Exit,
}

impl DropReason {
    /// The reason for the drop that is under way. If an exception is propagating, `judge` gives
    /// its outcome.
    pub fn find(py: Python<'_>, judge: fn(&Bound<'_, PyAny>) -> Outcome) -> Self {
        while_dropping(py, |raised| {
            if let Some(error) = raised {
                return Self::Ended(judge(error));
            }
            let freeing = native_stack::freeing(py);
            if freeing.traceback {
                Self::of_freed_traceback(py)
            } else if freeing.generator {
                Self::Caught
            } else if threads::is_finalizing() && frames::current(py).is_none() {
                Self::Exit
            } else {
                Self::Ended(Outcome::Done)
            }
        })
    }

    /// Like [`find`](Self::find), for a job.
    pub fn find_for_job(py: Python<'_>) -> Self {
        let is_unwinding = |frame| {
            let ask = || modules::control_flow(py)?.call_method1("is_unwinding", (frame,));
            ask().and_then(|answer| answer.is_truthy()).unwrap_or(true)
        };
        let reason = Self::find(py, Outcome::of_job);
        let is_in_doubt = reason == Self::Ended(Outcome::Done)
            && while_dropping(py, |_| frames::current(py).is_some_and(is_unwinding));
        if is_in_doubt { Self::Caught } else { reason }
    }

    /// The reason for a drop that is part of freeing a traceback, whose exception is over.
    fn of_freed_traceback(py: Python<'_>) -> Self {
        if let Some(outcome) = THREAD_OUTCOME.get() {
            return Self::Ended(outcome);
        }
        let is_uncaught = !threads::is_finalizing() && has_left_program(py);
        match (is_uncaught, threads::is_main()) {
            (false, _) => Self::Caught,
            // Python frees an uncaught `SystemExit` before anything can look at its code.
            (true, true) => Self::Exit,
            (true, false) => Self::Ended(Outcome::Failed),
        }
    }
}

/// Whether `error`, which is an exception or `None`, makes the code that it ends a failure.
#[pyfunction]
pub fn _is_failure(error: &Bound<'_, PyAny>) -> bool {
    Outcome::of(error) == Outcome::Failed
}

/// Runs the part of a drop that uses Python. An exception that is propagating is put aside
/// meanwhile, and shown to `run`.
pub fn while_dropping<T>(py: Python<'_>, run: impl FnOnce(Option<&Bound<'_, PyAny>>) -> T) -> T {
    threads::allow_exit();
    let raised = PyErr::take(py);
    // Unlike `value`, `into_value` attaches the traceback to the exception.
    let error = raised.as_ref().map(|raised| raised.clone_ref(py).into_value(py).into_bound(py));
    // Every iterator ends with `StopIteration`. That is a failure only if it has passed through a
    // Python frame, which gives it a traceback.
    let error = error.filter(|error| {
        !error.is_instance_of::<PyStopIteration>()
            || error.getattr("__traceback__").is_ok_and(|traceback| !traceback.is_none())
    });
    let result = run(error.as_ref().map(Bound::as_any));
    if let Some(raised) = raised {
        raised.restore(py);
    }
    result
}

/// Whether this thread has left the program's own code for good: it runs no Python code, or only
/// the function with which `multiprocessing` starts and ends a worker.
fn has_left_program(py: Python<'_>) -> bool {
    let is_bootstrap = |frame: Bound<'_, PyAny>| {
        frames::code(&frame)?.getattr("co_qualname")?.eq("BaseProcess._bootstrap")
    };
    frames::current(py).is_none_or(|frame| is_bootstrap(frame).unwrap_or(false))
}
