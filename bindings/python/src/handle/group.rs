//! Waits on several handles at once, for a wait set.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nearwire::embed::{interruptible, is_wait};
use nearwire::{WaitSet, Waitable};
use parking_lot::{MappedMutexGuard, MutexGuard};
use pyo3::prelude::*;

use super::end::End;
use super::shared::{Failure, Handle, LOCK_RETRY};
use super::timeout::AT_ONCE;
use crate::error;
use crate::exit::OpenEnd;
use crate::interpreter::threads;
use crate::signals::Signals;

/// One of the sources of a wait.
#[derive(Clone, Copy)]
pub enum Member<'a> {
    End(&'a dyn WaitableHandle),
    Descriptor(BorrowedFd<'a>),
}

/// What came of trying to lock an end.
pub enum Lock<'a> {
    Held(MappedMutexGuard<'a, dyn Waitable>),
    /// Another thread is using the end.
    Busy,
    /// The end is closed or belongs to the parent process, so its next call raises at once.
    Unusable,
}

/// The handle of any kind of end that a wait set can wait for.
pub trait WaitableHandle: Sync {
    fn try_lock(&self) -> PyResult<Lock<'_>>;

    fn is_closed(&self) -> bool;

    /// Notes that the holder of the lock begins or stops running signal handlers.
    fn set_in_handler(&self, is_in_handler: bool);

    /// Finishes a close that a signal handler began. The lock must have been released.
    fn finish_handlers_close(&self);
}

impl<E: End + Waitable> WaitableHandle for Handle<E> {
    fn try_lock(&self) -> PyResult<Lock<'_>> {
        if self.is_closed() {
            return Ok(Lock::Unusable);
        }
        let slot = match self.lock(AT_ONCE, || false) {
            Ok((slot, _)) => slot,
            Err(Failure::Busy) => return Ok(Lock::Busy),
            Err(Failure::Raised(raised)) => return Err(raised),
            Err(_) => return Ok(Lock::Unusable),
        };
        let held = MutexGuard::try_map(slot, |slot| {
            let end = slot.as_mut()?;
            self.save_counts(end);
            Some(end as &mut dyn Waitable)
        });
        Ok(held.map_or(Lock::Unusable, Lock::Held))
    }

    fn is_closed(&self) -> bool {
        self.is_closed()
    }

    fn set_in_handler(&self, is_in_handler: bool) {
        self.is_in_handler.store(is_in_handler, Relaxed);
    }

    fn finish_handlers_close(&self) {
        if self.is_closed_by_handler.load(Relaxed) {
            self.finish();
        }
    }
}

/// Waits up to `timeout` without the GIL, and gives the index of a member that is ready. It can
/// give `None` before the timeout, and the caller then tries again.
///
/// What the set fetches to know that an end is ready stays in that end, so a wait that is stopped
/// loses nothing.
pub fn wait(
    py: Python<'_>,
    set: &mut WaitSet,
    members: &[Member<'_>],
    timeout: Option<Duration>,
) -> PyResult<Option<usize>> {
    threads::allow_exit();
    match py.detach(|| wait_detached(set, members, timeout))? {
        Ok(ready) => Ok(ready),
        Err(error) if is_wait(&error) => Ok(None),
        Err(error) => Err(error::from_library(py, error)),
    }
}

/// A member that takes part in this wait.
enum Watched<'a> {
    End(MappedMutexGuard<'a, dyn Waitable>),
    Descriptor(BorrowedFd<'a>),
}

/// The outer error is a Python exception, such as one from a signal handler.
fn wait_detached(
    set: &mut WaitSet,
    members: &[Member<'_>],
    mut timeout: Option<Duration>,
) -> PyResult<nearwire::Result<Option<usize>>> {
    let mut watched = Vec::with_capacity(members.len());
    let mut locked = Vec::with_capacity(members.len());
    for (index, &member) in members.iter().enumerate() {
        match member {
            Member::End(handle) => match handle.try_lock()? {
                Lock::Held(end) => {
                    watched.push((index, Watched::End(end)));
                    locked.push(handle);
                }
                // Waiting for this lock would hide the other members, and could deadlock with
                // another wait set. So the end is left out until the caller tries again.
                Lock::Busy => timeout = Some(timeout.map_or(LOCK_RETRY, |it| it.min(LOCK_RETRY))),
                Lock::Unusable => return Ok(Ok(Some(index))),
            },
            Member::Descriptor(fd) => watched.push((index, Watched::Descriptor(fd))),
        }
    }

    let mut signals = Signals::default();
    let should_stop = || {
        let is_main = threads::is_main();
        locked.iter().for_each(|handle| handle.set_in_handler(is_main));
        let has_raised = signals.run_handlers();
        locked.iter().for_each(|handle| handle.set_in_handler(false));
        has_raised || locked.iter().any(|handle| handle.is_closed())
    };
    let mut sources: Vec<&mut dyn Waitable> = Vec::with_capacity(watched.len());
    for (_, source) in &mut watched {
        sources.push(match source {
            Watched::End(end) => &mut **end,
            Watched::Descriptor(fd) => fd,
        });
    }
    let position = interruptible(should_stop, || match timeout {
        Some(timeout) => set.wait_timeout(&mut sources, timeout),
        None => set.wait(&mut sources),
    });
    let ready = position.map(|position| Some(watched[position].0));

    drop(watched);
    locked.iter().for_each(|handle| handle.finish_handlers_close());
    signals.raised.map_or(Ok(ready), Err)
}
