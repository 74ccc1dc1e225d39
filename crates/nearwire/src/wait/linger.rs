//! How long a close waits for its peer to take the last bytes: for as long as the peer makes progress.

use std::time::{Duration, Instant};

use super::deadline::Deadline;
use super::interrupt;
use crate::error::{Error, ErrorKind, Result};

/// A close gives up when its peer has taken nothing for this long.
const LONGEST_STALL: Duration = Duration::from_secs(5);
/// The same for a call that was interrupted, as by Ctrl-C.
const LONGEST_STALL_IF_INTERRUPTED: Duration = Duration::from_millis(200);
/// An interrupted call gives up after this long, even if its peer makes progress.
const LONGEST_WAIT_IF_INTERRUPTED: Duration = Duration::from_secs(1);
/// How often progress is measured.
const STEP: Duration = Duration::from_millis(50);

/// Repeats `attempt` until nothing is left to hand over, or fails with `TimedOut` if the peer stalls.
/// `attempt` works until the deadline that it is given, and says how many bytes are then left.
pub fn linger(attempt: impl FnMut(&mut Deadline) -> Result<usize>) -> Result<()> {
    linger_longer(Duration::ZERO, attempt)
}

/// Like [`linger`], but a stall may last `allowance` longer, unless the call was interrupted.
pub fn linger_longer(
    allowance: Duration,
    mut attempt: impl FnMut(&mut Deadline) -> Result<usize>,
) -> Result<()> {
    let mut fewest_left = usize::MAX;
    let mut last_progress = Instant::now();
    let mut interrupted_at = None;
    loop {
        // An interrupted call may not wait at all. The interruption is hidden from the attempt, so
        // that a peer that keeps up still gets everything.
        let left = interrupt::uninterrupted(|| attempt(&mut Deadline::In(STEP)))?;
        if left == 0 {
            return Ok(());
        }
        if left < fewest_left {
            fewest_left = left;
            last_progress = Instant::now();
        }
        if interrupted_at.is_none() && interrupt::has_stopped() {
            interrupted_at = Some(Instant::now());
        }
        let stall = last_progress.elapsed();
        let gives_up = match interrupted_at {
            None => stall >= LONGEST_STALL + allowance,
            Some(then) => {
                stall >= LONGEST_STALL_IF_INTERRUPTED
                    || then.elapsed() >= LONGEST_WAIT_IF_INTERRUPTED
            }
        };
        if gives_up {
            let cause = "the receiver stopped taking bytes, so the last message was not delivered";
            return Err(Error::new(ErrorKind::TimedOut, cause)
                .remedy("call drain before closing, to wait for as long as it takes"));
        }
    }
}

/// Turns the outcome of a send into that of an attempt in [`linger`]: 0 if it succeeded, and `left`,
/// but at least 1, if it ran out of time.
pub fn left_after(sent: Result<()>, left: usize) -> Result<usize> {
    match sent {
        Err(error) if error.is_wait() => Ok(left.max(1)),
        done => done.map(|()| 0),
    }
}
