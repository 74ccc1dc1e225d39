//! `Receiver.recv_into`, which copies a message into the program's own buffer.

use std::time::Duration;

use nearwire::embed::Source;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::receiving::{Receiver, try_take_with};
use super::settling;
use crate::handle::shared::Handle;
use crate::handle::timeout::{AT_ONCE, seconds};
use crate::interpreter::buffer::{MAX_COPY_WITH_GIL, with_writable};
use crate::interpreter::modules;
use crate::jobs::copied::NO_TASK;
use crate::outcome::Outcome;
use crate::signals::Signals;

/// A message that has been copied, or what a signal handler raised after it was put back.
type Copied = PyResult<nearwire::Message>;

/// Copies a short message that is already in shared memory, without releasing the GIL.
#[inline]
fn copy_ready(handle: &Handle<nearwire::Receiver>, buffer: &mut [u8]) -> Option<usize> {
    let copy = |end: &mut nearwire::Receiver| {
        let message = end.take_ready()?;
        let len = message.len();
        let Some(to) = buffer.get_mut(..len).filter(|_| len <= MAX_COPY_WITH_GIL) else {
            end.put_back(Ok(message));
            return None;
        };
        to.copy_from_slice(&message);
        Some(len)
    };
    handle.try_with_gil(copy).flatten()
}

/// The part of a receive that runs without the GIL.
fn copy_next(
    handle: &Handle<nearwire::Receiver>,
    end: &mut nearwire::Receiver,
    buffer: &mut [u8],
    timeout: Option<Duration>,
) -> nearwire::Result<Copied> {
    let message = end.take_into(buffer, timeout)?;
    // The handler of a signal that came during a long copy would otherwise run just after the
    // return, and its exception would take the place of the length.
    let mut signals = Signals::default();
    if message.len() > MAX_COPY_WITH_GIL {
        handle.run_handlers(&mut signals);
    }
    let Some(raised) = signals.raised else { return Ok(Ok(message)) };
    end.put_back(Ok(message));
    Ok(Err(raised))
}

fn undo(end: &mut nearwire::Receiver, copied: nearwire::Result<Copied>) {
    match copied {
        Ok(Ok(message)) => end.put_back(Ok(message)),
        Ok(Err(_already_put_back)) => {}
        Err(error) => end.put_back(Err(error)),
    }
}

impl Receiver {
    /// The length of a message that has been copied. If it is a job, `task` now works on it.
    fn length_of<'py>(
        &self,
        py: Python<'py>,
        message: nearwire::Message,
        task: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        if !message.awaits_ack() {
            return message.len().into_bound_py_any(py);
        }
        let arguments = (message.len(), self.0.hold_job(py, message, task)?);
        modules::settling(py)?.call_method1(pyo3::intern!(py, "job_length"), arguments)
    }
}

#[pymethods]
impl Receiver {
    /// Waits for the next message, copies it to the start of a writable, contiguous buffer, and
    /// gives its length in bytes. After `timeout` seconds it raises `TimedOut`.
    ///
    /// A message that does not fit raises `TooLarge`, and stays for the next receive. Its tag is not
    /// shown, and descriptors that came with it are closed. On shm:// the copy starts while the
    /// sender is still writing, so the rest of the buffer may change too, even if the call raises.
    ///
    /// A job from file:// is done at this thread's next receive, or when it closes the receiver.
    /// It stays if an exception leaves the receiver's `with`, or the function that has the length.
    #[pyo3(signature = (buffer, timeout=None))]
    fn recv_into<'py>(
        &self,
        buffer: &Bound<'py, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, handle, timeout) = (buffer.py(), &*self.0, seconds(timeout)?);
        with_writable(buffer, |buffer| {
            if let Some(len) = copy_ready(handle, buffer) {
                return len.into_bound_py_any(py);
            }
            let copy = |end: &mut _, timeout| copy_next(handle, end, buffer, timeout);
            let copied = match handle.needs_settling {
                true => settling::take_with(py, handle, timeout, copy, undo),
                false => handle.wait_or_undo(py, timeout, copy, undo),
            };
            self.length_of(py, copied??, NO_TASK)
        })
    }

    /// One attempt at `recv_into`, for the task of `nearwire.aio` whose `id` is `task`.
    fn _try_recv_into<'py>(
        &self,
        buffer: &Bound<'py, PyAny>,
        task: u64,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, handle) = (buffer.py(), &*self.0);
        with_writable(buffer, |buffer| {
            if let Some(len) = copy_ready(handle, buffer) {
                return len.into_bound_py_any(py).map(Some);
            }
            let copy = |end: &mut _, _| copy_next(handle, end, buffer, AT_ONCE);
            let copied = try_take_with(py, handle, copy, undo)?;
            copied.map(|copied| self.length_of(py, copied?, task)).transpose()
        })
    }

    /// Notes that the task whose `id` is `task` no longer works on the job that it has copied.
    fn _release_task(&self, task: u64, has_failed: bool) {
        self.0.copied.release_task(task, Outcome::failed_if(has_failed));
    }
}
