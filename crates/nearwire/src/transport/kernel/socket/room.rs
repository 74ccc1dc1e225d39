//! Room in reserve, so that a sender can leave a full socket without waiting for its receiver.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::{socket, tcp};
use rustix::net::SocketType;
use rustix::net::sockopt::{set_socket_send_buffer_size, socket_send_buffer_size};

use super::Socket;
use crate::address::scheme::Scheme;
use crate::transport::kernel::room::Room;

/// The largest send buffer that may be asked for, or 0 if that cannot be found out now.
fn largest_buffer() -> usize {
    static KNOWN: AtomicUsize = AtomicUsize::new(0);
    if KNOWN.load(Relaxed) == 0
        && let Ok(trial) = socket::new(SocketType::DGRAM)
        && set_socket_send_buffer_size(&trial, 1 << 29).is_ok()
    {
        KNOWN.store(socket_send_buffer_size(&trial).unwrap_or(0), Relaxed);
    }
    KNOWN.load(Relaxed)
}

impl Socket {
    /// TCP grows its buffer by itself, often past what may be asked for. So the reserve is made by
    /// refusing writes before that buffer is full.
    pub(super) fn keep_reserve(&self) {
        // Asked now on every scheme, because the abort may be for a lack of descriptors.
        let largest = largest_buffer();
        if self.scheme() == Scheme::Tcp && largest > 0 {
            let size = socket_send_buffer_size(self).unwrap_or(0);
            let _ = tcp::limit_unsent(self, size.max(largest) / 2);
        }
    }

    /// Lets the kernel take more than it did so far.
    pub fn widen(&self, room: Room) {
        let (size, largest) = (socket_send_buffer_size(self).unwrap_or(0), largest_buffer());
        let share = |bytes: usize| if room == Room::ForTail { bytes / 4 * 3 } else { bytes };
        if self.scheme() == Scheme::Tcp {
            let _ = tcp::limit_unsent(self, share(size.max(largest)));
        }
        if share(largest) > size {
            // The kernel doubles the number.
            let _ = set_socket_send_buffer_size(self, share(largest) / 2);
        }
    }
}
