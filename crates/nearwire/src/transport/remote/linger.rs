//! How long a close waits for a server that has yet to take what was sent.

use super::socket::Socket;
use crate::error::{Error, ErrorKind, Result};
use crate::wait::deadline::Deadline;
use crate::wait::linger::left_after;

/// Repeats `wait`, which may time out, for as long as the server takes what was sent.
pub fn linger(socket: &Socket, mut wait: impl FnMut(&mut Deadline) -> Result<()>) -> Result<()> {
    // Only bytes from before now count. A stopped server's kernel would go on taking pings.
    let sent = socket.taken();
    let lingered = crate::wait::linger::linger(|deadline| {
        let waited = wait(deadline);
        left_after(waited, sent.saturating_sub(socket.delivered()) as usize)
    });
    lingered.map_err(|error| {
        if !error.is_wait() {
            return error;
        }
        let cause = "the server has not taken all that was sent, and the rest may be lost";
        Error::new(ErrorKind::TimedOut, cause)
            .remedy("a close waits until the server has taken nothing for 5 s; check the server")
    })
}
