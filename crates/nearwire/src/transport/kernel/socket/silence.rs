//! Notices that the machine at the other end of a TCP connection has gone silent.
//!
//! Keep-alive probes cover a connection with nothing to send. With bytes under way the kernel would
//! try for a quarter of an hour. `TCP_USER_TIMEOUT` shortens that, but also ends a connection whose
//! receiver is merely slow, so the kernel's counters are read instead.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nearwire_sys::tcp;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::time::{ClockId, clock_gettime};

use super::Socket;
use crate::error::{Error, ErrorKind};

/// How long a machine may leave everything unanswered.
const SILENCE: Duration = Duration::from_secs(25);
/// How often a blocked call looks.
pub const SILENCE_CHECK: Duration = Duration::from_secs(2);

pub(super) fn watch(socket: impl AsFd) -> Result<(), Errno> {
    let (interval, probes) = (Duration::from_secs(5), 3);
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, SILENCE - interval * probes)?;
    sockopt::set_tcp_keepintvl(&socket, interval)?;
    sockopt::set_tcp_keepcnt(&socket, probes)?;
    sockopt::set_socket_timeout(&socket, Timeout::Send, Some(SILENCE_CHECK))?;
    sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(SILENCE_CHECK))
}

/// Whether `errno` is the kernel's word for a machine that does not answer.
pub fn means_silence(errno: Errno) -> bool {
    matches!(errno, Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN)
}

pub fn silent_machine() -> Error {
    Error::new(ErrorKind::PeerLost, format!("the other machine has not answered for {SILENCE:?}"))
        .remedy("check that machine and the network; the last messages may not have arrived")
}

impl Socket {
    /// Fails with `ETIMEDOUT` once the machine is silent. It asks the kernel once a second at most.
    #[inline]
    pub(super) fn check_silence(&self) -> Result<(), Errno> {
        let second = clock_gettime(ClockId::MonotonicCoarse).tv_sec as u32;
        if self.0.checked.load(Relaxed) != second {
            self.0.checked.store(second, Relaxed);
            self.give_up_if_silent();
        }
        if self.0.silent.load(Relaxed) { Err(Errno::TIMEDOUT) } else { Ok(()) }
    }

    #[cold]
    fn give_up_if_silent(&self) {
        let Ok(info) = tcp::info(self) else { return };
        // A full receiver is asked ever more rarely, so a long quiet alone proves nothing.
        let resends_in_vain = info.retransmits >= 2 && info.peer_is_full != Some(true);
        if info.quiet >= SILENCE && (resends_in_vain || info.probes >= 2) {
            self.0.silent.store(true, Relaxed);
            self.reset_on_close();
        }
    }
}
