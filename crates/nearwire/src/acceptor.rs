//! A listening socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::net::Shutdown;

use crate::deadline::Deadline;
use crate::end::{Rx, Tx};
use crate::error::Doing;
use crate::options::Options;
use crate::schemes::SocketFile;
use crate::sys::poller::{is_readable, poll_one};
use crate::sys::socket;
use crate::wired::Socket;
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub struct Acceptor {
    // Removed before the socket closes, so that it never looks stale.
    _file: Option<SocketFile>,
    socket: OwnedFd,
}

impl Acceptor {
    /// Listens on a bound socket that does not block.
    pub fn new(socket: OwnedFd, file: Option<SocketFile>) -> Result<Self> {
        rustix::net::listen(&socket, i32::MAX).doing("listen")?;
        Ok(Self { _file: file, socket })
    }

    pub fn has_callers(&self) -> bool {
        is_readable(&self.socket).unwrap_or(false)
    }

    pub fn try_accept(&self) -> Result<Option<OwnedFd>> {
        socket::accept(&self.socket)
    }

    pub fn accept(&self, options: &Options, deadline: &mut Deadline) -> Result<(Tx, Rx)> {
        loop {
            if let Some(socket) = self.try_accept()? {
                return Socket::new(socket, options)?.ends(options);
            }
            if deadline.passed() {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            poll_one(&self.socket, PollFlags::IN, deadline.left())?;
        }
    }

    /// Stops listening, even if a forked child has a copy of the socket.
    pub fn close(&self) -> Result<()> {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        while let Ok(Some(_)) = self.try_accept() {}
        Ok(())
    }
}

impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
