//! A stream socket with a send buffer, with or without TLS, that one thread may read while another
//! writes. Reads and writes never block.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nearwire_sys::close_on_fork::Private;
use nearwire_sys::fork::Origin;
use nearwire_sys::{socket, tcp};
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, sockopt};

use super::tls::{Session, Trust};
use crate::error::{Error, ErrorKind, Result};
use crate::wait::deadline::Deadline;
use crate::wait::linger::{left_after, linger_longer};
use crate::wait::poller::poll_one;

/// The most that one [`Socket::write`] encrypts, so that a long message is not copied whole.
const ENCRYPTED_AT_ONCE: usize = 256 << 10;
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub struct Socket {
    fd: Private,
    state: Mutex<State>,
    origin: Origin,
}

#[derive(Default)]
struct State {
    /// The send buffer, as it goes on the wire. The kernel has its first `flushed` bytes.
    out: Vec<u8>,
    flushed: usize,
    /// How many bytes the kernel has been given since the socket was made.
    written: u64,
    /// The TLS session, with a buffer for the records that are read.
    tls: Option<(Session, Vec<u8>)>,
}

/// The error of a connection that failed: `PeerLost`, unless a new one would fail in the same way.
fn failure(error: impl Into<io::Error>) -> Error {
    let error = error.into();
    let remedy = "check that the server speaks TLS, that ?ca=PATH has its authority, and that it takes any ?cert";
    match Errno::from_io_error(&error) {
        Some(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Error::os("connect", errno),
        None if error.kind() == io::ErrorKind::InvalidData => {
            Error::new(ErrorKind::PermissionDenied, error.to_string()).remedy(remedy)
        }
        _ => Error::new(ErrorKind::PeerLost, error.to_string()),
    }
}

impl Socket {
    pub fn new(fd: OwnedFd) -> Self {
        Self { fd: fd.into(), state: Mutex::default(), origin: Origin::here() }
    }

    /// Starts to connect. A machine that vanishes, or takes nothing, ends the connection in 2 minutes.
    pub fn dial(server: SocketAddr) -> Result<Self> {
        let fd = tcp::dial(server).map_err(failure)?;
        sockopt::set_tcp_nodelay(&fd, true).map_err(failure)?;
        tcp::drop_unresponsive_peer(&fd).map_err(failure)?;
        Ok(Self::new(fd))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a handshake with `host`. What is written from now on goes out once that is done.
    pub fn start_tls(&self, trust: &Trust, host: &str) -> Result<()> {
        let mut session = trust.connect(host).map_err(failure)?;
        let state = &mut *self.state();
        session.encrypt(&[], &mut state.out);
        state.tls = Some((session, Vec::with_capacity(64 << 10)));
        Ok(())
    }

    pub fn is_handshaking(&self) -> bool {
        self.state().tls.as_ref().is_some_and(|(session, _)| !session.is_ready())
    }

    /// Appends what has arrived, and says whether anything had. Without TLS it reads no more than
    /// `into` has spare capacity for, which must not be 0. The end of the stream is an error.
    pub fn read(&self, into: &mut Vec<u8>) -> Result<bool> {
        let State { tls, out, .. } = &mut *self.state();
        let target = tls.as_mut().map_or(&mut *into, |(_, records)| records);
        match net::recv(&self.fd, spare_capacity(target), RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Ok((0, _)) => return Err(failure(io::ErrorKind::UnexpectedEof)),
            received => received.map_err(failure)?,
        };
        if let Some((session, records)) = tls {
            session.decrypt(records, into).map_err(failure)?;
            records.clear();
            // What was read may call for an answer, or have finished the handshake.
            session.encrypt(&[], out);
        }
        Ok(true)
    }

    /// Takes what it can of `parts` after their first `skip` bytes, and says how much. It takes
    /// nothing while the send buffer cannot be flushed.
    pub fn write<const N: usize>(&self, parts: [&[u8]; N], skip: usize) -> Result<usize> {
        let state = &mut *self.state();
        if !state.flush(&self.fd)? {
            return Ok(0);
        }
        if let Some((session, _)) = &mut state.tls {
            let plain = window(parts, skip, ENCRYPTED_AT_ONCE);
            session.encrypt(&plain, &mut state.out);
            state.flush(&self.fd)?;
            return Ok(plain.iter().map(|part| part.len()).sum());
        }
        let rest = window(parts, skip, usize::MAX);
        let count = match net::sendmsg(&self.fd, &rest, &mut Default::default(), SEND_FLAGS) {
            Err(Errno::AGAIN | Errno::INTR) => 0,
            sent => sent.map_err(failure)?,
        };
        state.written += count as u64;
        Ok(count)
    }

    /// Puts all of `parts` after their first `skip` bytes in the send buffer, for later flushes.
    pub fn queue<const N: usize>(&self, parts: [&[u8]; N], skip: usize) {
        let State { tls, out, flushed, .. } = &mut *self.state();
        if *flushed > out.len() / 2 {
            out.drain(..*flushed);
            *flushed = 0;
        }
        let rest = window(parts, skip, usize::MAX);
        match tls {
            Some((session, _)) => session.encrypt(&rest, out),
            None => rest.iter().for_each(|part| out.extend_from_slice(part)),
        }
    }

    /// Gives the kernel what it will take of the send buffer, and says whether that was all.
    pub fn flush(&self) -> Result<bool> {
        self.state().flush(&self.fd)
    }

    /// How many bytes are in the send buffer.
    pub fn unsent(&self) -> usize {
        self.state().unsent()
    }

    /// The part of the outgoing stream that this socket has accepted, and that has not reached the
    /// peer's machine.
    pub fn undelivered(&self) -> Range<u64> {
        let state = self.state();
        let delivered = state.written.saturating_sub(socket::queued(&self.fd).unwrap_or(0) as u64);
        delivered..state.written + state.unsent() as u64
    }

    /// Waits for `events`, and also for room if the send buffer is not empty.
    pub fn wait(&self, mut events: PollFlags, timeout: Option<Duration>) {
        if self.unsent() > 0 {
            events |= PollFlags::OUT;
        }
        let _ = poll_one(&self.fd, events, timeout);
    }

    /// For a close: repeats `wait`, which may time out, for as long as the server takes what was sent.
    pub fn linger(&self, wait: impl FnMut(&mut Deadline) -> Result<()>) -> Result<()> {
        self.linger_longer(Duration::ZERO, || 0, wait)
    }

    /// Like [`linger`](Self::linger), but it bears with a stall for `allowance` longer, and a fall in
    /// `unconfirmed` is progress too.
    pub fn linger_longer(
        &self,
        allowance: Duration,
        unconfirmed: impl Fn() -> usize,
        mut wait: impl FnMut(&mut Deadline) -> Result<()>,
    ) -> Result<()> {
        // Later bytes are no progress, since even a stopped server's kernel takes a few pings.
        let accepted = self.undelivered().end;
        let left = || accepted.saturating_sub(self.undelivered().start) as usize + unconfirmed();
        match linger_longer(allowance, |deadline| left_after(wait(deadline), left())) {
            Err(error) if error.is_wait() => {
                let cause = "the server has not taken all that was sent, and the rest may be lost";
                let remedy = "a close waits for as long as the server makes progress; check it";
                Err(Error::new(ErrorKind::TimedOut, cause).remedy(remedy))
            }
            outcome => outcome,
        }
    }

    /// Whether the connection was reset, or has failed.
    pub fn has_ended(&self) -> bool {
        let events = poll_one(&self.fd, PollFlags::empty(), Some(Duration::ZERO));
        events.is_ok_and(|events| !events.is_empty())
    }

    /// Ends the connection for every thread and process that has it.
    pub fn shut_down(&self) {
        let _ = net::shutdown(&self.fd, net::Shutdown::Both);
    }
}

impl State {
    fn unsent(&self) -> usize {
        self.out.len() - self.flushed
    }

    fn flush(&mut self, fd: &Private) -> Result<bool> {
        while self.unsent() > 0 {
            let count = match net::send(fd, &self.out[self.flushed..], SEND_FLAGS) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                sent => sent.map_err(failure)?,
            };
            self.flushed += count;
            self.written += count as u64;
        }
        self.flushed = 0;
        self.out.clear();
        self.out.shrink_to(2 * ENCRYPTED_AT_ONCE);
        Ok(true)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A mere close would leave the connection open while a forked child has a copy.
        if self.origin.is_here() {
            self.shut_down();
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Up to `most` bytes of `parts`, after their first `skip`.
fn window<const N: usize>(parts: [&[u8]; N], mut skip: usize, mut most: usize) -> [IoSlice<'_>; N] {
    parts.map(|part| {
        let rest = &part[skip.min(part.len())..];
        let taken = &rest[..most.min(rest.len())];
        skip = skip.saturating_sub(part.len());
        most -= taken.len();
        IoSlice::new(taken)
    })
}
