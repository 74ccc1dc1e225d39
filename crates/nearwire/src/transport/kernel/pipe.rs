//! One end of a pipe or a FIFO, and what the ends tell each other through its inode.
//!
//! Nothing is added to the stream, so that any program can be at the other end. Instead:
//!
//! | | Without a name | With a name |
//! | --- | --- | --- |
//! | A read lock on byte 0 | The receiver is closing | Nearwire's receiver is open |
//! | `flock` | The sender is closing | A sender is open; with `?shared`, any number |
//! | The mode | [`ABORTED`] | [`ABORTED`] and [`UNFINISHED`] |
//!
//! Only the file's owner can change its mode. Other users' senders go without those two bits.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::close_on_fork::Private;
use nearwire_sys::{lease, mode, sigpipe};
use rustix::event::PollFlags;
use rustix::fs::{FlockOperation, Mode, flock};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};

use super::receiver_gone;
use crate::error::{Doing, Result};
use crate::wait::poller::poll_one;

/// Says that a sender failed.
pub const ABORTED: Mode = Mode::SUID;
/// Says that the stream may end inside a frame. A new sender must then wait until the receiver has
/// read to the end, or its bytes would be taken for the rest of that frame.
pub const UNFINISHED: Mode = Mode::SVTX;

#[derive(Debug)]
pub struct Pipe {
    fd: Private,
    /// A pipe has no flag that keeps one call from blocking, so its mode is switched as needed.
    blocks: Option<bool>,
    kind: Kind,
    /// Whether this sender has set [`UNFINISHED`].
    is_marked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Unnamed,
    /// A FIFO whose receiver is Nearwire's.
    Named,
    /// A FIFO that another program reads.
    Foreign,
}

impl Pipe {
    pub fn unnamed(fd: OwnedFd) -> Self {
        Self { fd: fd.into(), blocks: None, kind: Kind::Unnamed, is_marked: false }
    }

    pub fn is_unnamed(&self) -> bool {
        self.kind == Kind::Unnamed
    }

    pub fn named(fd: OwnedFd) -> Self {
        let has_our_receiver = lease::is_held(&fd, 0).unwrap_or(false);
        let kind = if has_our_receiver { Kind::Named } else { Kind::Foreign };
        Self { kind, ..Self::unnamed(fd) }
    }

    #[inline]
    fn set_blocking(&mut self, block: bool) -> Result<(), Errno> {
        if self.blocks != Some(block) {
            ioctl_fionbio(&self.fd, !block)?;
            self.blocks = Some(block);
        }
        Ok(())
    }

    #[inline]
    pub fn read(&mut self, buffer: &mut [u8], block: bool) -> Result<usize, Errno> {
        self.set_blocking(block)?;
        rustix::io::read(&self.fd, buffer)
    }

    #[inline]
    pub fn write(&mut self, parts: &[IoSlice<'_>], block: bool) -> Result<usize, Errno> {
        self.set_blocking(block)?;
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
        receiver_gone::is_drained(is_closing || self.peer_has_gone()?, self.has_bytes()?)
    }

    /// On a named FIFO, sets [`UNFINISHED`] until this sender closes between two frames.
    pub fn mark_unfinished(&mut self) {
        if self.kind != Kind::Unnamed && !self.is_marked {
            self.is_marked = true;
            mode::set(&self.fd, UNFINISHED, true);
        }
    }

    /// Whether a new sender could write right behind this one's last byte.
    pub fn admits_next_sender(&self) -> bool {
        self.kind != Kind::Unnamed && !mode::has(&self.fd, UNFINISHED)
    }

    /// Sets [`ABORTED`], and says whether the receiver will see that.
    pub fn flag_abort(&self) -> bool {
        self.kind != Kind::Foreign && mode::set(&self.fd, ABORTED, true)
    }

    pub fn sender_aborted(&self) -> bool {
        mode::has(&self.fd, ABORTED)
    }

    /// Leaves as a sender, and fails if some of the output is known to be lost.
    pub fn close_output(&self, is_between_frames: bool) -> Result<()> {
        if self.kind == Kind::Unnamed {
            // Each end shows that it is closing before it looks at the other. So if both close at
            // once with bytes unread, at least one of them notices.
            let _ = flock(&self.fd, FlockOperation::NonBlockingLockShared);
            return self.is_drained().map(drop);
        }
        let drained = self.is_drained();
        if self.is_marked && is_between_frames {
            mode::set(&self.fd, UNFINISHED, false);
        }
        // Closing would not release the lock while a child that is being started has a copy.
        let _ = flock(&self.fd, FlockOperation::Unlock);
        drained.map(drop)
    }

    /// Leaves as a receiver. True if bytes are left whose sender cannot learn of their loss.
    pub fn close_input(&self) -> bool {
        // A named FIFO may hold the bytes of senders that have gone, whoever has it open now.
        let mut sender_has_left = true;
        if self.kind == Kind::Unnamed {
            let _ = lease::share(&self.fd, true);
            let is_closing = flock(&self.fd, FlockOperation::NonBlockingLockExclusive).is_err();
            let _ = flock(&self.fd, FlockOperation::Unlock);
            let has_gone = self.peer_has_gone().unwrap_or(true);
            sender_has_left = (is_closing || has_gone) && !self.sender_aborted();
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
