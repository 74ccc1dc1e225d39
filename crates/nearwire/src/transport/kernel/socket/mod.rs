//! A socket that carries messages, shared by the two directions of its connection.

pub mod abort;
pub mod close;
pub mod room;
pub mod silence;

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use nearwire_sys::private::Private;
use nearwire_sys::socket::{self, Received};
use nearwire_wire::frame::Framing;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, sockopt};

use super::fan_in::FanIn;
use super::record::{self, Packets};
use super::stream::{self, StreamHalf};
use crate::address::options::Options;
use crate::address::scheme::Scheme;
use crate::error::{Doing, Error, Result};
use crate::transport::kernel::source::Source;
use crate::transport::{Rx, Tx};

pub use self::silence::{SILENCE_CHECK, means_silence, silent_machine};

/// It stays in blocking mode, and each call says whether it may wait.
#[derive(Clone, Debug)]
pub struct Socket(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    fd: Private,
    scheme: Scheme,
    /// Whether the peer went with bytes unread. The kernel says so once, to whichever call is first.
    reset: AtomicBool,
    /// Whether some of the output is known to be lost.
    lost_output: AtomicBool,
    /// Whether the peer's machine has stopped answering, and in which second that was last checked.
    silent: AtomicBool,
    checked: AtomicU32,
    peer_aborted: AtomicBool,
    /// Whether this side has both a sender and a receiver, and whether one of them has closed.
    two_way: AtomicBool,
    half_closed: AtomicBool,
    /// Whether the receiver closed with bytes unread.
    left_input: AtomicBool,
}

impl Socket {
    pub fn new(fd: OwnedFd, options: &Options) -> Result<Self> {
        match options.scheme {
            Scheme::Tcp => sockopt::set_tcp_nodelay(&fd, true).and_then(|()| silence::watch(&fd)),
            // A read would otherwise discard the urgent byte that is the sign of an abort.
            Scheme::Unix if options.framing != Framing::Frames => {
                sockopt::set_socket_oobinline(&fd, true)
            }
            Scheme::Seqpacket => socket::stamp_records(&fd),
            // The kernel caps this at net.core.rmem_max. What does not fit is lost.
            Scheme::Udp => sockopt::set_socket_recv_buffer_size(&fd, 4 << 20),
            _ => Ok(()),
        }
        .doing("set a socket's options")?;
        Ok(Self(Arc::new(Shared {
            fd: fd.into(),
            scheme: options.scheme,
            reset: AtomicBool::default(),
            lost_output: AtomicBool::default(),
            silent: AtomicBool::default(),
            checked: AtomicU32::default(),
            peer_aborted: AtomicBool::default(),
            two_way: AtomicBool::default(),
            half_closed: AtomicBool::default(),
            left_input: AtomicBool::default(),
        })))
    }

    pub fn scheme(&self) -> Scheme {
        self.0.scheme
    }

    fn is_stream(&self) -> bool {
        matches!(self.0.scheme, Scheme::Unix | Scheme::Tcp)
    }

    pub fn is_two_way(&self) -> bool {
        self.0.two_way.load(Ordering::Relaxed)
    }

    pub fn sender(self, options: &Options) -> Result<Tx> {
        self.keep_reserve();
        Ok(match self.is_stream() {
            true => Box::new(stream::Writer::new(StreamHalf::Socket(self), options)),
            false => record::Writer::boxed(Packets::new(self, options)?, options)?,
        })
    }

    pub fn source(self, options: &Options) -> Result<Box<dyn Source>> {
        Ok(match self.is_stream() {
            true => Box::new(stream::Reader::new(StreamHalf::Socket(self), options)),
            false => Box::new(record::Reader::new(Packets::new(self, options)?, options)),
        })
    }

    pub fn receiver(self, options: &Options) -> Result<Rx> {
        Ok(FanIn::one(self.source(options)?, options))
    }

    pub fn ends(self, options: &Options) -> Result<(Tx, Rx)> {
        self.0.two_way.store(true, Ordering::Relaxed);
        Ok((self.clone().sender(options)?, self.receiver(options)?))
    }

    #[inline]
    pub fn note<T>(&self, result: Result<T, Errno>) -> Result<T, Errno> {
        let is_tcp = self.0.scheme == Scheme::Tcp;
        match result {
            Err(Errno::CONNRESET) => {
                self.0.reset.store(true, Ordering::Relaxed);
                self.0.lost_output.store(true, Ordering::Relaxed);
            }
            // This is how TCP reports a reset that came after the peer's FIN.
            Err(Errno::PIPE) if is_tcp => self.0.lost_output.store(true, Ordering::Relaxed),
            Err(errno) if is_tcp && means_silence(errno) => {
                self.0.silent.store(true, Ordering::Relaxed);
            }
            _ => {}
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
        if self.0.scheme == Scheme::Tcp {
            self.check_silence()?;
        }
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
        let read = self.note(match self.0.scheme {
            Scheme::Tcp | Scheme::Udp => {
                rustix::net::recv(self, buffer, flags).map(|(_, len)| Received::bare(len))
            }
            _ => socket::receive(self, IoSliceMut::new(buffer), flags),
        });
        if self.0.scheme == Scheme::Tcp && !read.as_ref().is_ok_and(|read| read.len > 0) {
            // The peer's FIN stands, whatever has become of its machine since.
            let has_ended = read.is_ok() && !self.0.silent.load(Ordering::Relaxed);
            return if has_ended { read } else { self.check_silence().and(read) };
        }
        read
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
            Scheme::Seqpacket => self.note(socket::probe_write(self)).is_err(),
            _ => false,
        };
        let unread = socket::has_unread(self).doing("count unread bytes")?;
        let failed = failed | error();
        if self.0.silent.load(Ordering::Relaxed) {
            return Err(silent_machine());
        }
        if failed || self.0.lost_output.load(Ordering::Relaxed) || (gone && unread) {
            return Err(Error::left_unread());
        }
        Ok(!unread)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd.as_fd()
    }
}
