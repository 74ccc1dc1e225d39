//! One direction of a pipe or a stream socket, behind the same few calls.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use rustix::net::Shutdown;

use crate::error::Doing;
use crate::sys::poller::poll_one;
use crate::sys::sigpipe;
use crate::sys::socket::Received;
use crate::wired::Socket;
use crate::{Error, Result};

#[derive(Debug)]
pub enum Conduit {
    /// A pipe has no flag for one call, so its mode is switched when the kind of call changes.
    Pipe {
        pipe: OwnedFd,
        blocks: Option<bool>,
    },
    Socket(Socket),
}

impl Conduit {
    pub fn pipe(pipe: OwnedFd) -> Self {
        Self::Pipe { pipe, blocks: None }
    }

    fn prepare(&mut self, block: bool) -> Result<(), Errno> {
        if let Self::Pipe { pipe, blocks } = self
            && *blocks != Some(block)
        {
            ioctl_fionbio(pipe, !block)?;
            *blocks = Some(block);
        }
        Ok(())
    }

    pub fn read(&mut self, buffer: &mut [u8], block: bool) -> Result<Received, Errno> {
        self.prepare(block)?;
        match self {
            Self::Pipe { pipe, .. } => rustix::io::read(pipe, buffer).map(Received::bare),
            Self::Socket(socket) => socket.read(buffer, block),
        }
    }

    pub fn write(
        &mut self,
        parts: &[IoSlice<'_>],
        fds: &[BorrowedFd<'_>],
        block: bool,
    ) -> Result<usize, Errno> {
        self.prepare(block)?;
        match self {
            Self::Pipe { pipe, .. } => sigpipe::write(pipe.as_fd(), parts),
            Self::Socket(socket) => socket.write(parts, fds, block),
        }
    }

    /// Whether the peer has read all that was written.
    pub fn is_drained(&self) -> Result<bool> {
        match self {
            Self::Socket(socket) => socket.is_drained(),
            Self::Pipe { pipe, .. } => {
                let gone = !poll_one(pipe, PollFlags::empty(), Some(Duration::ZERO))?.is_empty();
                let unread = ioctl_fionread(pipe).doing("count unread bytes")? > 0;
                if gone && unread { Err(Error::left_unread()) } else { Ok(!unread) }
            }
        }
    }

    pub fn shut(&self, direction: Shutdown) {
        if let Self::Socket(socket) = self {
            socket.shut(direction);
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
