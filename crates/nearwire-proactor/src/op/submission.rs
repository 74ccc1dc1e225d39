//! The operations that can be submitted.

use std::ffi::CString;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{SocketAddrAny, SocketAddrUnix};

use crate::op::fd::{Fd, Kind};

/// No read asks for more. Linux moves a little under 2 GiB in one call.
const MAX_READ: usize = 1 << 30;
/// `IOV_MAX`.
const MAX_PARTS: usize = 1024;

/// An operation that has not been submitted yet. Each says which [`Done`](crate::Done) it gives.
///
/// Operations that are under way together finish in any order, also on one descriptor. So a stream
/// should have one read and one write at a time.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Op {
    pub(crate) work: Work,
    /// An error in its arguments, with which it completes at once.
    pub(crate) error: Option<Errno>,
}

/// An operation's arguments, with the buffers and descriptors that it owns.
#[derive(Debug)]
pub(crate) enum Work {
    Accept { fd: Fd, each: bool },
    Connect { fd: Option<Fd>, address: Option<Box<SocketAddrAny>> },
    Read { fd: Fd, buffer: Vec<u8>, len: usize, offset: Option<u64> },
    Receive { fd: Fd, each: bool },
    Write { fd: Fd, parts: Vec<Bytes>, offset: Option<u64>, more: bool },
    SendFile { fd: Fd, file: Fd, offset: u64, len: usize },
    Open { path: CString, flags: OFlags },
    Stat { fd: Option<Fd>, path: CString },
    Close { fd: Option<Fd> },
    Poll { fd: Fd, interest: Interest },
    Timer { at: Option<Instant> },
}

/// What a poll waits for. An error or a hang-up ends it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// A read would not block.
    Readable,
    /// A write would not block.
    Writable,
}

/// How to open a file. A new one gets mode 0666, less the umask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// To read.
    Read,
    /// To read and write one that exists.
    Update,
    /// To read and write, made new or empty.
    Create,
    /// To write at its end, made if it is missing.
    Append,
}

impl Op {
    fn new(work: Work) -> Self {
        Self { work, error: None }
    }

    /// Makes it fail with `why` if it is `refused`. The first such error is kept.
    fn fail_if(mut self, refused: bool, why: Errno) -> Self {
        self.error = self.error.or(refused.then_some(why));
        self
    }

    /// Accepts a connection: `Opened`.
    pub fn accept(listener: &Fd) -> Self {
        Self::new(Work::Accept { fd: listener.clone(), each: false })
    }

    /// Gives a handler `Opened` for each connection, until one is an error.
    pub fn accept_each(listener: &Fd) -> Self {
        Self::new(Work::Accept { fd: listener.clone(), each: true })
    }

    /// Makes a TCP connection: `Opened`.
    pub fn connect(address: SocketAddr) -> Self {
        Self::new(Work::Connect { fd: None, address: Some(Box::new(address.as_any())) })
    }

    /// Connects to a Unix stream socket: `Opened`. If its backlog is full, that is `WouldBlock`.
    pub fn connect_unix(path: impl AsRef<Path>) -> Self {
        let address = SocketAddrUnix::new(path.as_ref()).map(|address| Box::new(address.as_any()));
        let error = address.as_ref().err().copied();
        Self { work: Work::Connect { fd: None, address: address.ok() }, error }
    }

    /// Adds up to `len` bytes to the end of `buffer`, which grows if it must: `Read`.
    pub fn read(fd: &Fd, mut buffer: Vec<u8>, len: usize) -> Self {
        let len = len.min(MAX_READ);
        let no_room = buffer.try_reserve(len).is_err();
        Self::new(Work::Read { fd: fd.clone(), buffer, len, offset: None })
            .fail_if(no_room, Errno::NOMEM)
    }

    /// Reads from a socket into one of the proactor's own buffers: `Received`. It takes no buffer
    /// while it waits, so an idle connection needs none.
    pub fn receive(socket: &Fd) -> Self {
        Self::new(Work::Receive { fd: socket.clone(), each: false })
            .fail_if(!socket.is_socket(), Errno::NOTSOCK)
    }

    /// Gives a handler `Received` for all that comes, until one is empty or an error.
    pub fn receive_each(socket: &Fd) -> Self {
        Self::new(Work::Receive { fd: socket.clone(), each: true })
            .fail_if(!socket.is_socket(), Errno::NOTSOCK)
    }

    /// Writes some of `bytes`, or all: `Written`.
    pub fn write(fd: &Fd, bytes: impl Into<Bytes>) -> Self {
        Self::write_vectored(fd, vec![bytes.into()])
    }

    /// Writes from the first 1,024 `parts` as if they were one: `Written`.
    pub fn write_vectored(fd: &Fd, mut parts: Vec<Bytes>) -> Self {
        parts.retain(|part| !part.is_empty());
        Self::new(Work::Write { fd: fd.clone(), parts, offset: None, more: false })
    }

    /// Has a read or write of a file start at `offset`, and leave the file's position alone.
    pub fn at(mut self, start: u64) -> Self {
        let (Work::Read { fd, offset, .. } | Work::Write { fd, offset, .. }) = &mut self.work
        else {
            return self.fail_if(true, Errno::INVAL);
        };
        *offset = Some(start);
        let seekable = fd.kind() == Kind::File;
        self.fail_if(!seekable, Errno::SPIPE).fail_if(i64::try_from(start).is_err(), Errno::INVAL)
    }

    /// Says of a write to TCP whether more bytes or the close follow at once, so that they can
    /// share a packet.
    pub fn more(mut self, follows: bool) -> Self {
        if let Work::Write { fd, more, .. } = &mut self.work {
            *more = follows && fd.kind() == Kind::Tcp;
        }
        self
    }

    /// Sends up to `len` bytes of a file without copying them: `Sent`. The thread waits for any
    /// that are not in the page cache. If the peer has left, the kernel raises SIGPIPE, which Rust
    /// programs ignore by default.
    pub fn send_file(socket: &Fd, file: &Fd, offset: u64, len: usize) -> Self {
        let len = len.min(MAX_READ);
        Self::new(Work::SendFile { fd: socket.clone(), file: file.clone(), offset, len })
    }

    /// Opens a file: `Opened`. It does not wait for the other end of a FIFO.
    pub fn open(path: impl AsRef<Path>, access: Access) -> Self {
        let flags = match access {
            Access::Read => OFlags::RDONLY,
            Access::Update => OFlags::RDWR,
            Access::Create => OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC,
            Access::Append => OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND,
        };
        let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::LARGEFILE;
        Self::on_path(path.as_ref(), |path| Work::Open { path, flags })
    }

    /// Looks up a file, through any symbolic links: `Stat`.
    pub fn stat(path: impl AsRef<Path>) -> Self {
        Self::on_path(path.as_ref(), |path| Work::Stat { fd: None, path })
    }

    /// Looks up an open file: `Stat`.
    pub fn stat_open(fd: &Fd) -> Self {
        Self::new(Work::Stat { fd: Some(fd.clone()), path: CString::default() })
    }

    fn on_path(path: &Path, work: impl FnOnce(CString) -> Work) -> Self {
        let path = CString::new(path.as_os_str().as_bytes());
        let has_nul = path.is_err();
        Self::new(work(path.unwrap_or_default())).fail_if(has_nul, Errno::INVAL)
    }

    /// Closes a descriptor and, unlike dropping it, reports how that went: `Closed`. If a clone or
    /// another operation has it, the result is `ResourceBusy`, and it closes with the last of
    /// those. This cannot be cancelled.
    pub fn close(fd: Fd) -> Self {
        Self::new(Work::Close { fd: Some(fd) })
    }

    /// Waits until a descriptor is ready: `Ready`.
    pub fn poll(fd: &Fd, interest: Interest) -> Self {
        Self::new(Work::Poll { fd: fd.clone(), interest })
    }

    /// Waits for this long from now: `Elapsed`.
    pub fn sleep(time: Duration) -> Self {
        Self::new(Work::Timer { at: Instant::now().checked_add(time) })
    }

    /// Waits until then: `Elapsed`.
    pub fn sleep_until(at: Instant) -> Self {
        Self::new(Work::Timer { at: Some(at) })
    }
}

impl Work {
    /// What to wait for when an attempt would block.
    pub fn awaits(&self) -> Option<(&Fd, Interest)> {
        match self {
            Self::Accept { fd, .. } | Self::Read { fd, .. } | Self::Receive { fd, .. } => {
                Some((fd, Interest::Readable))
            }
            Self::Connect { fd: Some(fd), .. }
            | Self::Write { fd, .. }
            | Self::SendFile { fd, .. } => Some((fd, Interest::Writable)),
            Self::Poll { fd, interest } => Some((fd, *interest)),
            _ => None,
        }
    }

    pub fn repeats(&self) -> bool {
        matches!(self, Self::Accept { each: true, .. } | Self::Receive { each: true, .. })
    }

    pub fn only_once(&mut self) {
        if let Self::Accept { each, .. } | Self::Receive { each, .. } = self {
            *each = false;
        }
    }

    /// Whether it moves no bytes. Such an operation completes at once, because the kernel's answer
    /// would depend on the kind of descriptor.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Read { len, .. } | Self::SendFile { len, .. } => *len == 0,
            Self::Write { parts, .. } => parts.is_empty(),
            _ => false,
        }
    }
}

/// The parts that one call can write.
pub(crate) fn writable_parts(parts: &[Bytes]) -> &[Bytes] {
    &parts[..parts.len().min(MAX_PARTS)]
}
