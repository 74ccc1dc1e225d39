//! A received message, which from a file queue is a job that stays there until it is done.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};

use parking_lot::Mutex;
use pyo3::prelude::*;

use super::bytes_like::acts_as_bytes;
use super::decoding::decodes;
use crate::error::OrRaise;
use crate::exit;
use crate::handle::end::End;
use crate::handle::shared::Handle;
use crate::jobs::caught_loops::{self, Iteration};
use crate::jobs::rebinding;
use crate::jobs::unsettled::Unsettled;
use crate::outcome::{DropReason, Outcome, while_dropping};

/// A received message: a read-only buffer. A large one from shm:// is the shared memory itself.
///
/// `with message:` calls `ack` at the end of the block, or `nack` if an exception leaves it.
#[pyclass(frozen, module = "nearwire")]
pub struct Message {
    received: ManuallyDrop<nearwire::Message>,
    fds: Option<Box<Mutex<Vec<OwnedFd>>>>,
    unsettled: Unsettled,
    /// Set for a job from a loop of receives whose own function can catch its failure.
    iteration: Option<Iteration>,
}

impl From<nearwire::Message> for Message {
    #[inline]
    fn from(mut received: nearwire::Message) -> Self {
        let fds = received.take_fds();
        Self {
            received: ManuallyDrop::new(received),
            fds: (!fds.is_empty()).then(|| Box::new(Mutex::new(fds))),
            unsettled: Unsettled::default(),
            iteration: None,
        }
    }
}

impl Message {
    pub fn message(&self) -> &nearwire::Message {
        &self.received
    }

    #[inline(always)]
    pub fn taken<E: End>(received: nearwire::Message, source: &Handle<E>) -> Self {
        let mut message = Self::from(received);
        if source.needs_settling {
            message.unsettled = Unsettled::new(source.number);
        }
        message
    }

    /// If this is a job, notes the iteration of the loop that called `recv` or `try_recv` for it.
    #[inline(always)]
    pub fn track_iteration(mut self, py: Python<'_>) -> PyResult<Self> {
        if self.unsettled.source() != 0 {
            let found = exit::prepare_for_jobs(py).and_then(|()| caught_loops::next_iteration(py));
            // After an error the program never gets the job, so it must stay in its queue.
            self.iteration = found.inspect_err(|_| drop(self.settle(Outcome::Failed)))?;
        }
        Ok(self)
    }

    /// `outcome`, unless an exception that nobody saw may have cut the work on this job short.
    fn unless_in_doubt(&self, outcome: Outcome) -> Outcome {
        let is_in_doubt = self.iteration.as_ref().is_some_and(Iteration::is_unfinished);
        if is_in_doubt { Outcome::Failed } else { outcome }
    }

    pub fn settle(&self, outcome: Outcome) -> nearwire::Result<()> {
        self.unsettled.settle();
        settle(&self.received, outcome)
    }

    /// Releases the GIL for a job, whose queue may have to write to its disk.
    fn settle_detached(&self, py: Python<'_>, outcome: Outcome) -> nearwire::Result<()> {
        if self.received.awaits_ack() { py.detach(|| self.settle(outcome)) } else { Ok(()) }
    }
}

fn settle(job: &nearwire::Message, outcome: Outcome) -> nearwire::Result<()> {
    match outcome {
        Outcome::Done => job.ack(),
        Outcome::Failed => job.nack(),
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let received = unsafe { ManuallyDrop::take(&mut self.received) };
        if self.unsettled.settle() {
            drop_job(received, self.iteration.as_ref());
        }
    }
}

/// Settles a job by why it lost its last reference. One that cannot be settled stays in its queue.
#[inline(never)]
fn drop_job(job: nearwire::Message, iteration: Option<&Iteration>) {
    let unfinished = iteration.filter(|iteration| iteration.is_unfinished());
    let find_reason = |py: Python<'_>| {
        if unfinished.is_some_and(|iteration| while_dropping(py, |_| iteration.is_in_doubt(py))) {
            DropReason::Caught
        } else if rebinding::is_under_way(py) {
            DropReason::Ended(Outcome::Done)
        } else {
            DropReason::find_for_job(py)
        }
    };
    match Python::try_attach(find_reason).unwrap_or(DropReason::Exit) {
        DropReason::Ended(outcome) => drop(settle(&job, outcome)),
        DropReason::Caught => drop(settle(&job, Outcome::Failed)),
        DropReason::Exit if unfinished.is_some() => drop(settle(&job, Outcome::Failed)),
        DropReason::Exit => exit::defer_job(move |outcome| drop(settle(&job, outcome))),
    }
}

acts_as_bytes!(Message);
decodes!(Message);

#[pymethods]
impl Message {
    /// The tag that the message was sent with, or 0.
    #[getter]
    fn tag(&self) -> u8 {
        self.received.tag()
    }

    /// How many of the same publisher's messages the subscriber lost just before this one.
    #[getter]
    fn missed(&self) -> u64 {
        self.received.missed()
    }

    /// How often a job from file:// has been delivered, counting this time. Elsewhere it is 1.
    #[getter]
    fn deliveries(&self) -> u32 {
        self.received.deliveries()
    }

    /// Whether this is a job from file:// that has had neither `ack` nor `nack`.
    #[getter]
    fn awaits_ack(&self) -> bool {
        self.received.awaits_ack()
    }

    /// Says that a job from file:// is done, so that it leaves its queue now. Its bytes stay
    /// readable. Only the first `ack` or `nack` counts, and on other schemes neither does anything.
    fn ack(&self, py: Python<'_>) -> PyResult<()> {
        self.settle_detached(py, Outcome::Done).or_raise(py)
    }

    /// Says that a job from file:// has failed, so that it stays and is delivered again.
    fn nack(&self, py: Python<'_>) -> PyResult<()> {
        self.settle_detached(py, Outcome::Failed).or_raise(py)
    }

    /// Takes the descriptors that came with the message, for the caller to close. Those that are
    /// never taken are closed with the message.
    fn take_fds(&self) -> Vec<RawFd> {
        let Some(fds) = &self.fds else { return Vec::new() };
        fds.lock().drain(..).map(IntoRawFd::into_raw_fd).collect()
    }

    /// Settles a job on the program's behalf. One that cannot be settled stays in its queue.
    fn _settle(&self, py: Python<'_>, has_failed: bool) {
        let _ = self.settle_detached(py, self.unless_in_doubt(Outcome::failed_if(has_failed)));
    }

    /// Leaves a job that the program still has to be settled by the exit status.
    fn _settle_at_exit(this: Py<Self>) {
        exit::defer_job(move |outcome| {
            let job = this.get();
            let _ = job.settle(job.unless_in_doubt(outcome));
        });
    }

    /// Notes that the loop which received this job is back at its wait set.
    fn _finish_iteration(&self) {
        if let Some(iteration) = &self.iteration {
            iteration.finish();
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if !self.received.awaits_ack() {
            return Ok(());
        }
        let outcome = Outcome::of_job(error);
        let settled = self.settle_detached(error.py(), outcome);
        if outcome == Outcome::Done { settled.or_raise(error.py()) } else { Ok(()) }
    }
}
