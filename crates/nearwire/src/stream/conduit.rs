//! One direction of a pipe or a stream socket, behind the same few calls.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use crate::error::Doing;
use crate::sys::poller::poll_one;
use crate::sys::{sigpipe, socket};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub enum Conduit {
    /// A pipe has no flag for one call, so its mode is switched when the kind of call changes.
    Pipe { pipe: OwnedFd, blocks: bool },
    /// Shared with the other direction. It stays in blocking mode.
    Socket(Arc<Socket>),
}

#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    /// Whether the peer went with bytes unread. The kernel says so once, to whichever call is first.
    reset: AtomicBool,
}

impl Socket {
    fn note<T>(&self, result: Result<T, Errno>) -> Result<T, Errno> {
        if let Err(Errno::CONNRESET) = result {
            self.reset.store(true, Ordering::Relaxed);
        }
        result
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Conduit {
    pub fn pipe(pipe: OwnedFd) -> Self {
        Self::Pipe { pipe, blocks: true }
    }

    pub fn socket(socket: OwnedFd) -> (Self, Self) {
        let socket = Arc::new(Socket { fd: socket, reset: AtomicBool::new(false) });
        (Self::Socket(Arc::clone(&socket)), Self::Socket(socket))
    }

    fn prepare(&mut self, block: bool) -> Result<(), Errno> {
        if let Self::Pipe { pipe, blocks } = self
            && *blocks != block
        {
            ioctl_fionbio(pipe, !block)?;
            *blocks = block;
        }
        Ok(())
    }

    pub fn read(&mut self, buffer: &mut [u8], block: bool) -> Result<usize, Errno> {
        self.prepare(block)?;
        match self {
            Self::Pipe { pipe, .. } => rustix::io::read(pipe, buffer),
            Self::Socket(socket) => {
                let flags = if block { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
                socket.note(rustix::net::recv(&*socket, buffer, flags)).map(|(count, _)| count)
            }
        }
    }

    pub fn write(&mut self, parts: &[IoSlice<'_>], block: bool) -> Result<usize, Errno> {
        self.prepare(block)?;
        let flags = if block { SendFlags::empty() } else { SendFlags::DONTWAIT };
        match (self, parts) {
            (Self::Pipe { pipe, .. }, _) => sigpipe::write(pipe.as_fd(), parts),
            (Self::Socket(socket), [part]) => {
                socket.note(rustix::net::send(&*socket, part, flags | SendFlags::NOSIGNAL))
            }
            (Self::Socket(socket), _) => {
                socket.note(socket::send_with_fds(&*socket, parts, &[], flags))
            }
        }
    }

    /// Waits up to `pause`, and says whether the peer has read all that was written.
    pub fn is_drained(&self, pause: Duration) -> Result<bool> {
        let mut gone = !poll_one(self, PollFlags::empty(), Some(pause))?.is_empty();
        let (unread, discarded) = match self {
            Self::Pipe { pipe, .. } => (ioctl_fionread(pipe).map(|bytes| bytes > 0), false),
            Self::Socket(socket) => {
                // A peer that only stops reading raises no event, but writing fails.
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                gone |=
                    matches!(socket.note(rustix::net::send(socket, &[], flags)), Err(Errno::PIPE));
                // Closing a socket discards what it had not read, and leaves an error with its peer.
                let unread = socket::has_unread(socket);
                let _ =
                    socket.note(rustix::net::sockopt::socket_error(socket).and_then(|error| error));
                (unread, socket.reset.load(Ordering::Relaxed))
            }
        };
        let unread = unread.doing("count unread bytes")?;
        if discarded || (gone && unread) {
            return Err(Error::new(
                ErrorKind::Closed,
                "the receiver went before it took every message",
            ));
        }
        Ok(!unread)
    }

    /// Ends this direction of a socket, even if a forked child has a copy.
    pub fn shut(&self, direction: Shutdown) {
        if let Self::Socket(socket) = self {
            let _ = rustix::net::shutdown(socket, direction);
        }
    }
}

impl AsFd for Conduit {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Pipe { pipe, .. } => pipe.as_fd(),
            Self::Socket(socket) => socket.as_fd(),
        }
    }
}
