//! Unix sockets: long paths, and packets that carry descriptors.
#![allow(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::Result;
use crate::error::Doing;

/// The most descriptors that the kernel passes at once (`SCM_MAX_FD`).
pub const MOST_FDS: usize = 253;

type Space = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MOST_FDS), ScmCredentials(1))];

/// A new Unix socket that does not block.
pub fn new(kind: SocketType) -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, kind, flags, None).doing("create a socket")
}

pub fn pair(kind: SocketType) -> Result<(OwnedFd, OwnedFd)> {
    rustix::net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)
        .doing("create a socket pair")
}

/// Takes one waiting connection, if there is one.
pub fn accept(listener: impl AsFd) -> Result<Option<OwnedFd>> {
    loop {
        match rustix::net::accept_with(&listener, SocketFlags::CLOEXEC) {
            Err(Errno::INTR | Errno::CONNABORTED) => {}
            // A listener that was shut down says EINVAL once its queue is empty.
            Err(Errno::AGAIN | Errno::INVAL) => return Ok(None),
            accepted => return accepted.map(Some).doing("accept a connection"),
        }
    }
}

/// Calls `call` with the address of the socket file at `path`. An address holds 108 bytes, so a
/// longer path is reached through a descriptor of its directory.
pub fn at_path(
    path: &Path,
    call: impl FnOnce(&SocketAddrUnix) -> Result<(), Errno>,
) -> Result<(), Errno> {
    match (SocketAddrUnix::new(path), path.parent(), path.file_name()) {
        (Err(Errno::NAMETOOLONG), Some(directory), Some(file)) => {
            let directory =
                rustix::fs::open(directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let short = super::path_of(&directory);
            call(&SocketAddrUnix::new(short.join(file))?)
        }
        (address, ..) => call(&address?),
    }
}

/// Sends `parts` with up to [`MOST_FDS`] descriptors. It never raises SIGPIPE.
pub fn send_with_fds(
    socket: impl AsFd,
    parts: &[IoSlice<'_>],
    fds: &[BorrowedFd<'_>],
    flags: SendFlags,
) -> Result<usize, Errno> {
    let mut space: Space = [MaybeUninit::uninit(); _];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::INVAL);
    }
    rustix::net::sendmsg(socket, parts, &mut control, flags | SendFlags::NOSIGNAL)
}

/// What one read brought.
#[derive(Debug, Default)]
pub struct Received {
    pub len: usize,
    pub fds: Vec<OwnedFd>,
    /// Whether some descriptors could not be taken, as at the descriptor limit.
    pub lost_fds: bool,
    /// Whether credentials came along.
    pub stamped: bool,
}

impl Received {
    pub fn bare(len: usize) -> Self {
        Self { len, ..Self::default() }
    }
}

pub fn receive(
    socket: impl AsFd,
    buffer: IoSliceMut<'_>,
    flags: RecvFlags,
) -> Result<Received, Errno> {
    let mut space: Space = [MaybeUninit::uninit(); _];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let read =
        rustix::net::recvmsg(socket, &mut [buffer], &mut control, flags | RecvFlags::CMSG_CLOEXEC)?;
    let mut received = Received::bare(read.bytes);
    received.lost_fds = read.flags.contains(ReturnFlags::CTRUNC);
    for message in control.drain() {
        match message {
            RecvAncillaryMessage::ScmRights(passed) => received.fds.extend(passed),
            _ => received.stamped = true,
        }
    }
    Ok(received)
}

/// Reads the first waiting packet and copies of its descriptors, and leaves it queued. At the
/// descriptor limit this gives `EMFILE`, where a real read would lose the descriptors for good.
pub fn peek(socket: impl AsFd, bytes: &mut [u8]) -> Result<(usize, Vec<OwnedFd>), Errno> {
    let read = receive(socket, IoSliceMut::new(bytes), RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
    if read.lost_fds { Err(Errno::MFILE) } else { Ok((read.len, read.fds)) }
}

/// Whether the peer has yet to read something that was sent on `socket`.
pub fn has_unread(socket: impl AsFd) -> Result<bool, Errno> {
    // SAFETY: SIOCOUTQ, which shares its number with TIOCOUTQ, writes one int.
    let queued =
        unsafe { ioctl(socket, Getter::<{ libc::TIOCOUTQ as Opcode }, libc::c_int>::new()) };
    Ok(queued? > 0)
}

/// Whether a record socket's peer has stopped reading.
///
/// An empty write would be a message. One from a null pointer fails either way, and the kernel
/// looks at the shutdown before it looks at the bytes.
pub fn refuses_writes(socket: impl AsFd) -> bool {
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: the kernel checks the pointer, and answers EFAULT.
    let sent = unsafe { libc::send(socket.as_fd().as_raw_fd(), std::ptr::null(), 1, flags) };
    sent < 0 && super::last_errno() == Errno::PIPE
}
