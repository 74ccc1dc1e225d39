//! `recv_object`, which gives the program an object and no `Message`.

use nearwire::embed::Source;
use pyo3::prelude::*;

use super::receiving::{Receiver, Subscriber, take_slowly, try_take};
use crate::handle::end::End;
use crate::handle::shared::Handle;
use crate::jobs::copied::{FailureWatch, NO_TASK};
use crate::messages::message::Message;

/// An object, and if it came from a job, what tells of the failure of the work on it.
type Unpickled<'py> = (Bound<'py, PyAny>, Option<FailureWatch>);

/// If the message is a job, `task` then works on it. One that cannot be unpickled stays in its queue.
#[inline]
fn unpickle<'py, E: End>(
    py: Python<'py>,
    handle: &Handle<E>,
    mut message: nearwire::Message,
    task: u64,
) -> PyResult<Unpickled<'py>> {
    // The job must not last for as long as an array in the object keeps the message.
    let job = message.split_off_job();
    let object =
        Bound::new(py, Message::from(message)).and_then(|message| Message::object(&message));
    match (object, job) {
        (object, None) => Ok((object?, None)),
        (Ok(object), Some(job)) => Ok((object, Some(handle.hold_job(py, job, task)?))),
        (Err(error), Some(job)) => {
            // A job that cannot be settled stays in its queue all the same.
            let _ = py.detach(|| job.nack());
            Err(error)
        }
    }
}

macro_rules! receives_objects {
    ($end:ident) => {
        #[pymethods]
        impl $end {
            /// Receives what was sent with `send_object`. Arrays in it are read-only, and no copies.
            ///
            /// Unpickling runs code, so a message that may have come from the network or from another
            /// user raises `PermissionDenied`, unless the address has `?trust`. That exception and
            /// `InvalidData` have the message as `message`.
            ///
            /// A job from file:// is done at this thread's next receive, or when it closes the receiver.
            #[pyo3(signature = (timeout=None))]
            fn recv_object<'py>(
                &self,
                py: Python<'py>,
                timeout: Option<f64>,
            ) -> PyResult<Bound<'py, PyAny>> {
                let message = match self.0.try_with_gil(Source::take_ready).flatten() {
                    Some(message) => message,
                    None => take_slowly(py, &self.0, timeout)?,
                };
                let (object, watch) = unpickle(py, &self.0, message, NO_TASK)?;
                if let Some(watch) = watch {
                    watch.put_in_frame(py)?;
                }
                Ok(object)
            }

            /// One attempt at `recv_object`, for the task of `nearwire.aio` whose `id` is `task`.
            fn _try_recv_object<'py>(
                &self,
                py: Python<'py>,
                task: u64,
            ) -> PyResult<Option<Unpickled<'py>>> {
                try_take(py, &self.0)?
                    .map(|message| unpickle(py, &self.0, message, task))
                    .transpose()
            }
        }
    };
}

receives_objects!(Receiver);
receives_objects!(Subscriber);
