//! How long a close waits for a server that has yet to take what was sent.

use std::time::Duration;

use super::socket::Socket;
use crate::error::{Error, ErrorKind, Result};
use crate::wait::deadline::{Deadline, LINGER};

/// How often progress is looked for, of which there is no notice.
const LOOK: Duration = Duration::from_millis(100);

/// Repeats `wait`, which may time out, until the server has taken nothing for [`LINGER`].
pub fn linger<T>(socket: &Socket, mut wait: impl FnMut(&mut Deadline) -> Result<T>) -> Result<T> {
    // Pings that are sent meanwhile, and that a stopped server's kernel takes, are no progress.
    let owed = socket.taken();
    let progress = || socket.delivered().min(owed);
    let (mut delivered, mut patience) = (progress(), Deadline::In(LINGER));
    loop {
        match wait(&mut Deadline::In(patience.within(LOOK))) {
            Err(error) if error.is_wait() => {}
            outcome => return outcome,
        }
        if progress() > delivered {
            (delivered, patience) = (progress(), Deadline::In(LINGER));
        }
        if patience.passed() {
            let cause = "the server has not taken all that was sent, and the rest may be lost";
            let remedy =
                "a close waits until the server has taken nothing for 5 s; check the server";
            return Err(Error::new(ErrorKind::TimedOut, cause).remedy(remedy));
        }
    }
}
