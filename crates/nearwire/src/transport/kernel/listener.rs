//! A listening socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::private::Private;
use nearwire_sys::{socket, tcp};
use rustix::event::PollFlags;
use rustix::net::Shutdown;

use super::access::Access;
use super::fan_in::NAME_CHECK;
use super::schemes::listening_socket;
use super::socket::Socket;
use super::socket_file::SocketFile;
use crate::address::Address;
use crate::address::options::Options;
use crate::address::scheme::Scheme;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::transport::{Accepting, Rx, Tx};
use crate::wait::deadline::Deadline;
use crate::wait::poller::{is_readable, poll_one};
use crate::wait::wakeup::Wakeup;

/// How many strangers one call turns away, so that they cannot outlast a timeout.
const MOST_REFUSED: usize = 1024;

#[derive(Debug)]
pub struct SocketListener {
    // Removed before the socket closes, so that it never looks stale.
    file: Option<SocketFile>,
    socket: Private,
    access: Option<Access>,
    options: Options,
    /// Whether the last attempt to put the file back failed.
    is_nameless: bool,
}

impl SocketListener {
    /// Listens on a bound socket that does not block.
    pub fn new(socket: OwnedFd, file: Option<SocketFile>, address: &Address) -> Result<Self> {
        rustix::net::listen(&socket, i32::MAX).doing("listen")?;
        let (access, options) = (Access::of(address), address.options);
        Ok(Self { file, socket: socket.into(), access, options, is_nameless: false })
    }

    pub fn has_callers(&self) -> bool {
        is_readable(&self.socket).unwrap_or(false)
    }

    fn admits(&self, connection: &OwnedFd) -> bool {
        self.access.is_none_or(|access| access.admits_peer(connection))
    }

    pub fn try_accept(&self) -> Result<Option<OwnedFd>> {
        for _ in 0..MOST_REFUSED {
            match socket::accept(&self.socket)? {
                Some(stranger) if !self.admits(&stranger) => {}
                accepted => return Ok(accepted),
            }
        }
        Ok(None)
    }

    /// How long its owner may sleep between calls of [`restore_name`](Self::restore_name).
    pub fn name_check(&self) -> Option<Duration> {
        self.file.as_ref().map(|_| NAME_CHECK)
    }

    /// If the socket's file was deleted, listens on a new one and gives the old socket. Of several
    /// failures in a row, only the first is reported.
    pub fn restore_name(&mut self) -> Result<Option<Private>> {
        let restored = self.listen_again();
        let is_repeat = std::mem::replace(&mut self.is_nameless, restored.is_err());
        restored.or_else(|error| if is_repeat { Ok(None) } else { Err(error) })
    }

    fn listen_again(&mut self) -> Result<Option<Private>> {
        let Some(file) = &self.file else { return Ok(None) };
        // Those who came before the file was deleted would be lost with the old socket.
        if !file.is_missing()? || self.has_callers() {
            return Ok(None);
        }
        let (socket, new_file) = listening_socket(file.address())?;
        let successor = Self::new(socket, new_file, file.address())?;
        Ok(Some(std::mem::replace(self, successor).socket))
    }

    fn turn_away(&self, caller: OwnedFd) -> Result<()> {
        Socket::new(caller, &self.options)?.source(&self.options)?.close()
    }
}

impl AsFd for SocketListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Accepting for SocketListener {
    fn accept(&mut self, deadline: &mut Deadline) -> Result<(Tx, Rx)> {
        loop {
            if let Some(socket) = self.try_accept()? {
                return Socket::new(socket, &self.options)?.ends(&self.options);
            }
            self.restore_name()?;
            if deadline.passed() {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            let timeout = deadline.left().into_iter().chain(self.name_check()).min();
            poll_one(&self.socket, PollFlags::IN, timeout)?;
        }
    }

    fn close(&mut self) -> Result<()> {
        let had_callers = self.has_callers();
        // Either way, those who wait can still be accepted.
        let is_deaf = match self.options.scheme {
            Scheme::Tcp => tcp::ignore_new_connections(&self.socket).is_ok(),
            _ => rustix::net::shutdown(&self.socket, Shutdown::Both).is_ok(),
        };
        let most = if is_deaf { usize::MAX } else { MOST_REFUSED };
        let mut closed = Ok(());
        for _ in 0..most {
            match socket::accept(&self.socket) {
                Ok(Some(caller)) if self.admits(&caller) => {
                    closed = closed.and(self.turn_away(caller))
                }
                Ok(Some(_)) => {}
                Ok(None) => break,
                // At the descriptor limit, `accept` fails also when nobody waits.
                Err(error) => {
                    closed = closed.and(if had_callers { Err(error.into()) } else { Ok(()) });
                    break;
                }
            }
        }
        // A program that is just being started has a copy of the socket.
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        closed
    }

    fn wakeup(&self) -> Wakeup<'_> {
        Wakeup::on([self.as_fd()]).within(self.name_check())
    }
}
