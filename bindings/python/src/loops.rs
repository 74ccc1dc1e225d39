//! The iterator of a `for` loop over jobs or requests.
//!
//! Python drops a loop's iterator as the loop ends, and while an exception that ends it is still
//! on its way up. So this is where `break` can be told from a handler that raised.
#![allow(unsafe_code)]

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::message::Message;
use crate::outcome::{Outcome, Step, current_frame, while_dropping};
use crate::sources::{Receiver, Server};
use crate::{helpers, threads, traceback};

/// The end that a loop takes from.
pub enum Looped {
    Jobs(Py<Receiver>),
    Requests(Py<Server>),
}

#[derive(Default)]
struct Progress {
    /// What the loop's body is working on.
    in_hand: Option<Py<PyAny>>,
    /// The instruction that first asked for an item, which shows the loop's variable.
    instruction: Option<Step>,
}

#[pyclass(frozen, name = "_Loop", module = "nearwire._native")]
pub struct Loop {
    /// None under `nearwire.aio`, which takes the items itself.
    end: Option<Looped>,
    /// The lock is never held across a call into Python, which dropping an object can be.
    progress: Mutex<Progress>,
}

#[pymethods]
impl Loop {
    #[new]
    fn without_end() -> Self {
        Self { end: None, progress: Mutex::default() }
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        self.release();
        let item = match &self.end {
            None => None,
            Some(Looped::Jobs(rx)) => {
                rx.get().next_of_loop(py)?.map(|job| Py::new(py, job).map(Py::into_any))
            }
            Some(Looped::Requests(server)) => {
                server.get().__next__(py)?.map(|request| Py::new(py, request).map(Py::into_any))
            }
        };
        let Some(item) = item.transpose()? else { return Ok(None) };
        if self.progress.lock().instruction.is_none()
            && let Some(frame) = current_frame(py)
        {
            self.start_in(&frame)?;
        }
        self.hold(item.clone_ref(py));
        Ok(Some(item))
    }

    /// Notes the instruction of the loop's frame that asks for each item.
    fn start_in(&self, frame: &Bound<'_, PyAny>) -> PyResult<()> {
        let instruction = (frame.getattr("f_code")?.unbind(), frame.getattr("f_lasti")?.extract()?);
        let earlier = self.progress.lock().instruction.replace(instruction);
        drop(earlier);
        Ok(())
    }

    /// Notes that the loop's body begins to work on `item`.
    fn hold(&self, item: Py<PyAny>) {
        let earlier = self.progress.lock().in_hand.replace(item);
        drop(earlier);
    }

    /// Notes that the loop's body has ended well.
    fn release(&self) {
        let finished = self.progress.lock().in_hand.take();
        drop(finished);
    }
}

impl Loop {
    pub fn new(end: Looped) -> Self {
        Self { end: Some(end), progress: Mutex::default() }
    }

    /// Settles the item in hand of a loop that `error` is leaving, or else `break` or `return`.
    fn end(&mut self, py: Python<'_>, error: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let Progress { in_hand, instruction } = std::mem::take(self.progress.get_mut());
        let Some(in_hand) = in_hand.map(|item| item.into_bound(py)) else { return Ok(()) };
        let outcome = Outcome::of_loop(py, error, instruction.as_ref());
        // In a generator that is being closed, the loop's variable may have gone first. A plain
        // drop would then leave a finished job in doubt.
        let is_in_generator = traceback::freeing(py).generator;
        let job = in_hand.cast::<Message>().ok();
        // SAFETY: the object is alive, and the thread is attached.
        let is_last_holder = unsafe { pyo3::ffi::Py_REFCNT(in_hand.as_ptr()) } == 1;
        if let Some(job) =
            job.filter(|_| outcome == Outcome::Failed || is_last_holder && is_in_generator)
        {
            // A job that cannot be settled stays in its queue all the same.
            let _ = job.get().settle(outcome);
            return Ok(());
        }
        let is_job = job.is_some();
        let source: u64 = in_hand.getattr("_unsettled_source")?.extract()?;
        // This reference must not look like a holder.
        drop(in_hand);
        if source == 0 || threads::is_finalizing() {
            return Ok(());
        }
        // After `break`, a job is done, but a request may yet be answered.
        if is_job {
            helpers::holders(py)?.call_method1("settle_break", (source, instruction, error))?;
        } else if let (Outcome::Failed, Some(error)) = (outcome, error) {
            helpers::holders(py)?.call_method1("settle_failure", (source, error))?;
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
