//! Waiting for the first of several ends and descriptors.

use std::time::{Duration, Instant};

use nearwire::ErrorKind;
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

use super::client::Client;
use super::pairs::Listener;
use super::receiving::{Receiver, Server, Subscriber};
use crate::error;
use crate::handle::group::{self, Member};
use crate::handle::timeout::{AT_ONCE, Deadline, seconds};
use crate::interpreter::{descriptor, modules, threads};
use crate::jobs::unsettled::{_has_unsettled, FIRST_CHECK, LONGEST_CHECK};

/// As many descriptors as the kernel lets a process have by default (`fs.nr_open`).
const MOST_SOURCES: usize = 1 << 20;

/// Waits for the first of several sources to be ready, and serves busy ones in turn.
///
/// A source is a `Receiver`, `Subscriber`, `Server`, `Client` or `Listener`, a descriptor, or any
/// object with `fileno()`. An end is ready when its next receive returns or raises at once, and a
/// descriptor when it is readable. The sources can differ from one call to the next.
#[pyclass(frozen, module = "nearwire")]
pub struct WaitSet(Mutex<State>);

#[derive(Default)]
struct State {
    set: nearwire::WaitSet,
    /// The number of the file queue that the last wait gave, if it gave one.
    last_queue: Option<u64>,
    /// When this set last checked for jobs and requests that the caller's loop has finished with.
    last_check: Option<Instant>,
}

/// One of the objects that the program waits for.
struct Source<'a> {
    member: Member<'a>,
    /// The number of its end, if that is a file queue or a server, whose items need settling.
    settled_as: Option<u64>,
    is_queue: bool,
}

impl<'a> Source<'a> {
    fn of(object: &'a Bound<'_, PyAny>) -> PyResult<Self> {
        macro_rules! try_end {
            ($($end:ident),*) => {$(
                if let Ok(end) = object.cast_exact::<$end>() {
                    let handle = &*end.get().0;
                    if handle.needs_settling {
                        // A caller that is back at its wait has finished with what it copied.
                        handle.copied.finish(object.py());
                    }
                    return Ok(Self {
                        member: Member::End(handle),
                        settled_as: handle.needs_settling.then_some(handle.number),
                        is_queue: handle.needs_settling && object.is_instance_of::<Receiver>(),
                    });
                }
            )*};
        }
        try_end!(Receiver, Subscriber, Server, Client, Listener);
        let member = Member::Descriptor(descriptor::borrow(object)?);
        Ok(Self { member, settled_as: None, is_queue: false })
    }
}

impl State {
    /// The index of a source that is ready, or `None` once `timeout` has passed.
    ///
    /// A loop that is back at its wait has finished with the job or the request in its variable,
    /// just as one that is back at its receive has. So this settles those too.
    fn wait(
        &mut self,
        py: Python<'_>,
        sources: &[Source<'_>],
        timeout: Option<Duration>,
    ) -> PyResult<Option<usize>> {
        let members: Vec<_> = sources.iter().map(|source| source.member).collect();
        let settled_as: Vec<_> = sources.iter().filter_map(|source| source.settled_as).collect();
        let deadline = Deadline::after(timeout);
        let mut pause = FIRST_CHECK;
        loop {
            let needs_check = !settled_as.is_empty() && _has_unsettled();
            let slice =
                if needs_check { Some(deadline.left_up_to(pause)) } else { deadline.left() };
            let waited = group::wait(py, &mut self.set, &members, slice);
            let ready = waited.as_ref().ok().and_then(|index| Some(&sources[(*index)?]));

            // This also runs after Ctrl-C, which must not fail the job from before this wait.
            if needs_check && self.is_check_due(ready) {
                let arguments = (&settled_as, timeout.is_some());
                modules::settling(py)?
                    .call_method1(intern!(py, "settle_at_wait_set"), arguments)?;
                self.last_check = Some(Instant::now());
            }
            self.last_queue = ready.filter(|source| source.is_queue).and_then(|it| it.settled_as);

            if let Some(index) = waited? {
                return Ok(Some(index));
            }
            // A short wait can end before it has run the handlers of pending signals.
            py.check_signals()?;
            if deadline.has_passed() {
                return Ok(None);
            }
            pause = LONGEST_CHECK.min(2 * pause);
        }
    }

    /// A check takes tens of microseconds, so a busy loop must not make one at every wait. `ready`
    /// is the source that the wait has found, if any.
    fn is_check_due(&self, ready: Option<&Source<'_>>) -> bool {
        let Some(ready) = ready else { return true };
        // The next job from the same queue replaces the last one in its variable, which settles it.
        let turns_from_queue = self.last_queue.is_some() && self.last_queue != ready.settled_as;
        turns_from_queue || self.last_check.is_none_or(|last| last.elapsed() >= LONGEST_CHECK)
    }
}

impl WaitSet {
    fn first_ready<'py>(
        &self,
        sources: &Bound<'py, PyAny>,
        timeout: Option<Duration>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        threads::allow_exit();
        let py = sources.py();
        // A lone receiver or file is iterable too, and iterating would consume it. It has no length.
        let Ok(count) = sources.len() else {
            return Err(PyTypeError::new_err("pass the sources in a list, as in wait([rx])"));
        };
        if count > MOST_SOURCES {
            let cause = format!("a wait takes at most {MOST_SOURCES} sources");
            return Err(error::new(py, ErrorKind::TooLarge, &cause));
        }
        let objects = sources.try_iter()?.collect::<PyResult<Vec<_>>>()?;
        if objects.is_empty() && timeout.is_none() {
            return Err(error::new(py, ErrorKind::InvalidData, "there is nothing to wait for"));
        }
        let sources = objects.iter().map(Source::of).collect::<PyResult<Vec<_>>>()?;
        // The state only makes waits fair and quick. So a second thread, or a forked child in which
        // the lock's holder does not exist, can use a fresh one.
        let index = match self.0.try_lock() {
            Some(mut state) => state.wait(py, &sources, timeout)?,
            None => State::default().wait(py, &sources, timeout)?,
        };
        Ok(index.map(|index| objects[index].clone()))
    }
}

#[pymethods]
impl WaitSet {
    #[new]
    fn new() -> Self {
        Self(Mutex::default())
    }

    /// Waits for one of `sources` to be ready, and gives it. After `timeout` seconds it raises
    /// `TimedOut`.
    #[pyo3(signature = (sources, timeout=None))]
    fn wait<'py>(
        &self,
        sources: &Bound<'py, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let timed_out = || error::new(sources.py(), ErrorKind::TimedOut, "no source became ready");
        self.first_ready(sources, seconds(timeout)?)?.ok_or_else(timed_out)
    }

    /// One of `sources` that is ready, or `None`.
    fn try_wait<'py>(&self, sources: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.first_ready(sources, AT_ONCE)
    }
}
