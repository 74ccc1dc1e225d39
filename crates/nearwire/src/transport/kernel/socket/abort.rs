//! How a socket shows that its sender failed, without adding to what other programs read.
//!
//! | Socket | Sign |
//! | --- | --- |
//! | Unix, without a name | It takes an abstract name, which its peer sees. That needs no room |
//! | Unix, accepted | An empty record or an urgent byte, with a memfd of a certain name |
//! | TCP | An urgent byte, which reads pass over but the kernel counts |

use std::io::IoSlice;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::{fd, socket, tcp};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{self, SendFlags, SocketAddrUnix};

use super::Socket;
use crate::address::scheme::Scheme;

const SIGN: &str = "nearwire-aborted";

impl Socket {
    /// Gives the sign that needs no room, and says whether this socket can.
    pub fn rename_as_aborted(&self) -> bool {
        let name = format!("{SIGN}-{:x}", nearwire_sys::random());
        let name = SocketAddrUnix::new_abstract_name(name.as_bytes());
        matches!(self.scheme(), Scheme::Unix | Scheme::Seqpacket)
            && name.and_then(|name| net::bind(self, &name)).is_ok()
    }

    /// Gives the sign that follows the last message, and says whether it went.
    pub fn send_abort_sign(&self) -> bool {
        let (bytes, flags): (&[u8], _) = match self.scheme() {
            Scheme::Unix | Scheme::Tcp => (&[0], SendFlags::DONTWAIT | SendFlags::OOB),
            Scheme::Seqpacket => (&[], SendFlags::DONTWAIT),
            _ => return false,
        };
        let sign = match self.scheme() {
            Scheme::Tcp => None,
            _ => match fd::create(|| memfd_create(SIGN, MemfdFlags::CLOEXEC)) {
                Ok(sign) => Some(sign),
                Err(_) => return false,
            },
        };
        let fds = sign.as_ref().map(AsFd::as_fd);
        socket::send_with_fds(self, &[IoSlice::new(bytes)], fds.as_slice(), flags).is_ok()
    }

    /// Whether a read brought the sign, which is then noted.
    pub fn note_abort_sign(&self, fds: &[OwnedFd]) -> bool {
        let [fd] = fds else { return false };
        let name = std::fs::read_link(nearwire_sys::file::path_of(fd)).unwrap_or_default();
        let is_sign = name.as_os_str() == &*format!("/memfd:{SIGN} (deleted)");
        self.0.peer_aborted.fetch_or(is_sign, Relaxed);
        is_sign
    }

    /// Whether the peer of a Unix socket gave a sign.
    pub fn peer_aborted(&self) -> bool {
        let name = net::getpeername(self).ok().flatten();
        let name = name.and_then(|name| SocketAddrUnix::try_from(name).ok());
        let name = name.as_ref().and_then(SocketAddrUnix::abstract_name);
        self.0.peer_aborted.load(Relaxed)
            || name.is_some_and(|name| name.starts_with(SIGN.as_bytes()))
    }

    /// Whether a TCP stream that ended after `read` bytes also had an urgent one.
    pub fn had_urgent_byte(&self, read: u64) -> bool {
        // The FIN counts as a byte too.
        tcp::info(self).is_ok_and(|info| info.received == Some(read + 2))
    }
}
