//! A stream socket, with or without TLS, that one thread may read while another writes. Only
//! [`Socket::wait`] waits.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nearwire_sys::fork::Origin;
use nearwire_sys::private::Private;
use nearwire_sys::{socket, tcp};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, sockopt};

use super::tls::Session;
use crate::error::{Error, ErrorKind};
use crate::wait::poller::{poll, poll_one};

/// How much is encrypted ahead of the socket.
const AHEAD: usize = 256 << 10;
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub struct Socket {
    fd: Private,
    state: Mutex<State>,
    origin: Origin,
}

#[derive(Default)]
struct State {
    /// As it goes on the wire, with how much of it has gone.
    out: Vec<u8>,
    sent: usize,
    /// All that the kernel has ever been given.
    written: u64,
    /// With a buffer for its records.
    tls: Option<(Session, Vec<u8>)>,
}

/// `PeerLost`, unless another try would meet the same failure.
pub fn lost(error: io::Error) -> Error {
    let remedy = "check that the server speaks TLS, and give its authority as ?ca=PATH";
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
    pub fn dial(place: SocketAddr) -> io::Result<Self> {
        let fd = tcp::dial(place)?;
        sockopt::set_tcp_nodelay(&fd, true)?;
        tcp::drop_unresponsive_peer(&fd)?;
        Ok(Self::new(fd))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What is written from now on goes out once the handshake is done.
    pub fn secure(&self, mut session: Session) {
        let state = &mut *self.state();
        session.seal(&[], &mut state.out);
        state.tls = Some((session, Vec::with_capacity(64 << 10)));
    }

    pub fn is_shaking(&self) -> bool {
        self.state().tls.as_ref().is_some_and(|(session, _)| !session.is_ready())
    }

    /// Appends what has come, up to the capacity of `into` or with TLS a little more. False if
    /// nothing had. The end of the stream is an error.
    pub fn read(&self, into: &mut Vec<u8>) -> io::Result<bool> {
        let State { tls, out, .. } = &mut *self.state();
        let target = tls.as_mut().map_or(&mut *into, |(_, records)| records);
        match net::recv(&self.fd, spare_capacity(target), RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
            received => received?,
        };
        if let Some((session, records)) = tls {
            session.open(records, into)?;
            records.clear();
            session.seal(&[], out);
        }
        Ok(true)
    }

    /// Takes what it can of `parts` after their first `skip` bytes, and says how much.
    pub fn offer(&self, parts: [&[u8]; 3], skip: usize) -> io::Result<usize> {
        let state = &mut *self.state();
        if !self.push(state)? {
            return Ok(0);
        }
        let Some((session, _)) = &mut state.tls else {
            return match net::sendmsg(
                &self.fd,
                &window(parts, skip, usize::MAX),
                &mut Default::default(),
                SEND,
            ) {
                Err(Errno::AGAIN | Errno::INTR) => Ok(0),
                sent => Ok(sent.inspect(|&len| state.written += len as u64)?),
            };
        };
        let plain = window(parts, skip, AHEAD);
        session.seal(&plain, &mut state.out);
        self.push(state).map(|_| plain.iter().map(|part| part.len()).sum())
    }

    /// Takes all of `parts` after their first `skip` bytes, for later flushes.
    pub fn queue(&self, parts: [&[u8]; 3], skip: usize) {
        let (State { tls, out, sent, .. }, rest) =
            (&mut *self.state(), window(parts, skip, usize::MAX));
        if *sent > out.len() / 2 {
            out.drain(..std::mem::take(sent));
        }
        match tls {
            Some((session, _)) => session.seal(&rest, out),
            None => rest.iter().for_each(|part| out.extend_from_slice(part)),
        }
    }

    /// Says whether all has gone.
    pub fn flush(&self) -> io::Result<bool> {
        self.push(&mut self.state())
    }

    pub fn unsent(&self) -> usize {
        let state = self.state();
        state.out.len() - state.sent
    }

    /// How many bytes this socket has taken, since it was made.
    pub fn taken(&self) -> u64 {
        let state = self.state();
        state.written + (state.out.len() - state.sent) as u64
    }

    /// How many of those have reached the peer's machine.
    pub fn delivered(&self) -> u64 {
        let state = self.state();
        state.written.saturating_sub(socket::queued(&self.fd).unwrap_or(0) as u64)
    }

    /// Waits for something to read if it `reads`, and for room if it `writes` or has bytes unsent.
    pub fn wait(&self, reads: bool, writes: bool, timeout: Option<Duration>) {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, reads);
        flags.set(PollFlags::OUT, writes || self.unsent() > 0);
        let _ = poll_one(&self.fd, flags, timeout);
    }

    /// Whether the connection was reset, or has failed.
    pub fn has_ended(&self) -> bool {
        let mut fds = [PollFd::new(&self.fd, PollFlags::empty())];
        poll(&mut fds, Some(Duration::ZERO)).is_ok() && !fds[0].revents().is_empty()
    }

    /// Ends the connection for every thread and process that has it.
    pub fn shut_down(&self) {
        let _ = net::shutdown(&self.fd, net::Shutdown::Both);
    }

    fn push(&self, State { out, sent, written, .. }: &mut State) -> io::Result<bool> {
        while *sent < out.len() {
            let count = match net::send(&self.fd, &out[*sent..], SEND) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                count => count?,
            };
            *sent += count;
            *written += count as u64;
        }
        *sent = 0;
        out.clear();
        out.shrink_to(2 * AHEAD);
        Ok(true)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A forked child's copy would keep the connection open.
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

fn window(parts: [&[u8]; 3], mut skip: usize, mut most: usize) -> [IoSlice<'_>; 3] {
    parts.map(|part| {
        let rest = &part[skip.min(part.len())..];
        let taken = &rest[..most.min(rest.len())];
        (skip, most) = (skip.saturating_sub(part.len()), most - taken.len());
        IoSlice::new(taken)
    })
}
