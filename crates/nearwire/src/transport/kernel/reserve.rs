//! Buffer space that is held in reserve, so that a sender can leave a full socket or pipe without
//! waiting for its receiver.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::{socket, tcp};
use rustix::net::SocketType;
use rustix::net::sockopt::{set_socket_send_buffer_size, socket_send_buffer_size};
use rustix::pipe::{fcntl_getpipe_size, fcntl_setpipe_size};

/// The default of `fs.pipe-max-size`.
const LARGEST_PIPE: usize = 1 << 20;

/// How much of the reserve a sender takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserve {
    /// For the rest of a message. Some is left, in case an abort follows.
    Part,
    /// For the marker of an abort.
    All,
}

impl Reserve {
    /// Lets a pipe hold more than it did so far, as far as the kernel allows.
    pub fn grow_pipe(self, pipe: impl AsFd) {
        let size = fcntl_getpipe_size(&pipe).unwrap_or(LARGEST_PIPE);
        let mut wanted = if self == Self::Part { LARGEST_PIPE / 2 } else { size * 2 };
        while wanted > size && fcntl_setpipe_size(&pipe, wanted).is_err() {
            wanted /= 2;
        }
    }

    /// Lets a socket hold more than it did so far, as far as the kernel allows.
    pub fn grow_socket(self, socket: impl AsFd, is_tcp: bool) {
        let (size, largest) = (socket_send_buffer_size(&socket).unwrap_or(0), largest_buffer());
        let share = |bytes: usize| if self == Self::Part { bytes / 4 * 3 } else { bytes };
        if is_tcp {
            let _ = tcp::limit_unsent(&socket, share(size.max(largest)));
        }
        if share(largest) > size {
            // The kernel doubles the size that it is given.
            let _ = set_socket_send_buffer_size(&socket, share(largest) / 2);
        }
    }
}

/// Prepares a new sender's socket. Most sockets start well below their largest buffer, so the rest
/// is their reserve. But TCP grows its buffer by itself, often past what a program may ask for, so
/// it is made to refuse writes when half of that buffer is used.
pub fn set_aside(socket: impl AsFd, is_tcp: bool) {
    // Find this out now on every socket: it takes a descriptor, and at an abort none may be left.
    let largest = largest_buffer();
    if is_tcp && largest > 0 {
        let size = socket_send_buffer_size(&socket).unwrap_or(0);
        let _ = tcp::limit_unsent(&socket, size.max(largest) / 2);
    }
}

/// The largest send buffer that a program may ask for, or 0 if that cannot be found out now.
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
