//! When a call gives up.

use std::time::{Duration, Instant};

use super::interrupt;
use crate::error::{Error, ErrorKind};

/// How long a sender that leaves waits for a receiver that takes nothing.
pub const LINGER: Duration = Duration::from_secs(5);
/// The same for a call that was stopped, as by Ctrl-C, and how long such a call may take in all.
const HURRIED: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// How often a sender that leaves looks whether its receiver has moved.
const LINGER_STEP: Duration = Duration::from_millis(50);

/// A point on the monotonic clock. The clock is first read when a call has to wait.
#[derive(Clone, Copy, Debug)]
pub enum Deadline {
    Now,
    In(Duration),
    At(Instant),
    Never,
}

impl From<Option<Duration>> for Deadline {
    #[inline(always)]
    fn from(timeout: Option<Duration>) -> Self {
        match timeout {
            None => Self::Never,
            Some(Duration::ZERO) => Self::Now,
            Some(timeout) => Self::In(timeout),
        }
    }
}

impl Deadline {
    /// The time left, or `None` for no limit. A call that was [stopped](interrupt) has none left.
    pub fn left(&mut self) -> Option<Duration> {
        match *self {
            Self::Now => Some(Duration::ZERO),
            _ if interrupt::has_stopped() => Some(Duration::ZERO),
            Self::In(timeout) => {
                *self = Instant::now().checked_add(timeout).map_or(Self::Never, Self::At);
                matches!(self, Self::At(_)).then_some(timeout)
            }
            Self::At(end) => Some(end.saturating_duration_since(Instant::now())),
            Self::Never => None,
        }
    }

    /// Starts the clock, so that copies of this deadline agree.
    #[inline]
    pub fn started(mut self) -> Self {
        if let Self::In(_) = self {
            self.left();
        }
        self
    }

    /// Whether a call may sleep in the kernel for as long as it takes.
    #[inline]
    pub fn is_endless(&self) -> bool {
        matches!(self, Self::Never) && !interrupt::is_possible()
    }

    pub fn passed(&mut self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// The time left, but no more than `most`.
    pub fn within(&mut self, most: Duration) -> Duration {
        self.left().map_or(most, |left| left.min(most))
    }

    /// The error of a send that found no room in time.
    pub fn no_room(self) -> Error {
        Error::of(if matches!(self, Self::Now) { ErrorKind::Full } else { ErrorKind::TimedOut })
    }
}

/// Growing pauses, for states of which the kernel gives no notice.
pub struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Self {
        Self(Duration::from_micros(50))
    }

    /// How long to pause before the next attempt, or `None` once the deadline has passed.
    pub fn next(&mut self, deadline: &mut Deadline) -> Option<Duration> {
        self.0 = (self.0 * 2).min(Duration::from_millis(20));
        Some(deadline.within(self.0)).filter(|pause| !pause.is_zero())
    }
}

/// Repeats `attempt` until it gives a value. `None` means that the deadline passed.
pub fn retry<T>(
    deadline: &mut Deadline,
    attempt: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<Option<T>, Error> {
    repeat(deadline, std::thread::sleep, attempt)
}

/// Like [`retry`], for a peer that has yet to come. An event loop may take that wait over.
pub fn await_peer<T>(
    deadline: &mut Deadline,
    attempt: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<Option<T>, Error> {
    repeat(deadline, interrupt::pause, attempt)
}

fn repeat<T>(
    deadline: &mut Deadline,
    sleep: fn(Duration),
    mut attempt: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<Option<T>, Error> {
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

/// Hands over a sender's last bytes, for as long as the receiver goes on taking them. `attempt` says
/// how many are left when its deadline has passed.
pub fn linger(mut attempt: impl FnMut(&mut Deadline) -> Result<usize, Error>) -> Result<(), Error> {
    let (mut fewest, mut moved, mut stopped) = (usize::MAX, Instant::now(), None);
    loop {
        // In a scope of its own, so that a call that was stopped still serves a brisk receiver.
        let left = interrupt::interruptible(|| false, || attempt(&mut Deadline::In(LINGER_STEP)))?;
        if left == 0 {
            return Ok(());
        }
        if left < fewest {
            (fewest, moved) = (left, Instant::now());
        }
        stopped = stopped.or_else(|| interrupt::has_stopped().then(Instant::now));
        let gives_up = match stopped {
            None => moved.elapsed() >= LINGER,
            Some(stopped) => moved.elapsed() >= HURRIED[0] || stopped.elapsed() >= HURRIED[1],
        };
        if gives_up {
            let cause = "the receiver stopped taking bytes, so the last message was not delivered";
            return Err(Error::new(ErrorKind::TimedOut, cause)
                .remedy("call drain before closing, to wait for as long as it takes"));
        }
    }
}

/// What an attempt in [`linger`] gives: `left` if it ran out of time, and otherwise none.
pub fn left_after(attempt: Result<(), Error>, left: usize) -> Result<usize, Error> {
    match attempt {
        Err(error) if error.is_wait() => Ok(left.max(1)),
        done => done.map(|()| 0),
    }
}

/// Waits for a kernel queue to empty, of which there is no notice.
pub fn until_drained(
    deadline: &mut Deadline,
    is_drained: impl Fn() -> Result<bool, Error>,
) -> Result<(), Error> {
    retry(deadline, || Ok(is_drained()?.then_some(())))?.ok_or(Error::of(ErrorKind::TimedOut))
}
