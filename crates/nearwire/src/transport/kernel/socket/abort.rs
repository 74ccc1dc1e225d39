//! How a socket shows that its sender failed, without adding to what other programs read.
//!
//! | Socket | How |
//! | --- | --- |
//! | Unix, without a name | It takes an abstract name, which its peer sees. That needs no room |
//! | Unix, accepted | A marker: an empty record or an urgent byte, with a memfd of a known name |
//! | TCP | A marker: an urgent byte, which reads pass over but the kernel counts |

use std::io::IoSlice;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nearwire_sys::{fd, socket, tcp};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::net::{self, SendFlags, SocketAddrUnix};

use super::io::Socket;

/// The memfd's name, and the start of the abstract one.
const ABORTED: &str = "nearwire-aborted";

impl Socket {
    /// Takes the name that shows an abort, and says whether this socket could.
    pub fn rename_as_aborted(&self) -> bool {
        let name = format!("{ABORTED}-{:x}", nearwire_sys::random());
        let name = SocketAddrUnix::new_abstract_name(name.as_bytes());
        self.kind.is_unix_connection() && name.and_then(|name| net::bind(self, &name)).is_ok()
    }

    /// Sends the marker behind the last message, and says whether it went.
    pub fn send_abort_marker(&self) -> bool {
        let send = |bytes: &[u8], fds: &[_], flags| {
            socket::send_with_fds(self, &[IoSlice::new(bytes)], fds, flags | SendFlags::DONTWAIT)
        };
        if !self.kind.is_unix_connection() {
            return self.has_urgent_bytes() && send(&[0], &[], SendFlags::OOB).is_ok();
        }
        let Ok(memfd) = fd::create(|| memfd_create(ABORTED, MemfdFlags::CLOEXEC)) else {
            return false;
        };
        let fds = [memfd.as_fd()];
        if !self.kind.is_stream() {
            return send(&[], &fds, SendFlags::empty()).is_ok();
        }
        match send(&[0], &fds, SendFlags::OOB) {
            // Unix sockets have urgent bytes only since Linux 5.15, and not in every build of it.
            Err(Errno::OPNOTSUPP) => send(&[0], &fds, SendFlags::empty()).is_ok(),
            sent => sent.is_ok(),
        }
    }

    /// Whether this is TCP as Linux has it. gVisor, which counts no output, would send an urgent byte
    /// as an ordinary one. Under qemu-user, a receiver is not shown the count that reveals it.
    fn has_urgent_bytes(&self) -> bool {
        let counts_input = || tcp::info(self).is_ok_and(|info| info.received.is_some());
        self.is_tcp() && self.counts_output() && counts_input()
    }

    /// Whether the descriptors of a read are the marker's, which is then remembered.
    pub fn note_abort_marker(&self, fds: &[OwnedFd]) -> bool {
        let [fd] = fds else { return false };
        let name = std::fs::read_link(nearwire_sys::file::path_of(fd)).unwrap_or_default();
        let is_marker = name.as_os_str() == &*format!("/memfd:{ABORTED} (deleted)");
        self.state.peer_aborted.fetch_or(is_marker, Relaxed);
        is_marker
    }

    /// Whether the peer of a Unix socket has shown an abort, in either way.
    pub fn peer_aborted(&self) -> bool {
        let name = net::getpeername(self).ok().flatten();
        let name = name.and_then(|name| SocketAddrUnix::try_from(name).ok());
        let name = name.as_ref().and_then(SocketAddrUnix::abstract_name);
        let is_renamed = name.is_some_and(|name| name.starts_with(ABORTED.as_bytes()));
        is_renamed || self.state.peer_aborted.load(Relaxed)
    }

    /// Whether a TCP stream that ended after `bytes_read` also had an urgent byte.
    pub fn had_urgent_byte(&self, bytes_read: u64) -> bool {
        // The kernel counts one for the urgent byte, and one for the FIN.
        tcp::info(self).is_ok_and(|info| info.received == Some(bytes_read + 2))
    }

    /// Resets a TCP connection in both directions. Bytes that have not left are discarded. False if
    /// that happens only when the socket is closed, as in gVisor.
    pub fn reset(&self) -> bool {
        let is_reset = net::connect_unspec(self).is_ok();
        if !is_reset {
            let _ = net::sockopt::set_socket_linger(self, Some(Duration::ZERO));
        }
        is_reset
    }

    pub fn was_reset(&self) -> bool {
        self.state.was_reset.load(Relaxed)
    }
}
