//! One end of a pipe or a FIFO, and what the ends tell each other through its inode.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::private::Private;
use nearwire_sys::{lease, mode, sigpipe};
use rustix::event::PollFlags;
use rustix::fs::{FlockOperation, Mode, flock};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use rustix::pipe::{fcntl_getpipe_size, fcntl_setpipe_size};

use crate::error::{Doing, Error, Result};
use crate::transport::kernel::room::Room;
use crate::wait::poller::poll_one;

/// The mode bit that says that a sender failed. It has no other meaning on a pipe.
pub const ABORTED: Mode = Mode::SUID;
/// The default of `fs.pipe-max-size`.
const LARGEST: usize = 1 << 20;

#[derive(Debug)]
pub struct Pipe {
    fd: Private,
    /// A pipe has no flag for one call, so its mode is switched when the kind of call changes.
    blocks: Option<bool>,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// It has two ends, and each takes a lock to show that it is closing.
    Unnamed,
    /// A FIFO whose receiver is Nearwire's, and holds a lock until it closes.
    Named,
    /// A FIFO that another program reads.
    Foreign,
}

impl Pipe {
    pub fn unnamed(fd: OwnedFd) -> Self {
        Self { fd: fd.into(), blocks: None, kind: Kind::Unnamed }
    }

    pub fn named(fd: OwnedFd) -> Self {
        let kind =
            if lease::is_held(&fd, 0).unwrap_or(false) { Kind::Named } else { Kind::Foreign };
        Self { fd: fd.into(), blocks: None, kind }
    }

    #[inline]
    fn prepare(&mut self, block: bool) -> Result<(), Errno> {
        if self.blocks != Some(block) {
            ioctl_fionbio(&self.fd, !block)?;
            self.blocks = Some(block);
        }
        Ok(())
    }

    #[inline]
    pub fn read(&mut self, buffer: &mut [u8], block: bool) -> Result<usize, Errno> {
        self.prepare(block)?;
        rustix::io::read(&self.fd, buffer)
    }

    #[inline]
    pub fn write(&mut self, parts: &[IoSlice<'_>], block: bool) -> Result<usize, Errno> {
        self.prepare(block)?;
        sigpipe::write(self.fd.as_fd(), parts)
    }

    fn peer_has_gone(&self) -> Result<bool> {
        Ok(!poll_one(&self.fd, PollFlags::empty(), Some(Duration::ZERO))?.is_empty())
    }

    fn has_bytes(&self) -> Result<bool> {
        Ok(ioctl_fionread(&self.fd).doing("count unread bytes")? > 0)
    }

    pub fn is_drained(&self) -> Result<bool> {
        let is_closing = match self.kind {
            Kind::Unnamed => lease::is_held(&self.fd, 0).unwrap_or(false),
            Kind::Named => !lease::is_held(&self.fd, 0).unwrap_or(true),
            Kind::Foreign => false,
        };
        let gone = is_closing || self.peer_has_gone()?;
        let unread = self.has_bytes()?;
        if gone && unread { Err(Error::left_unread()) } else { Ok(!unread) }
    }

    /// Lets the kernel take more than it did so far.
    pub fn widen(&self, room: Room) {
        let size = fcntl_getpipe_size(&self.fd).unwrap_or(LARGEST);
        let mut wanted = if room == Room::ForTail { LARGEST / 2 } else { size * 2 };
        while wanted > size && fcntl_setpipe_size(&self.fd, wanted).is_err() {
            wanted /= 2;
        }
    }

    /// Shows a failure outside the stream, and says whether it could. Only the pipe's owner can.
    pub fn flag_abort(&self) -> bool {
        self.kind != Kind::Foreign && mode::set(&self.fd, ABORTED, true)
    }

    pub fn peer_aborted(&self) -> bool {
        mode::has(&self.fd, ABORTED)
    }

    /// Fails if some of the output is known to be lost.
    pub fn close_output(&self) -> Result<()> {
        if self.kind == Kind::Unnamed {
            let _ = flock(&self.fd, FlockOperation::NonBlockingLockShared);
        }
        self.is_drained().map(drop)
    }

    /// True if bytes are left whose sender cannot learn of their loss.
    pub fn close_input(&self) -> bool {
        // A FIFO may hold the bytes of senders that have gone, whoever has it open now.
        let mut sender_has_left = true;
        if self.kind == Kind::Unnamed {
            let _ = lease::share(&self.fd, true);
            let is_closing = flock(&self.fd, FlockOperation::NonBlockingLockExclusive).is_err();
            let _ = flock(&self.fd, FlockOperation::Unlock);
            let has_gone = self.peer_has_gone().unwrap_or(true);
            sender_has_left = (is_closing || has_gone) && !self.peer_aborted();
        }
        sender_has_left && self.has_bytes().unwrap_or(false)
    }
}

impl AsFd for Pipe {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
