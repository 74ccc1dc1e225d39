//! What ends a stream's waits: a timeout, or the exit of the process at the other end.

use std::time::Duration;

use nearwire_sys::process::relative_has_ended;
use nearwire_wire::frame::Framing;
use rustix::process::Pid;

use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::wait::interrupt::interruptible;

#[derive(Debug, Default)]
pub struct WaitLimits {
    pub timeout: Option<Duration>,
    /// The parent or child process at the other end, if it is watched.
    pub peer: Option<Pid>,
}

impl WaitLimits {
    pub fn watch(&mut self, pid: u32, address: &Address) -> Result<()> {
        if address.options.framing != Framing::Frames {
            let cause =
                "the end of a stream to a parent or a child cannot be marked without frames";
            let error = Error::new(ErrorKind::Unsupported, cause).remedy("drop ?framing");
            return Err(error.at(&address.redacted, "watch"));
        }
        self.peer = i32::try_from(pid).ok().and_then(Pid::from_raw);
        Ok(())
    }

    /// Runs `call` with the timeout, and stops it if the peer exits.
    pub fn apply<T>(&self, mut call: impl FnMut(Option<Duration>) -> Result<T>) -> Result<T> {
        let Some(pid) = self.peer else { return call(self.timeout) };
        match interruptible(|| relative_has_ended(pid), || call(self.timeout)) {
            // The peer may have sent its last message after `call` last looked at the channel.
            Err(error) if error.is_wait() && relative_has_ended(pid) => call(Some(Duration::ZERO))
                .map_err(|error| if error.is_wait() { exited_early(pid) } else { error }),
            done => done,
        }
    }
}

pub fn exited_early(pid: Pid) -> Error {
    let cause = format!("process {} went before the end of the stream", pid.as_raw_pid());
    Error::new(ErrorKind::PeerLost, cause).remedy("")
}
