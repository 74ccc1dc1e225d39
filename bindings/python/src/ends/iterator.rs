//! The iterator of a `for` loop over jobs or requests.
//!
//! Python drops a loop's iterator as the loop ends, while an exception that ends it is still
//! propagating. So this is where a `break` can be told from a handler that raised.
#![allow(unsafe_code)]

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::receiving::{Receiver, Server};
use super::settling;
use crate::interpreter::frames::{self, Instruction};
use crate::interpreter::{modules, native_stack, threads};
use crate::messages::message::Message;
use crate::outcome::{Outcome, while_dropping};
use crate::{error, exit};

/// The end that a loop takes from.
enum LoopSource {
    Jobs(Py<Receiver>),
    Requests(Py<Server>),
}

#[derive(Default)]
struct Progress {
    /// What the loop's body is working on.
    current: Option<Py<PyAny>>,
    /// The instruction that first asked for an item. The store after it names the loop's variable.
    instruction: Option<Instruction>,
}

#[pyclass(frozen, name = "_Loop", module = "nearwire._native")]
pub struct Loop {
    /// `None` under `nearwire.aio`, which takes the items itself.
    source: Option<LoopSource>,
    /// Dropping a Python object can run any Python code, so what is taken out of here is dropped
    /// only after the lock has been released.
    progress: Mutex<Progress>,
}

#[pymethods]
impl Receiver {
    fn __iter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        if !this.get().0.needs_settling {
            return Ok(this.into_any());
        }
        let py = this.py();
        Loop::over(LoopSource::Jobs(this.unbind())).into_bound_py_any(py)
    }
}

#[pymethods]
impl Server {
    fn __iter__(this: Py<Self>) -> Loop {
        Loop::over(LoopSource::Requests(this))
    }
}

/// The next job, or `None` at a clean close. Unlike `recv`, it does not look for a loop around its
/// caller, because the iterator sees for itself how each iteration ends.
fn next_job(py: Python<'_>, rx: &Receiver) -> PyResult<Option<Message>> {
    exit::prepare_for_jobs(py)?;
    match settling::take(py, &rx.0, None) {
        Err(error) if error::is_closed(py, &error) => Ok(None),
        taken => Ok(Some(Message::taken(taken?, &rx.0))),
    }
}

#[pymethods]
impl Loop {
    #[new]
    fn without_source() -> Self {
        Self { source: None, progress: Mutex::default() }
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        self.release();
        let item = match &self.source {
            None => None,
            Some(LoopSource::Jobs(rx)) => next_job(py, rx.get())?.map(|job| job.into_py_any(py)),
            Some(LoopSource::Requests(server)) => {
                server.get().__next__(py)?.map(|request| request.into_py_any(py))
            }
        };
        let Some(item) = item.transpose()? else { return Ok(None) };
        if self.progress.lock().instruction.is_none()
            && let Some(frame) = frames::current(py)
        {
            self.start_in(&frame)?;
        }
        self.hold(item.clone_ref(py));
        Ok(Some(item))
    }

    /// Notes the instruction of the loop's frame that asks for each item.
    fn start_in(&self, frame: &Bound<'_, PyAny>) -> PyResult<()> {
        let instruction = (frames::code(frame)?.unbind(), frames::offset(frame)?);
        let replaced = self.progress.lock().instruction.replace(instruction);
        drop(replaced);
        Ok(())
    }

    /// Notes that the loop's body begins to work on `item`.
    fn hold(&self, item: Py<PyAny>) {
        let replaced = self.progress.lock().current.replace(item);
        drop(replaced);
    }

    /// Notes that the loop's body has ended well.
    fn release(&self) {
        let finished = self.progress.lock().current.take();
        drop(finished);
    }
}

impl Loop {
    fn over(source: LoopSource) -> Self {
        Self { source: Some(source), progress: Mutex::default() }
    }

    /// Settles the current item of a loop that ends early: by `error`, or by `break` or `return`.
    fn end(&mut self, py: Python<'_>, error: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let Progress { current, instruction } = std::mem::take(self.progress.get_mut());
        let Some(current) = current.map(|item| item.into_bound(py)) else { return Ok(()) };
        let outcome = Outcome::of_loop(py, error, instruction.as_ref());

        // In a generator that is being closed, the loop's variable may have been cleared first. A
        // plain drop of this last reference would then leave a finished job in doubt.
        let is_in_generator = native_stack::freeing(py).generator;
        // SAFETY: the object is alive, and the thread is attached.
        let is_last_reference = unsafe { pyo3::ffi::Py_REFCNT(current.as_ptr()) } == 1;
        let settles_now = outcome == Outcome::Failed || is_last_reference && is_in_generator;
        if settles_now && let Ok(job) = current.cast::<Message>() {
            // A job that cannot be settled stays in its queue all the same.
            let _ = job.get().settle(outcome);
            return Ok(());
        }

        let is_job = current.is_instance_of::<Message>();
        let source: u64 = current.getattr("_unsettled_source")?.extract()?;
        // `nearwire._settling` counts references, and would take this one for the program's.
        drop(current);
        if source == 0 || threads::is_finalizing() {
            return Ok(());
        }
        // After `break`, a job is done, but a request may yet be answered.
        if is_job {
            modules::settling(py)?.call_method1("settle_break", (source, instruction, error))?;
        } else if let (Outcome::Failed, Some(error)) = (outcome, error) {
            modules::settling(py)?.call_method1("settle_failure", (source, error))?;
        }
        Ok(())
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            while_dropping(py, |error| {
                self.end(py, error).unwrap_or_else(|failure| failure.write_unraisable(py, None));
            });
        });
    }
}
