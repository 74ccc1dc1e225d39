//! Sockets that carry records: `seqpacket`, `dgram` and `udp`.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use nearwire_sys::socket::Received;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::io::{Record, RecordIo};
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::message::peer::Source;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::kernel::access::{Access, MOST_REFUSED};
use crate::transport::kernel::name::{NAME_CHECK, NameFile};
use crate::transport::kernel::socket::io::Socket;
use crate::transport::kernel::socket::kind::{Protocol, SocketKind};

pub struct RecordSocket {
    // Dropped before the socket, so that no other process finds the file stale and replaces it.
    file: Option<NameFile>,
    /// Whose datagrams count, if not everybody's.
    access: Option<Access>,
    /// For either end of Unix datagrams, the receiver's file, which holds the abort flag.
    pub path: Option<PathBuf>,
    socket: Socket,
    limit: Limit,
    buffer: Vec<u8>,
}

impl RecordSocket {
    pub fn new(socket: Socket, options: &Options) -> Result<Self> {
        let find_limit = socket.kind.record_limit.ok_or(Error::of(ErrorKind::Unsupported))?;
        let limit = find_limit(socket.as_fd(), options)?;
        Ok(Self { file: None, access: None, path: None, socket, limit, buffer: Vec::new() })
    }

    /// Receives the datagrams that are sent to the address's name.
    pub fn bind(kind: SocketKind, address: &mut Address) -> Result<Self> {
        let (fd, file) = (kind.bind)(address)?;
        ioctl_fionbio(&fd, false).doing("make a socket block")?;
        // A blocking read must return now and then, so that a deleted file is noticed.
        let timeout = file.as_ref().map(|_| NAME_CHECK);
        set_socket_timeout(&fd, Timeout::Recv, timeout).doing("set a timeout")?;
        let socket = Socket::new(fd, kind, &address.options)?;
        let path = file.as_ref().map(|name| name.file.path().to_owned());
        Ok(Self { file, path, access: Access::of(address), ..Self::new(socket, &address.options)? })
    }

    fn admits(&self, read: &Received) -> bool {
        self.access.is_none_or(|access| read.sender.is_some_and(|sender| access.admits(sender)))
    }

    /// An empty message and the end of a connection both read as no bytes, but only the message has
    /// a timestamp. The marker of an abort is an empty record that counts as the end.
    fn is_end(&self, read: &Received) -> bool {
        read.len == 0
            && self.socket.kind.has_connections
            && (!read.stamped || self.socket.note_abort_marker(&read.fds))
    }
}

impl RecordIo for RecordSocket {
    fn limit(&self) -> Limit {
        self.limit
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn socket(&self) -> Option<&Socket> {
        Some(&self.socket)
    }

    fn writers(&self) -> Source {
        match &self.path {
            Some(path) => rustix::fs::stat(path)
                .map(|found| Source::writers_of(found.st_uid, found.st_mode))
                .unwrap_or_default(),
            None if self.socket.kind.protocol != Protocol::Unix => Source::default(),
            // A pair of sockets names the process that made it. An abstract name has `?mode`.
            None => Source {
                is_trusted: self
                    .access
                    .map_or_else(|| self.socket.source().is_trusted, |access| access.is_private()),
                ..Source::default()
            },
        }
    }

    fn send(&mut self, record: Record<'_>, block: bool) -> Result<(), Errno> {
        self.socket.write(record.parts, record.fds, block).map(drop)
    }

    fn receive(&mut self, block: bool) -> Result<Option<(u8, Received)>, Errno> {
        if self.buffer.is_empty() {
            // Zeroed memory costs nothing until it is written.
            self.buffer = vec![0; self.limit.bytes];
        }
        // The kernel looks at the queue first and at the hang-up second, so it can report the end
        // although a last record came in between. Only an end that it reports twice is real.
        let (mut ends, mut resets, mut refused) = (0, 0, 0);
        while ends < 2 && resets < 2 {
            match self.socket.read(&mut self.buffer, block) {
                // Linux reports a connection's reset once. gVisor repeats it in place of the end.
                Err(Errno::CONNRESET) if self.socket.kind.has_connections => resets += 1,
                // These are about what this side sent, and come ahead of records still to be read.
                Err(Errno::CONNRESET | Errno::CONNREFUSED) => {}
                Ok(read) if self.is_end(&read) => ends += 1,
                Ok(read) if !self.admits(&read) && refused < MOST_REFUSED => refused += 1,
                Ok(read) if !self.admits(&read) => return Err(Errno::AGAIN),
                read => return read.map(|read| Some((0, read))),
            }
        }
        Ok(None)
    }

    fn buffer(&self) -> &[u8] {
        &self.buffer
    }

    fn is_drained(&self) -> Result<bool> {
        self.socket.is_drained()
    }

    fn close_output(&mut self) -> Result<()> {
        self.socket.close_output()
    }

    fn close_input(&mut self) -> Result<()> {
        // An empty record shows only when it is read. That is the last resort, because a sender
        // that drains would take the read for a delivery.
        let is_lost = self.socket.close_input()
            && (self.socket.has_input() || matches!(self.receive(false), Ok(Some(_))));
        if is_lost { Err(Error::untaken()) } else { Ok(()) }
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        self.path.clone().map(AbortFlag::File)
    }

    fn restore_name(&mut self) -> Result<Option<Self>> {
        let Some(file) = &mut self.file else { return Ok(None) };
        let restored = file.restore(|address| Self::bind(self.socket.kind, address).map(Some))?;
        Ok(restored.inspect(|_| self.file = None))
    }
}
