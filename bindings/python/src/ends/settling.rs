//! The wait of an end that gives jobs or requests, during which earlier ones are settled.

use std::time::Duration;

use nearwire::embed::Source;
use pyo3::prelude::*;

use crate::handle::end::End;
use crate::handle::shared::Handle;
use crate::handle::timeout::Deadline;
use crate::interpreter::modules;
use crate::jobs::copied::FailureWatch;
use crate::jobs::unsettled::{_has_unsettled, FIRST_CHECK, LONGEST_CHECK};
use crate::jobs::{caught_loops, rebinding};

impl<E: End> Handle<E> {
    /// Holds a job for which the program gets no `Message`, and on which `task` now works.
    pub fn hold_job(
        &self,
        py: Python<'_>,
        job: nearwire::Message,
        task: u64,
    ) -> PyResult<FailureWatch> {
        let watch = self.copied.hold(py, job, task);
        // Another thread has closed the end meanwhile, and did not see this job.
        if self.is_closed() {
            self.copied.keep_all();
        }
        watch
    }
}

/// Takes from an end that gives jobs or requests, and settles earlier ones while it waits.
pub fn take<E: End + Source>(
    py: Python<'_>,
    handle: &Handle<E>,
    timeout: Option<Duration>,
) -> PyResult<E::Item> {
    take_with(py, handle, timeout, E::take, E::put_back)
}

/// Like [`take`], for any way to receive. `undo` puts back what `take` gave.
pub fn take_with<E: End, T: Send>(
    py: Python<'_>,
    handle: &Handle<E>,
    timeout: Option<Duration>,
    mut take: impl FnMut(&mut E, Option<Duration>) -> nearwire::Result<T> + Send,
    undo: impl Fn(&mut E, nearwire::Result<T>) + Send + Copy,
) -> PyResult<T> {
    handle.copied.finish(py);
    rebinding::refresh(py)?;
    if !_has_unsettled() {
        return handle.wait_or_undo(py, timeout, take, undo);
    }
    let deadline = Deadline::after(timeout);
    let mut pause = FIRST_CHECK;
    while _has_unsettled() {
        let slice = deadline.left_up_to(pause);
        let waited = handle.attempt(py, Some(slice), &mut take, undo);
        if let Ok(Some(taken)) = waited {
            return Ok(taken);
        }
        // This also runs after Ctrl-C, which must not fail the job from before this wait.
        caught_loops::next_iteration(py)?;
        let arguments = (handle.number, timeout.is_some());
        modules::settling(py)?.call_method1(pyo3::intern!(py, "settle_idle"), arguments)?;
        waited?;
        if deadline.has_passed() {
            break;
        }
        pause = LONGEST_CHECK.min(2 * pause);
    }
    handle.wait_or_undo(py, deadline.left(), take, undo)
}
