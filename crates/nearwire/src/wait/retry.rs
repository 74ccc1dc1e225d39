//! Waiting for a change of which the kernel gives no notice, by trying again after growing pauses.

use std::time::Duration;

use super::deadline::Deadline;
use super::interrupt;
use crate::error::{Error, ErrorKind, Result};

/// Pauses that double, up to a limit.
#[derive(Clone, Copy)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// For a change on this machine.
    pub const fn new() -> Self {
        Self::between(Duration::from_micros(100), Duration::from_millis(20))
    }

    pub const fn between(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    /// How long to pause before the next attempt.
    pub fn step(&mut self) -> Duration {
        let pause = self.next;
        self.next = self.longest.min(2 * pause);
        pause
    }

    /// Like [`step`](Self::step), but it ends by the deadline, and is `None` once that has passed.
    pub fn next(&mut self, deadline: &mut Deadline) -> Option<Duration> {
        Some(deadline.within(self.step())).filter(|pause| !pause.is_zero())
    }
}

/// Repeats `attempt` until it gives a value. `None` means that the deadline passed.
pub fn retry<T>(
    deadline: &mut Deadline,
    attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    repeat(deadline, std::thread::sleep, attempt)
}

/// Like [`retry`], for a peer that has yet to open its name. An event loop can take this wait over,
/// with [`interrupt::until_pause`].
pub fn await_peer<T>(
    deadline: &mut Deadline,
    attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    repeat(deadline, interrupt::pause, attempt)
}

/// Waits for a kernel queue to empty, or fails with `TimedOut`.
pub fn until_drained(deadline: &mut Deadline, is_drained: impl Fn() -> Result<bool>) -> Result<()> {
    let drained = retry(deadline, || Ok(is_drained()?.then_some(())))?;
    drained.ok_or(Error::of(ErrorKind::TimedOut))
}

fn repeat<T>(
    deadline: &mut Deadline,
    sleep: fn(Duration),
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mut backoff = Backoff::new();
    loop {
        if let Some(value) = attempt()? {
            return Ok(Some(value));
        }
        match backoff.next(deadline) {
            Some(pause) => sleep(pause),
            None => return Ok(None),
        }
    }
}
