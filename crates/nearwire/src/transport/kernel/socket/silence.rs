//! Notices that the machine at the other end of a TCP connection has gone silent.
//!
//! Keep-alive probes cover a connection with nothing to send. With bytes under way the kernel would
//! try for a quarter of an hour. `TCP_USER_TIMEOUT` shortens that, but also ends a connection whose
//! receiver is merely slow, so the kernel's counters are read instead.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use nearwire_sys::tcp;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Error, ErrorKind};

/// How long a machine may leave everything unanswered.
const SILENCE: Duration = Duration::from_secs(25);
/// How often a blocked call returns to look.
pub const SILENCE_CHECK: Duration = Duration::from_secs(2);

/// Turns on the probes, and the timeouts that let a blocked call look.
pub fn watch(socket: impl AsFd) -> Result<(), Errno> {
    let (interval, probes) = (Duration::from_secs(5), 3);
    tcp::keep_alive(&socket, SILENCE - interval * probes, interval)?;
    sockopt::set_tcp_keepcnt(&socket, probes)?;
    sockopt::set_socket_timeout(&socket, Timeout::Send, Some(SILENCE_CHECK))?;
    sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(SILENCE_CHECK))
}

/// Whether `errno` is one that the kernel gives for a machine that does not answer.
pub fn means_silence(errno: Errno) -> bool {
    matches!(errno, Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN)
}

pub fn silent_machine() -> Error {
    Error::new(ErrorKind::PeerLost, format!("the other machine has not answered for {SILENCE:?}"))
        .remedy("check that machine and the network; the last messages may not have arrived")
}

/// Whether one connection's peer has been found silent. That finding is final.
#[derive(Debug, Default)]
pub struct Silence {
    is_known: AtomicBool,
    checked_in_second: AtomicU32,
}

impl Silence {
    pub fn is_known(&self) -> bool {
        self.is_known.load(Relaxed)
    }

    pub fn note(&self) {
        self.is_known.store(true, Relaxed);
    }

    /// Fails with `ETIMEDOUT` once the machine is silent. It asks the kernel once a second at most.
    #[inline]
    pub fn check(&self, socket: impl AsFd) -> Result<(), Errno> {
        let second = clock_gettime(ClockId::MonotonicCoarse).tv_sec as u32;
        if self.checked_in_second.load(Relaxed) != second {
            self.checked_in_second.store(second, Relaxed);
            self.ask_kernel(socket);
        }
        if self.is_known() { Err(Errno::TIMEDOUT) } else { Ok(()) }
    }

    #[cold]
    fn ask_kernel(&self, socket: impl AsFd) {
        let Ok(info) = tcp::info(&socket) else { return };
        // The kernel probes a full receiver ever more rarely, so a long quiet alone proves nothing.
        // Something that was sent must also have gone unanswered.
        let resends_in_vain = info.retransmits >= 2 && info.peer_is_full != Some(true);
        if info.quiet >= SILENCE && (resends_in_vain || info.probes >= 2) {
            self.note();
            // The close is to be a reset, so that the kernel stops sending what it still holds.
            let _ = sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
        }
    }
}
