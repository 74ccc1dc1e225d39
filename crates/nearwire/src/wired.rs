//! A socket that carries messages, shared by the two directions of its connection.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, sockopt};

use crate::deadline::{Deadline, LINGER, retry};
use crate::end::{Rx, Source, Tx};
use crate::error::Doing;
use crate::gather::Gather;
use crate::options::Options;
use crate::record::{self, Packets};
use crate::stream::{self, Conduit};
use crate::sys::socket::{self, Received};
use crate::{Error, Result, Scheme};

/// It stays in blocking mode, and each call says whether it may wait.
#[derive(Clone, Debug)]
pub struct Socket(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    fd: OwnedFd,
    scheme: Scheme,
    /// Whether the peer went with bytes unread. The kernel says so once, to whichever call is first.
    reset: AtomicBool,
    half_shut: AtomicBool,
}

impl Socket {
    pub fn new(fd: OwnedFd, options: &Options) -> Result<Self> {
        match options.scheme {
            // A peer whose machine has vanished is noticed after 25 s.
            Scheme::Tcp => sockopt::set_tcp_nodelay(&fd, true)
                .and_then(|()| sockopt::set_socket_keepalive(&fd, true))
                .and_then(|()| sockopt::set_tcp_keepidle(&fd, Duration::from_secs(10)))
                .and_then(|()| sockopt::set_tcp_keepintvl(&fd, Duration::from_secs(5)))
                .and_then(|()| sockopt::set_tcp_keepcnt(&fd, 3)),
            Scheme::Seqpacket => socket::stamp_records(&fd),
            // The kernel caps this at net.core.rmem_max. What does not fit is lost.
            Scheme::Udp => sockopt::set_socket_recv_buffer_size(&fd, 4 << 20),
            _ => Ok(()),
        }
        .doing("set a socket's options")?;
        Ok(Self(Arc::new(Shared {
            fd,
            scheme: options.scheme,
            reset: AtomicBool::new(false),
            half_shut: AtomicBool::new(false),
        })))
    }

    pub fn scheme(&self) -> Scheme {
        self.0.scheme
    }

    fn is_stream(&self) -> bool {
        matches!(self.0.scheme, Scheme::Unix | Scheme::Tcp)
    }

    pub fn sender(self, options: &Options) -> Result<Tx> {
        Ok(match self.is_stream() {
            true => Box::new(stream::Writer::new(Conduit::Socket(self), options)),
            false => record::Writer::boxed(Packets::new(self, options)?, options)?,
        })
    }

    pub fn source(self, options: &Options) -> Result<Box<dyn Source>> {
        Ok(match self.is_stream() {
            true => Box::new(stream::Reader::new(Conduit::Socket(self), options)),
            false => Box::new(record::Reader::new(Packets::new(self, options)?, options)),
        })
    }

    pub fn receiver(self, options: &Options) -> Result<Rx> {
        Ok(Gather::one(self.source(options)?, options))
    }

    pub fn ends(self, options: &Options) -> Result<(Tx, Rx)> {
        Ok((self.clone().sender(options)?, self.receiver(options)?))
    }

    pub fn note<T>(&self, result: Result<T, Errno>) -> Result<T, Errno> {
        if let Err(Errno::CONNRESET) = result {
            self.0.reset.store(true, Ordering::Relaxed);
        }
        result
    }

    pub fn was_reset(&self) -> bool {
        self.0.reset.load(Ordering::Relaxed)
    }

    pub fn write(
        &self,
        parts: &[IoSlice<'_>],
        fds: &[BorrowedFd<'_>],
        block: bool,
    ) -> Result<usize, Errno> {
        let flags =
            if block { SendFlags::NOSIGNAL } else { SendFlags::NOSIGNAL | SendFlags::DONTWAIT };
        self.note(match (parts, fds) {
            ([part], []) => rustix::net::send(self, part, flags),
            _ => socket::send_with_fds(self, parts, fds, flags),
        })
    }

    /// A record's length is its whole length, even if that is more than `buffer` took.
    pub fn read(&self, buffer: &mut [u8], block: bool) -> Result<Received, Errno> {
        let mut flags = if block { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        flags.set(RecvFlags::TRUNC, !self.is_stream());
        self.note(match self.0.scheme {
            Scheme::Tcp | Scheme::Udp => {
                rustix::net::recv(self, buffer, flags).map(|(_, len)| Received::bare(len))
            }
            _ => socket::receive(self, IoSliceMut::new(buffer), flags),
        })
    }

    /// Whether the peer has taken all that was written. On a network, its kernel counts.
    pub fn is_drained(&self) -> Result<bool> {
        // Closing a socket discards what it had not read, and leaves an error with its peer. That
        // must be noted before a probe can swallow it.
        let error = || self.note(sockopt::socket_error(self).and_then(|error| error)).is_err();
        let failed = error();
        // A peer that only stops reading raises no event, but writing fails.
        let gone = match self.0.scheme {
            Scheme::Unix | Scheme::Tcp => {
                self.write(&[IoSlice::new(&[])], &[], false) == Err(Errno::PIPE)
            }
            Scheme::Seqpacket => socket::refuses_writes(self),
            _ => false,
        };
        let unread = socket::has_unread(self).doing("count unread bytes")?;
        if failed || error() || self.was_reset() || (gone && unread) {
            return Err(Error::left_unread());
        }
        Ok(!unread)
    }

    /// Ends one direction, even if a forked child has a copy of the socket.
    pub fn shut(&self, direction: Shutdown) {
        // TCP that has stopped reading answers more bytes with a reset.
        if self.0.scheme != Scheme::Tcp || direction == Shutdown::Write {
            let _ = rustix::net::shutdown(self, direction);
        }
        // So does closing it with bytes unread, and a reset discards what is still to be sent.
        if self.0.scheme == Scheme::Tcp && self.0.half_shut.swap(true, Ordering::Relaxed) {
            let _ = retry(&mut Deadline::In(LINGER), || {
                let mut unread = [0; 1 << 16];
                let _ =
                    (0..64).find(|_| !self.read(&mut unread, false).is_ok_and(|read| read.len > 0));
                let closed = rustix::net::getpeername(self).is_err();
                Ok((closed || socket::has_unread(self) != Ok(true)).then_some(()))
            });
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd.as_fd()
    }
}
