//! A descriptor that operations can share.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::FileType;
use rustix::net::{ipproto, sockopt};

/// A descriptor that stays open while any clone or any operation has it.
#[derive(Clone, Debug)]
pub struct Fd(Arc<Open>);

#[derive(Debug)]
struct Open {
    fd: OwnedFd,
    kind: Kind,
    /// Unique in this process, unlike a descriptor's number, which is used again after a close.
    id: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Tcp,
    OtherSocket,
    /// It has offsets, and is always ready.
    File,
    /// A pipe, a terminal, an eventfd and the like.
    Other,
}

impl Fd {
    /// Takes over a descriptor. Unless it is a file, it becomes non-blocking, and so do its
    /// duplicates.
    pub fn new(fd: impl Into<OwnedFd>) -> io::Result<Self> {
        let fd = fd.into();
        let kind = match FileType::from_raw_mode(rustix::fs::fstat(&fd)?.st_mode) {
            FileType::RegularFile | FileType::Directory | FileType::BlockDevice => Kind::File,
            FileType::Socket if sockopt::socket_protocol(&fd) == Ok(Some(ipproto::TCP)) => {
                Kind::Tcp
            }
            FileType::Socket => Kind::OtherSocket,
            _ => Kind::Other,
        };
        if kind != Kind::File {
            rustix::io::ioctl_fionbio(&fd, true)?;
        }
        Ok(Self::of_kind(fd, kind))
    }

    /// Takes over the result of an open. That used `O_NONBLOCK`, so as not to wait on a FIFO. A
    /// file has the flag cleared, because io_uring would fail with `EAGAIN` instead of waiting for
    /// a disk.
    pub(crate) fn opened(fd: OwnedFd) -> io::Result<Self> {
        let fd = Self::new(fd)?;
        if fd.kind() == Kind::File {
            rustix::io::ioctl_fionbio(&fd, false)?;
        }
        Ok(fd)
    }

    /// Takes over a descriptor of a known kind, which is non-blocking already.
    pub(crate) fn of_kind(fd: OwnedFd, kind: Kind) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(Arc::new(Open { fd, kind, id: NEXT.fetch_add(1, Ordering::Relaxed) }))
    }

    /// Gives the descriptor back, if no clone and no operation has it.
    pub fn try_unwrap(self) -> Result<OwnedFd, Self> {
        Arc::try_unwrap(self.0).map(|open| open.fd).map_err(Self)
    }

    pub(crate) fn kind(&self) -> Kind {
        self.0.kind
    }

    pub(crate) fn is_socket(&self) -> bool {
        matches!(self.0.kind, Kind::Tcp | Kind::OtherSocket)
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd.as_fd()
    }
}

impl AsRawFd for Fd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.fd.as_raw_fd()
    }
}
