//! Whether the code that used an end or a job ended well, as far as Python lets that be seen.
#![allow(unsafe_code)]

use std::cell::Cell;

use pyo3::exceptions::{PyGeneratorExit, PyStopIteration, PySystemExit};
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::{helpers, threads, traceback};

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Done,
    Failed,
}

/// An instruction: its code and its offset.
pub type Step = (Py<PyAny>, i64);

thread_local! {
    /// Set once an exception has ended this thread's code.
    static THREAD_OUTCOME: Cell<Option<Outcome>> = const { Cell::new(None) };
}

impl Outcome {
    pub fn failed_if(has_failed: bool) -> Self {
        if has_failed { Self::Failed } else { Self::Done }
    }

    /// Of code that ended with `error`, which is an exception or `None`.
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

    /// Of the work on a job, which two exceptions that are no failures can yet cut short.
    pub fn of_job(error: &Bound<'_, PyAny>) -> Self {
        let py = error.py();
        if error.is_instance_of::<PyGeneratorExit>() {
            // A generator is closed both when its consumer has had enough and when that has raised.
            return Self::of_consumer(py, Some(error));
        }
        if error.is_instance_of::<PySystemExit>() && Self::of(error) == Self::Done {
            let ask = || helpers::holders(py)?.call_method1("is_from_signal_handler", (error,));
            return Self::failed_if(ask().and_then(|answer| answer.is_truthy()).unwrap_or(true));
        }
        Self::of(error)
    }

    /// Of a loop over jobs whose iterator is being dropped, with `error` on its way up. `step` is
    /// the instruction that took the jobs. In doubt it has failed.
    pub fn of_loop(py: Python<'_>, error: Option<&Bound<'_, PyAny>>, step: Option<&Step>) -> Self {
        if let Some(error) = error {
            return Self::of_job(error);
        }
        let freeing = traceback::freeing(py);
        if freeing.generator {
            return Self::of_consumer(py, None);
        }
        let ask = || helpers::holders(py)?.call_method1("is_end_of_loop", (step,))?.is_truthy();
        Self::failed_if(freeing.traceback || threads::is_finalizing() || !ask().unwrap_or(false))
    }

    /// Of the consumer of a generator that is being closed. In doubt it has failed.
    fn of_consumer(py: Python<'_>, closing: Option<&Bound<'_, PyAny>>) -> Self {
        let ask = || helpers::holders(py)?.call_method1("is_consumer_raising", (closing,));
        let has_failed = threads::is_finalizing()
            || traceback::freeing(py).traceback
            || ask().and_then(|answer| answer.is_truthy()).unwrap_or(true);
        Self::failed_if(has_failed)
    }

    pub fn set_for_thread(self) {
        THREAD_OUTCOME.set(Some(self));
    }
}

/// Why an object has lost its last reference.
#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    /// The code that had it has ended, or has let go of it.
    Ended(Outcome),
    /// A function that had it raised, and the program has caught the exception. Or a generator
    /// that had it was closed, perhaps for that reason.
    Caught,
    /// The program is ending, and only its exit status will tell how.
    Exit,
}

impl Release {
    /// Of the object that is being dropped. `judge` is for an exception that is on its way up.
    pub fn now(py: Python<'_>, judge: fn(&Bound<'_, PyAny>) -> Outcome) -> Self {
        while_dropping(py, |raised| {
            if let Some(error) = raised {
                return Self::Ended(judge(error));
            }
            let freeing = traceback::freeing(py);
            if freeing.traceback {
                Self::by_traceback(py)
            } else if freeing.generator {
                Self::Caught
            } else if threads::is_finalizing() && current_frame(py).is_none() {
                Self::Exit
            } else {
                Self::Ended(Outcome::Done)
            }
        })
    }

    /// Of the job that is being dropped.
    pub fn of_job(py: Python<'_>) -> Self {
        let is_unwinding = |frame| {
            let ask = || helpers::flow(py)?.call_method1("is_unwinding", (frame,))?.is_truthy();
            ask().unwrap_or(true)
        };
        let release = Self::now(py, Outcome::of_job);
        let is_in_doubt = release == Self::Ended(Outcome::Done)
            && while_dropping(py, |_| current_frame(py).is_some_and(is_unwinding));
        if is_in_doubt { Self::Caught } else { release }
    }

    fn by_traceback(py: Python<'_>) -> Self {
        if let Some(outcome) = THREAD_OUTCOME.get() {
            return Self::Ended(outcome);
        }
        let is_uncaught = !threads::is_finalizing() && is_past_program(py);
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

/// Runs the part of a drop that uses Python, and shows it the exception that is on its way up.
pub fn while_dropping<T>(py: Python<'_>, run: impl FnOnce(Option<&Bound<'_, PyAny>>) -> T) -> T {
    threads::allow_exit();
    let raised = PyErr::take(py);
    // Only this way of getting the exception gives it its traceback so far.
    let error = raised.as_ref().map(|raised| raised.clone_ref(py).into_value(py).into_bound(py));
    // An iterator that ends raises this too, but only a failure gets as far as a Python frame.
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

/// The frame of the Python code that this thread is running.
pub fn current_frame(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    // SAFETY: the thread is attached, and the call gives a borrowed frame or null.
    unsafe { Bound::from_borrowed_ptr_or_opt(py, pyo3::ffi::PyEval_GetFrame().cast()) }
}

/// Whether this thread has left the program's own code for good.
fn is_past_program(py: Python<'_>) -> bool {
    let is_bootstrap = |frame: Bound<'_, PyAny>| {
        frame.getattr("f_code")?.getattr("co_qualname")?.eq("BaseProcess._bootstrap")
    };
    current_frame(py).is_none_or(|frame| is_bootstrap(frame).unwrap_or(false))
}
