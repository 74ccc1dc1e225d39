//! A listening socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::close_on_fork::Private;
use nearwire_sys::{socket, tcp};
use rustix::net::Shutdown;

use super::access::{Access, MOST_REFUSED};
use super::name::{NAME_CHECK, NameFile};
use super::reader::Reader;
use super::record::reader::RecordReader;
use super::record::socket::RecordSocket;
use super::socket::io::Socket;
use super::socket::kind::{Protocol, SocketKind};
use super::stream::half::StreamHalf;
use super::stream::reader::StreamReader;
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Doing, Result};
use crate::wait::poller::is_readable;

/// Makes the reader that suits a socket's kind.
pub fn reader(socket: Socket, options: &Options) -> Result<Box<dyn Reader>> {
    Ok(match socket.kind.is_stream() {
        true => Box::new(StreamReader::new(StreamHalf::Socket(socket), options)),
        false => RecordReader::boxed(RecordSocket::new(socket, options)?, options),
    })
}

#[derive(Debug)]
pub struct SocketListener {
    // Dropped before the socket, so that no other process finds the file stale and replaces it.
    file: Option<NameFile>,
    socket: Private,
    access: Option<Access>,
    pub kind: SocketKind,
    pub options: Options,
}

impl SocketListener {
    pub fn open(kind: SocketKind, address: &mut Address) -> Result<Self> {
        let (socket, file) = (kind.bind)(address)?;
        rustix::io::ioctl_fionbio(&socket, true).doing("keep a socket from blocking")?;
        rustix::net::listen(&socket, i32::MAX).doing("listen")?;
        let (access, options) = (Access::of(address), address.options);
        Ok(Self { file, socket: socket.into(), access, kind, options })
    }

    /// Whether a connection waits to be accepted.
    pub fn has_pending(&self) -> bool {
        is_readable(&self.socket).unwrap_or(false)
    }

    fn admits(&self, connection: &OwnedFd) -> bool {
        self.access.is_none_or(|access| access.admits_peer(connection))
    }

    /// Accepts a connection if one waits, and drops those that `?mode` keeps out.
    pub fn try_accept(&self) -> Result<Option<OwnedFd>> {
        for _ in 0..MOST_REFUSED {
            match socket::accept(&self.socket)? {
                Some(connection) if !self.admits(&connection) => {}
                accepted => return Ok(accepted),
            }
        }
        Ok(None)
    }

    /// How long its owner may sleep between calls of [`restore_name`](Self::restore_name).
    pub fn name_check(&self) -> Option<Duration> {
        self.file.as_ref().map(|_| NAME_CHECK)
    }

    /// If the socket's file was deleted, listens on a new one and gives the old socket.
    pub fn restore_name(&mut self) -> Result<Option<Private>> {
        let Some(file) = &mut self.file else { return Ok(None) };
        let restored = file.restore(|address| match is_readable(&self.socket) {
            // Connections that were made before the deletion would be lost with the old socket.
            Ok(true) => Ok(None),
            _ => Self::open(self.kind, address).map(Some),
        })?;
        Ok(restored.map(|new| std::mem::replace(self, new).socket))
    }

    /// Stops listening. It accepts and closes each pending connection, and fails if that loses
    /// messages whose sender cannot learn of it.
    pub fn close(&mut self) -> Result<()> {
        let had_pending = self.has_pending();
        // Either call stops new connections, and keeps the pending ones.
        let has_stopped = match self.kind.protocol {
            Protocol::Tcp => tcp::ignore_new_connections(&self.socket).is_ok(),
            _ => rustix::net::shutdown(&self.socket, Shutdown::Both).is_ok(),
        };
        let most = if has_stopped { usize::MAX } else { MOST_REFUSED };
        let mut closed = Ok(());
        for _ in 0..most {
            match socket::accept(&self.socket) {
                Ok(Some(connection)) => closed = closed.and(self.close_pending(connection)),
                Err(error) if had_pending => {
                    closed = closed.and(Err(error.into()));
                    break;
                }
                // At the descriptor limit, `accept` fails also when no connection waits.
                Ok(None) | Err(_) => break,
            }
        }
        // Closing would not stop it while a child that is being started has a copy.
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        closed
    }

    fn close_pending(&self, connection: OwnedFd) -> Result<()> {
        if !self.admits(&connection) {
            return Ok(());
        }
        reader(Socket::new(connection, self.kind, &self.options)?, &self.options)?.close()
    }
}

impl AsFd for SocketListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
