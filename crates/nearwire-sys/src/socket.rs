//! Unix sockets: long paths, the peer's identity, and packets that carry descriptors.
#![allow(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::sockopt::set_socket_passcred;
use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType, UCred,
};
use rustix::process::{Pid, getegid, geteuid, getpid};

use crate::error::{Doing, Result, last_errno};
use crate::fd;
use crate::sockopt::{Query, get_option, set_option};

/// The most descriptors that the kernel passes at once (`SCM_MAX_FD`).
pub const MOST_FDS: usize = 253;

/// How many supplementary groups few users exceed, and how many none can (`NGROUPS_MAX`).
const USUAL_GROUPS: usize = 64;
const MOST_GROUPS: usize = 65_536;

/// Room for the most descriptors, and for a timestamp, which is no larger than credentials twice.
type Space = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MOST_FDS), ScmCredentials(2))];

/// A new Unix socket that does not block.
pub fn new(kind: SocketType) -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    fd::create(|| rustix::net::socket_with(AddressFamily::UNIX, kind, flags, None))
        .doing("create a socket")
}

/// Two Unix sockets that are connected to each other, and that block.
pub fn pair(kind: SocketType) -> Result<(OwnedFd, OwnedFd)> {
    fd::create_pair(|| {
        rustix::net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)
    })
    .doing("create a socket pair")
}

/// Takes one waiting connection, if there is one.
pub fn accept(listener: impl AsFd) -> Result<Option<OwnedFd>> {
    loop {
        match fd::create(|| rustix::net::accept_with(&listener, SocketFlags::CLOEXEC)) {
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
            let directory = fd::open(directory, OFlags::PATH, Mode::empty())?;
            let short = crate::file::path_of(&directory);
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

/// Like [`send_with_fds`], with this process's identity, which the kernel checks.
pub fn send_with_identity(
    socket: impl AsFd,
    bytes: &[u8],
    fds: &[BorrowedFd<'_>],
) -> Result<usize, Errno> {
    let mut space: Space = [MaybeUninit::uninit(); _];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let own = UCred { pid: getpid(), uid: geteuid(), gid: getegid() };
    let fits = control.push(SendAncillaryMessage::ScmCredentials(own))
        && (fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds)));
    if !fits {
        return Err(Errno::INVAL);
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags)
}

/// Who sent the first waiting packet, if that came from [`send_with_identity`].
pub fn peek_identity(socket: impl AsFd) -> Option<Identity> {
    // The kernel shows an identity only while this option is set, which slows every packet.
    set_socket_passcred(&socket, true).ok()?;
    let read = receive(&socket, IoSliceMut::new(&mut [0]), RecvFlags::PEEK | RecvFlags::DONTWAIT);
    let _ = set_socket_passcred(&socket, false);
    // A packet without an identity shows no process, and the user `nobody`.
    read.ok()?.sender.filter(|sender| sender.pid.is_some())
}

/// What one read brought.
#[derive(Debug, Default)]
pub struct Received {
    /// How many bytes came. With `MSG_TRUNC` it is the record's whole length.
    pub len: usize,
    /// The descriptors that came with them.
    pub fds: Vec<OwnedFd>,
    /// Whether some descriptors could not be taken, as at the descriptor limit.
    pub lost_fds: bool,
    /// Whether a timestamp came along; see [`stamp_records`].
    pub stamped: bool,
    /// Who sent it, if the socket has `SO_PASSCRED`.
    pub sender: Option<Identity>,
}

impl Received {
    /// `len` bytes and nothing else.
    pub fn bare(len: usize) -> Self {
        Self { len, ..Self::default() }
    }
}

/// Who is at the other end of a Unix socket, as the kernel vouches.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// The process, unless it lives in a namespace that this process cannot see into.
    pub pid: Option<Pid>,
    /// Its user id.
    pub user: u32,
    /// Its primary group's id.
    pub group: u32,
}

impl Identity {
    /// Reads a `struct ucred`.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let [pid, user, group] = *bytes.as_chunks().0.first_chunk()?;
        Some(Self {
            pid: Pid::from_raw(i32::from_ne_bytes(pid)),
            user: u32::from_ne_bytes(user),
            group: u32::from_ne_bytes(group),
        })
    }
}

/// Who made or listens on the other end of a connection.
pub fn peer_identity(socket: impl AsFd) -> Result<Identity, Errno> {
    let mut buffer = [0; size_of::<libc::ucred>()];
    let credentials = get_option(socket, Query::PeerCredentials, &mut buffer)?;
    Identity::parse(credentials).ok_or(Errno::INVAL)
}

/// The peer's supplementary groups, or none if the kernel will not say.
pub fn peer_groups(socket: impl AsFd) -> Vec<u32> {
    let read = |most: usize| {
        let mut buffer = vec![0; most * size_of::<u32>()];
        let groups = get_option(&socket, Query::PeerGroups, &mut buffer)?;
        Ok(groups.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect())
    };
    match read(USUAL_GROUPS) {
        Err(Errno::RANGE) => read(MOST_GROUPS).unwrap_or_default(),
        groups => groups.unwrap_or_default(),
    }
}

/// Makes a timestamp come with every record. It is the cheapest mark that tells an empty record
/// from the end of the connection.
pub fn stamp_records(socket: impl AsFd) -> Result<(), Errno> {
    set_option::<libc::c_int>(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMP, &1)
}

/// Reads bytes, and the control messages that come with them. It does not use rustix's `recvmsg`,
/// which hides the control messages that it does not know, such as a timestamp.
pub fn receive(
    socket: impl AsFd,
    mut buffer: IoSliceMut<'_>,
    flags: RecvFlags,
) -> Result<Received, Errno> {
    let mut space = [MaybeUninit::<libc::cmsghdr>::uninit();
        size_of::<Space>().div_ceil(size_of::<libc::cmsghdr>())];
    let flags = (flags | RecvFlags::CMSG_CLOEXEC).bits() as libc::c_int;
    // SAFETY: zeroes are a valid `msghdr`, and an `IoSliceMut` is an `iovec`. The kernel fills the
    // control space with whole messages, and each descriptor in them is newly opened for us.
    unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        header.msg_iov = (&raw mut buffer).cast();
        header.msg_iovlen = 1;
        header.msg_control = space.as_mut_ptr().cast();
        header.msg_controllen = size_of_val(&space) as _;
        let len = libc::recvmsg(socket.as_fd().as_raw_fd(), &raw mut header, flags);
        let len = usize::try_from(len).map_err(|_| last_errno())?;
        let mut received = Received::bare(len);
        received.lost_fds = header.msg_flags & libc::MSG_CTRUNC != 0;
        let mut control = libc::CMSG_FIRSTHDR(&header);
        while !control.is_null() {
            let len = (*control).cmsg_len as usize - libc::CMSG_LEN(0) as usize;
            let data = std::slice::from_raw_parts(libc::CMSG_DATA(control), len);
            match ((*control).cmsg_level, (*control).cmsg_type) {
                (libc::SOL_SOCKET, libc::SCM_RIGHTS) => {
                    for &number in data.as_chunks().0 {
                        match fd::raise(OwnedFd::from_raw_fd(RawFd::from_ne_bytes(number))) {
                            Ok(passed) => received.fds.push(passed),
                            Err(_) => received.lost_fds = true,
                        }
                    }
                }
                (libc::SOL_SOCKET, libc::SCM_CREDENTIALS) => {
                    received.sender = Identity::parse(data)
                }
                _ => received.stamped = true,
            }
            control = libc::CMSG_NXTHDR(&header, control);
        }
        Ok(received)
    }
}

/// Reads the first waiting packet and copies of its descriptors, and leaves it queued. At the
/// descriptor limit this gives `EMFILE`, where a real read would lose the descriptors for good.
pub fn peek(socket: impl AsFd, bytes: &mut [u8]) -> Result<(usize, Vec<OwnedFd>), Errno> {
    let read = receive(socket, IoSliceMut::new(bytes), RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
    if read.lost_fds { Err(Errno::MFILE) } else { Ok((read.len, read.fds)) }
}

/// Whether the peer has yet to read something that was sent on `socket`.
pub fn has_unread(socket: impl AsFd) -> Result<bool, Errno> {
    Ok(queued(socket)? > 0)
}

/// How much of what was sent the kernel still holds. Some sandboxes will not say, as gVisor on TCP.
pub fn queued(socket: impl AsFd) -> Result<usize, Errno> {
    // SAFETY: SIOCOUTQ, which shares its number with TIOCOUTQ, writes one int.
    let queued =
        unsafe { ioctl(socket, Getter::<{ libc::TIOCOUTQ as Opcode }, libc::c_int>::new()) };
    Ok(queued? as usize)
}

/// Fails as a write to a record socket would if its peer has stopped reading, and sends nothing.
///
/// An empty write cannot serve, because it would be a message. So this writes from a page that
/// cannot be read. The kernel checks for a shutdown before it reads the bytes, and so answers
/// `EPIPE` if there was one, and otherwise `EFAULT`. A null pointer would do as well, but valgrind
/// reports that as an error in the user's program.
pub fn probe_write(socket: impl AsFd) -> Result<(), Errno> {
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    let Ok(page) = crate::mapping::Mapping::new(None, 1, false) else { return Ok(()) };
    let byte = page.at(0, 1).cast();
    // SAFETY: nothing else uses the page.
    if unsafe { libc::mprotect(byte, 1, libc::PROT_NONE) } != 0 {
        return Ok(());
    }
    // SAFETY: the kernel checks the pointer, and answers EFAULT.
    let sent = unsafe { libc::send(socket.as_fd().as_raw_fd(), byte, 1, flags) };
    match last_errno() {
        errno @ (Errno::PIPE | Errno::CONNRESET) if sent < 0 => Err(errno),
        _ => Ok(()),
    }
}
