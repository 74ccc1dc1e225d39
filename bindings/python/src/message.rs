//! A received message, which from a file queue is a job that stays there until it is done.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::catching::{self, Turn};
use crate::error::OrRaise;
use crate::exit;
use crate::handle::{End, Handle};
use crate::outcome::{Outcome, Release, while_dropping};
use crate::rebinding;
use crate::received::acts_as_bytes;
use crate::unsettled::Unsettled;

/// A received message: a read-only buffer. A large one from shm:// is the shared memory itself.
///
/// `with message:` calls `ack` at the end of the block, or `nack` if an exception leaves it.
#[pyclass(frozen, module = "nearwire")]
pub struct Message {
    received: ManuallyDrop<nearwire::Message>,
    fds: Option<Box<Mutex<Vec<OwnedFd>>>>,
    unsettled: Unsettled,
    /// Only a job has one, and only from a loop whose function can catch its failure.
    turn: Option<Turn>,
}

impl From<nearwire::Message> for Message {
    #[inline]
    fn from(mut received: nearwire::Message) -> Self {
        let fds = Some(received.take_fds()).filter(|fds| !fds.is_empty());
        Self {
            received: ManuallyDrop::new(received),
            fds: fds.map(|fds| Box::new(fds.into())),
            unsettled: Unsettled::default(),
            turn: None,
        }
    }
}

impl Message {
    #[inline(always)]
    pub fn taken<E: End>(received: nearwire::Message, source: &Handle<E>) -> Self {
        let mut message = Self::from(received);
        if source.needs_settling {
            message.unsettled = Unsettled::new(source.number);
        }
        message
    }

    /// For a job that the program has called a receive for, and so not for one of a `for` loop.
    #[inline(always)]
    pub fn begin_turn(mut self, py: Python<'_>) -> PyResult<Self> {
        if self.unsettled.source() != 0 {
            let turn = exit::prepare_for_jobs(py).and_then(|()| catching::next_turn(py));
            self.turn = turn.inspect_err(|_| drop(self.settle(Outcome::Failed)))?;
        }
        Ok(self)
    }

    /// Settles a job by the exit status. One that cannot be settled stays in its queue.
    pub fn settle_at_exit(&self, outcome: Outcome) {
        let is_in_doubt = self.turn.as_ref().is_some_and(Turn::is_open);
        let _ = self.settle(if is_in_doubt { Outcome::Failed } else { outcome });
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
            drop_job(received, self.turn.as_ref());
        }
    }
}

/// Settles a job by why it lost its last reference. One that cannot be settled stays in its queue.
#[inline(never)]
fn drop_job(job: nearwire::Message, turn: Option<&Turn>) {
    let open_turn = turn.filter(|turn| turn.is_open());
    let why = |py: Python<'_>| {
        if open_turn.is_some_and(|turn| while_dropping(py, |_| turn.is_in_doubt(py))) {
            Release::Caught
        } else if rebinding::is_under_way(py) {
            Release::Ended(Outcome::Done)
        } else {
            Release::of_job(py)
        }
    };
    match Python::try_attach(why).unwrap_or(Release::Exit) {
        Release::Ended(outcome) => drop(settle(&job, outcome)),
        Release::Caught => drop(settle(&job, Outcome::Failed)),
        Release::Exit if open_turn.is_some() => drop(settle(&job, Outcome::Failed)),
        Release::Exit => exit::defer_job(move |outcome| drop(settle(&job, outcome))),
    }
}

acts_as_bytes!(Message);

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

    /// Says that a job from file:// is done, so that it leaves its queue now. Its bytes stay
    /// readable. Only the first `ack` or `nack` counts, and on other schemes neither does anything.
    fn ack(&self, py: Python<'_>) -> PyResult<()> {
        self.settle_detached(py, Outcome::Done).or_raise(py)
    }

    /// Says that a job from file:// has failed, so that it stays and is delivered again.
    fn nack(&self, py: Python<'_>) -> PyResult<()> {
        self.settle_detached(py, Outcome::Failed).or_raise(py)
    }

    /// Takes the descriptors that came with the message, for the caller to close.
    fn take_fds(&self) -> Vec<RawFd> {
        self.fds
            .iter()
            .flat_map(|fds| std::mem::take(&mut *fds.lock()))
            .map(IntoRawFd::into_raw_fd)
            .collect()
    }

    /// Settles a job on the program's behalf. One that cannot be settled stays in its queue.
    fn _settle(&self, py: Python<'_>, has_failed: bool) {
        let has_failed = has_failed || self.turn.as_ref().is_some_and(Turn::is_open);
        let _ = self.settle_detached(py, Outcome::failed_if(has_failed));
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
