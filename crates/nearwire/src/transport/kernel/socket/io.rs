//! Reading and writing a socket, and the state that its sender and its receiver share.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::close_on_fork::Private;
use nearwire_sys::socket::{self, Received};
use rustix::io::Errno;
use rustix::net::{self, MMsgHdr, RecvFlags, SendAncillaryBuffer, SendFlags};

use super::kind::{Protocol, SocketKind};
use super::silence::{Silence, means_silence};
use crate::address::options::Options;
use crate::error::{Doing, Result};
use crate::message::peer::Source;

/// It stays in blocking mode, and each call says whether it may wait. The sender and the receiver
/// on one side of a two-way connection each have a clone.
#[derive(Clone, Debug)]
pub struct Socket {
    pub kind: SocketKind,
    pub is_two_way: bool,
    fd: Arc<Private>,
    pub(super) state: Arc<State>,
}

/// The kernel reports an error only once, to whichever direction calls first, so it is kept here.
#[derive(Debug, Default)]
pub(super) struct State {
    /// The peer reset the connection, as it does when it goes with bytes unread.
    pub was_reset: AtomicBool,
    /// Some of the output is known to be lost.
    pub lost_output: AtomicBool,
    /// A read has brought the marker of an abort.
    pub peer_aborted: AtomicBool,
    /// One of the two ends on this side has closed.
    pub is_half_closed: AtomicBool,
    /// The receiver on this side closed with bytes unread, and has reported that.
    pub left_input: AtomicBool,
    pub silence: Silence,
}

fn send_flags(block: bool) -> SendFlags {
    if block { SendFlags::NOSIGNAL } else { SendFlags::NOSIGNAL | SendFlags::DONTWAIT }
}

impl Socket {
    pub fn new(fd: OwnedFd, kind: SocketKind, options: &Options) -> Result<Self> {
        (kind.configure)(fd.as_fd(), options).doing("set a socket's options")?;
        Ok(Self { kind, is_two_way: false, fd: Arc::new(fd.into()), state: Arc::default() })
    }

    /// The peer of a connection, as a sender with a new id.
    pub fn source(&self) -> Source {
        let is_local = self.kind.protocol == Protocol::Unix;
        Source::connected(is_local.then(|| socket::peer_identity(self).ok()).flatten())
    }

    pub fn is_tcp(&self) -> bool {
        self.kind.protocol == Protocol::Tcp
    }

    /// Remembers what a call's error says about the connection, and passes the result on.
    #[inline]
    pub(super) fn note<T>(&self, result: Result<T, Errno>) -> Result<T, Errno> {
        match result {
            Err(Errno::CONNRESET) => {
                self.state.was_reset.store(true, Relaxed);
                self.state.lost_output.store(true, Relaxed);
            }
            // This is how TCP reports a reset that came after the peer's FIN.
            Err(Errno::PIPE) if self.is_tcp() => self.state.lost_output.store(true, Relaxed),
            Err(errno) if self.is_tcp() && means_silence(errno) => self.state.silence.note(),
            _ => {}
        }
        result
    }

    pub fn write(
        &self,
        parts: &[IoSlice<'_>],
        fds: &[BorrowedFd<'_>],
        block: bool,
    ) -> Result<usize, Errno> {
        if self.is_tcp() {
            self.state.silence.check(self)?;
        }
        self.note(match (parts, fds) {
            ([part], []) => net::send(self, part, send_flags(block)),
            _ => socket::send_with_fds(self, parts, fds, send_flags(block)),
        })
    }

    /// Sends records with one system call, and says how many went.
    pub fn write_many(&self, records: &[&[u8]], block: bool) -> Result<usize, Errno> {
        let parts: Vec<_> = records.iter().map(|record| [IoSlice::new(record)]).collect();
        let mut controls: Vec<_> = records.iter().map(|_| SendAncillaryBuffer::default()).collect();
        let header = |(part, control)| MMsgHdr::new(<[_; 1]>::as_slice(part), control);
        let mut headers: Vec<_> = parts.iter().zip(&mut controls).map(header).collect();
        self.note(net::sendmmsg(self, &mut headers, send_flags(block)))
    }

    /// For a record, the length is its whole length, even if that is more than `buffer` took.
    pub fn read(&self, buffer: &mut [u8], block: bool) -> Result<Received, Errno> {
        let mut flags = if block { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        flags.set(RecvFlags::TRUNC, !self.kind.is_stream());
        let read = self.note(match self.kind.protocol {
            Protocol::Unix => socket::receive(self, IoSliceMut::new(buffer), flags),
            _ => net::recv(self, buffer, flags).map(|(_, len)| Received::bare(len)),
        });
        // Bytes, or an end that the peer sent, count whatever has become of its machine since.
        let peer_spoke = |read: &Received| read.len > 0 || !self.state.silence.is_known();
        if self.is_tcp() && !read.as_ref().is_ok_and(peer_spoke) {
            self.state.silence.check(self)?;
        }
        read
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
