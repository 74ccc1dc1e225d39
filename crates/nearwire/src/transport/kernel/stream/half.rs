//! One direction of a pipe or a stream socket, behind the same few calls.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use nearwire_sys::socket::Received;
use rustix::io::Errno;

use crate::error::Result;
use crate::transport::kernel::pipe::Pipe;
use crate::transport::kernel::reserve::Reserve;
use crate::transport::kernel::socket::io::Socket;

#[derive(Debug)]
pub enum StreamHalf {
    Pipe(Pipe),
    Socket(Socket),
}

impl StreamHalf {
    pub fn tcp(&self) -> Option<&Socket> {
        match self {
            Self::Socket(socket) if socket.is_tcp() => Some(socket),
            _ => None,
        }
    }

    pub fn read(&mut self, buffer: &mut [u8], block: bool) -> Result<Received, Errno> {
        match self {
            Self::Pipe(pipe) => pipe.read(buffer, block).map(Received::bare),
            Self::Socket(socket) => socket.read(buffer, block),
        }
    }

    pub fn write(
        &mut self,
        parts: &[IoSlice<'_>],
        fds: &[BorrowedFd<'_>],
        block: bool,
    ) -> Result<usize, Errno> {
        match self {
            Self::Pipe(pipe) => pipe.write(parts, block),
            Self::Socket(socket) => socket.write(parts, fds, block),
        }
    }

    /// Whether the peer has read all that was written.
    pub fn is_drained(&self) -> Result<bool> {
        match self {
            Self::Pipe(pipe) => pipe.is_drained(),
            Self::Socket(socket) => socket.is_drained(),
        }
    }

    /// Lets the kernel take more than it did so far.
    pub fn use_reserve(&self, reserve: Reserve) {
        match self {
            Self::Pipe(pipe) => reserve.grow_pipe(pipe),
            Self::Socket(socket) => reserve.grow_socket(socket, socket.is_tcp()),
        }
    }

    /// Shows a failure in a way that needs no room, and says whether it could.
    pub fn flag_abort(&self) -> bool {
        match self {
            Self::Pipe(pipe) => pipe.flag_abort(),
            Self::Socket(socket) => socket.rename_as_aborted(),
        }
    }

    /// Fails if some of the output is known to be lost.
    pub fn close_output(&self, is_between_frames: bool) -> Result<()> {
        match self {
            Self::Pipe(pipe) => pipe.close_output(is_between_frames),
            Self::Socket(socket) => socket.close_output(),
        }
    }

    /// True if the kernel holds bytes whose sender cannot learn of their loss.
    pub fn close_input(&self) -> bool {
        match self {
            Self::Pipe(pipe) => pipe.close_input(),
            Self::Socket(socket) => socket.close_input() && socket.has_input(),
        }
    }
}

impl AsFd for StreamHalf {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Pipe(pipe) => pipe.as_fd(),
            Self::Socket(socket) => socket.as_fd(),
        }
    }
}
