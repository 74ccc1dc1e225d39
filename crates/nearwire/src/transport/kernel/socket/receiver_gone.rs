//! How a sender that has nothing to write learns that its socket's receiver has gone.

use std::io::IoSlice;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::socket;
use rustix::io::Errno;
use rustix::net::sockopt::socket_error;

use super::io::Socket;
use super::silence::silent_machine;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::kernel::receiver_gone;

impl Socket {
    /// Whether the peer has taken all that was written. On a network, its kernel counts.
    pub fn is_drained(&self) -> Result<bool> {
        self.check_output()?.ok_or_else(|| {
            let cause = "this sandbox does not say how much of a socket's output is still unread \
                         (it refuses SIOCOUTQ), so drain cannot tell when all has been taken";
            Error::new(ErrorKind::Unsupported, cause)
                .remedy("close the sender instead, or have the receiver answer, or use shm://")
        })
    }

    /// Whether the kernel says how much of the output it still holds. A sandbox may not.
    pub(super) fn counts_output(&self) -> bool {
        socket::queued(self).is_ok()
    }

    /// Fails if some of the output is known to be lost. Otherwise says whether the peer has taken
    /// all of it, if the kernel tells.
    pub(super) fn check_output(&self) -> Result<Option<bool>> {
        // A receiver that closes its socket discards what it had not read, so that nothing seems
        // unread, and leaves an error here. Take that error before the probe can swallow it, and
        // again in case the close came just before the count.
        let failed_before = self.take_error();
        let has_gone = self.kind.has_connections && self.refuses_writes();
        let has_unread = socket::has_unread(self).ok();
        let failed_after = self.take_error();
        if self.state.silence.is_known() {
            return Err(silent_machine());
        }
        if failed_before || failed_after || self.state.lost_output.load(Relaxed) {
            return Err(Error::left_unread());
        }
        has_unread.map(|has_unread| receiver_gone::is_drained(has_gone, has_unread)).transpose()
    }

    pub(super) fn take_error(&self) -> bool {
        self.note(socket_error(self).and_then(|pending| pending)).is_err()
    }

    /// A peer that only stops reading raises no event, but writes fail from then on.
    fn refuses_writes(&self) -> bool {
        if self.kind.is_stream() {
            self.write(&[IoSlice::new(&[])], &[], false) == Err(Errno::PIPE)
        } else {
            self.note(socket::probe_write(self)).is_err()
        }
    }
}
