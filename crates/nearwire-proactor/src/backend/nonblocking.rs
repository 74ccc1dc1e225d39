//! Each operation as a non-blocking system call. The epoll back end does all operations this way,
//! and the io_uring back end those that the ring cannot do.
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::os::fd::AsFd;
use std::rc::Rc;

use bytes::Bytes;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{AtFlags, CWD, Mode, StatxFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrAny, SocketFlags};

use crate::op::completion::{Outcome, Stat, Value};
use crate::op::fd::{Fd, Kind};
use crate::op::pool::Pool;
use crate::op::submission::{Interest, Work, writable_parts};

pub const NEW_SOCKET: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
pub const NEW_FILE: Mode = Mode::from_raw_mode(0o666);

/// Gives `None` if the operation has to wait.
pub fn try_now(work: &mut Work, pool: &Rc<Pool>) -> Option<Outcome> {
    loop {
        match call(work, pool) {
            Err(errno) if should_retry(work, errno) => {}
            // No event tells when a Unix socket's backlog has room, so a connect cannot wait.
            Err(Errno::AGAIN) if matches!(work, Work::Connect { .. }) => {
                return Some(Err(Errno::AGAIN));
            }
            Err(Errno::AGAIN | Errno::INPROGRESS | Errno::ALREADY) if work.awaits().is_some() => {
                return None;
            }
            outcome => return Some(outcome),
        }
    }
}

/// Whether the call should simply be made again. A close is never repeated, because Linux frees the
/// descriptor even when it reports an error.
pub fn should_retry(work: &Work, errno: Errno) -> bool {
    match work {
        Work::Close { .. } => false,
        Work::Accept { .. } => matches!(errno, Errno::INTR | Errno::CONNABORTED),
        _ => errno == Errno::INTR,
    }
}

pub fn send_flags(more: bool) -> SendFlags {
    SendFlags::NOSIGNAL | if more { SendFlags::MORE } else { SendFlags::empty() }
}

pub fn poll_flags(interest: Interest) -> PollFlags {
    match interest {
        Interest::Readable => PollFlags::IN | PollFlags::RDHUP,
        Interest::Writable => PollFlags::OUT,
    }
}

/// An open file is looked up by its descriptor and an empty path.
pub fn stat_flags(fd: Option<&Fd>) -> AtFlags {
    fd.map_or(AtFlags::empty(), |_| AtFlags::EMPTY_PATH)
}

fn call(work: &mut Work, pool: &Rc<Pool>) -> Outcome {
    let count = match work {
        Work::Accept { fd, .. } => return net::accept_with(fd, NEW_SOCKET).map(Value::Fd),
        Work::Receive { fd, .. } => {
            let receive = |buffer: &mut [u8]| Ok(net::recv(&*fd, buffer, RecvFlags::DONTWAIT)?.0);
            return pool.fill(receive).map(Value::Chunk);
        }
        Work::Open { path, flags } => {
            return rustix::fs::open(&**path, *flags, NEW_FILE).map(Value::Fd);
        }
        Work::Stat { fd, path } => {
            let from = fd.as_ref().map_or(CWD, Fd::as_fd);
            let found =
                rustix::fs::statx(from, &**path, stat_flags(fd.as_ref()), StatxFlags::BASIC_STATS)?;
            return Ok(Value::Stat(Stat::of(&found)));
        }
        Work::Connect { fd, address } => {
            connect(fd, address.as_deref().ok_or(Errno::INVAL)?).map(|()| 0)
        }
        Work::Read { fd, buffer, len, offset } => read(fd, buffer, *len, *offset),
        Work::Write { fd, parts, offset, more } => write(fd, writable_parts(parts), *offset, *more),
        Work::SendFile { fd, file, offset, len } => {
            rustix::fs::sendfile(fd, file, Some(&mut offset.clone()), *len)
        }
        Work::Close { fd } => close(fd.take()),
        Work::Poll { fd, interest } => {
            let mut polled = [PollFd::new(fd, poll_flags(*interest))];
            match rustix::event::poll(&mut polled, Some(&Timespec::default()))? {
                0 => Err(Errno::AGAIN),
                _ => Ok(0),
            }
        }
        Work::Timer { .. } => Err(Errno::INVAL),
    };
    count.map(Value::Count)
}

/// The first call makes the socket and starts to connect. A later one reports how that ended.
fn connect(fd: &mut Option<Fd>, address: &SocketAddrAny) -> Result<(), Errno> {
    let family = address.address_family();
    let fd = match fd {
        Some(fd) => fd,
        None => {
            let socket = net::socket_with(family, net::SocketType::STREAM, NEW_SOCKET, None)?;
            let kind = if family == AddressFamily::UNIX { Kind::OtherSocket } else { Kind::Tcp };
            fd.insert(Fd::of_kind(socket, kind))
        }
    };
    match net::connect(fd, address) {
        Err(Errno::ISCONN) => Ok(()),
        connected => connected,
    }
}

fn read(fd: &Fd, buffer: &mut Vec<u8>, len: usize, offset: Option<u64>) -> Result<usize, Errno> {
    let space = &mut buffer.spare_capacity_mut()[..len];
    let (filled, _) = match offset {
        Some(offset) => rustix::io::pread(fd, space, offset)?,
        None if fd.is_socket() => net::recv(fd, space, RecvFlags::DONTWAIT)?.0,
        None => rustix::io::read(fd, space)?,
    };
    let count = filled.len();
    // SAFETY: the kernel has filled that many bytes after the end.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}

fn write(fd: &Fd, parts: &[Bytes], offset: Option<u64>, more: bool) -> Result<usize, Errno> {
    let flags = send_flags(more) | SendFlags::DONTWAIT;
    if let ([only], true) = (parts, fd.is_socket()) {
        return net::send(fd, only, flags);
    }
    let parts: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
    match offset {
        Some(offset) => rustix::io::pwritev(fd, &parts, offset),
        None if fd.is_socket() => net::sendmsg(fd, &parts, &mut Default::default(), flags),
        None => rustix::io::writev(fd, &parts),
    }
}

fn close(fd: Option<Fd>) -> Result<usize, Errno> {
    let fd = fd.and_then(|fd| fd.try_unwrap().ok()).ok_or(Errno::BUSY)?;
    nearwire_sys::fd::close(fd).map(|()| 0)
}
