//! The socket beside a ring. It carries wake-ups and descriptors, and tells when the peer is gone.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nearwire_sys::process::Process;
use nearwire_sys::socket::Identity;
use nearwire_sys::{edge_event, socket};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use super::peer_process::{PeerProcess, Signal, Watcher, pidfd_of};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{LINE, VERSION, packet};
use crate::wait::deadline::Deadline;
use crate::wait::poller::{Poller, is_readable, poll, poll_one};
use crate::wait::retry::{Backoff, retry};

/// How long a full socket may delay the packet that says that an end has moved.
const MOVE_WAIT: Duration = Duration::from_secs(5);
/// The most packets that one call reads, so that a peer that floods the socket cannot keep the
/// caller there. A real queue is far shorter.
const MOST_PACKETS: usize = 4096;
/// The most moves of a sender that are remembered. Messages from before those have no known sender.
const MOST_ARRIVALS: usize = 64;

/// A copy of the first packet in the socket's queue: a kind, for some kinds a number, and
/// descriptors.
pub struct Packet {
    pub bytes: [u8; 5],
    pub fds: Vec<OwnedFd>,
}

impl Packet {
    pub fn numbered(kind: u8, number: u32) -> [u8; 5] {
        let [a, b, c, d] = number.to_be_bytes();
        [kind, a, b, c, d]
    }

    pub fn number(&self) -> u32 {
        let [_, number @ ..] = self.bytes;
        u32::from_be_bytes(number)
    }

    /// Why the two sides cannot connect, given the peer's `HELLO` or `REFUSAL`.
    pub fn incompatibility(&self) -> Error {
        let theirs = self.number();
        if theirs == VERSION {
            let cause = "the peer has ?copy, and takes only sealed memory";
            let remedy = "drop ?memory=posix here, or add it there";
            return Error::new(ErrorKind::Incompatible, cause).remedy(remedy);
        }
        let cause =
            format!("the peer has layout version {theirs}, and this side version {VERSION}");
        Error::new(ErrorKind::Incompatible, cause)
    }
}

/// The low bits of the number of the ring's line at `position`.
fn line_of(position: u64) -> u32 {
    (position / LINE as u64) as u32
}

#[derive(Debug)]
pub struct Control {
    pub socket: Arc<OwnedFd>,
    pub peer: PeerProcess,
    /// The descriptors of an `FDS` packet that was read before its record.
    pub pending_fds: Option<Vec<OwnedFd>>,
    /// Whether the peer has hung up or died, and every packet that it sent has been read. The
    /// owner may also set this, since a forked child can keep a dead peer's socket open.
    pub is_gone: bool,
    /// Whether the owner's poller watches the descriptor of the peer's `EVENT` packet.
    pub watches_event: bool,
    /// The peer's moves that the reader of its ring has yet to reach: the line of the ring at which
    /// each took place, and who had the end from there on.
    arrivals: VecDeque<(u32, Option<Identity>)>,
}

impl Control {
    pub fn new(socket: OwnedFd) -> Self {
        let peer = PeerProcess::new(socket.as_fd());
        Self {
            socket: socket.into(),
            peer,
            pending_fds: None,
            is_gone: false,
            watches_event: false,
            arrivals: VecDeque::new(),
        }
    }

    /// The control of a socket that leads to the same process.
    pub fn sibling(&self, socket: Arc<OwnedFd>) -> Self {
        Self {
            socket,
            peer: self.peer.clone(),
            pending_fds: None,
            is_gone: false,
            watches_event: false,
            arrivals: VecDeque::new(),
        }
    }

    /// Starts watching the peer's process, unless the peer has said where it is.
    pub fn watch_process(&mut self, watcher: Watcher<'_>) -> Result<()> {
        self.peer.find(self.socket.as_fd(), watcher)
    }

    /// Whether the process that was just connected to lives. A killed owner's forked child keeps
    /// its socket listening, with nobody to accept.
    pub fn is_alive(&mut self) -> Result<bool> {
        self.watch_process(None)?;
        Ok(!self.peer.has_ended()?)
    }

    /// Adds the socket and the pidfd to a poller, each under the key of its [`Signal`].
    pub fn watch(&self, poller: &Poller, key: usize) -> Result<()> {
        let mut fds = self.fds().zip([Signal::Socket, Signal::Pidfd]);
        let added = fds.try_for_each(|(fd, signal)| poller.add(fd, signal.key(key)));
        added.inspect_err(|_| self.unwatch(poller))
    }

    pub fn unwatch(&self, poller: &Poller) {
        self.fds().for_each(|fd| poller.remove(fd));
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(self.socket.as_fd()).chain(self.peer.pidfd())
    }

    /// Whether the peer has ended or hung up in both directions, so that it does nothing more.
    pub fn has_left_for_good(&self) -> bool {
        let events = poll_one(&self.socket, PollFlags::empty(), Some(Duration::ZERO));
        events.is_ok_and(|events| events.contains(PollFlags::HUP))
            || self.peer.has_ended().unwrap_or(false)
    }

    /// Wakes the peer. False if it has hung up.
    #[cold]
    pub fn wake(&self) -> bool {
        loop {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match rustix::net::send(&self.socket, &[packet::WAKE], flags) {
                // If the socket is full, the packets in it wake the peer.
                Ok(_) | Err(Errno::AGAIN) => return true,
                Err(Errno::INTR | Errno::NOMEM | Errno::NOBUFS) => std::thread::yield_now(),
                Err(_) => return false,
            }
        }
    }

    /// Sends a packet. `Ok(false)` means that the peer is gone.
    pub fn send(
        &mut self,
        bytes: &[u8],
        fds: &[BorrowedFd<'_>],
        deadline: &mut Deadline,
    ) -> Result<bool> {
        let mut backoff = Backoff::new();
        loop {
            let is_full = match self.try_send(bytes, fds) {
                Ok(()) => return Ok(true),
                Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => return Ok(false),
                Err(Errno::INTR) => continue,
                Err(Errno::AGAIN) => true,
                // This user has too many descriptors in all sockets together. No event says when
                // receivers have taken some.
                Err(Errno::TOOMANYREFS) => false,
                Err(errno) => return Err(Error::os("pass descriptors", errno)),
            };
            let Some(pause) = backoff.next(deadline) else {
                let error = deadline.no_room();
                let remedy = "too many descriptors are in flight; raise ulimit -n";
                return Err(if is_full { error } else { error.remedy(remedy) });
            };
            self.sleep(if is_full { PollFlags::OUT } else { PollFlags::empty() }, Some(pause))?;
            if self.is_gone {
                return Ok(false);
            }
        }
    }

    pub fn try_send(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        socket::send_with_fds(&self.socket, &[IoSlice::new(bytes)], fds, SendFlags::DONTWAIT)
            .map(drop)
    }

    /// Tells the peer that this end is leaving its process, or has `arrived` in this one. A sender
    /// gives its `position` in the ring.
    pub fn announce_move(&mut self, arrived: bool, position: u64) -> Result<()> {
        let bytes = Packet::numbered(packet::MOVED, line_of(position));
        let own = if arrived { Process::own()? } else { Process::Unwatched };
        let sent = retry(&mut Deadline::In(MOVE_WAIT), || {
            let pidfd = pidfd_of(&own);
            match self.send_moved(&bytes, arrived, pidfd.as_slice()) {
                Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(Some(())),
                Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::INTR) => Ok(None),
                Err(errno) => Err(Error::os("tell the peer of the move", errno)),
            }
        });
        sent?.ok_or_else(|| Error::new(ErrorKind::TimedOut, "too many descriptors are in flight"))
    }

    /// Who sent the record at `position`, which is the first since the sender has moved. The sender may
    /// have moved on since.
    pub fn identity_at(&mut self, position: u64) -> Option<Identity> {
        let is_reached = |(line, _): &&(u32, _)| line_of(position).wrapping_sub(*line) as i32 >= 0;
        let reached = self.arrivals.iter().take_while(is_reached).count();
        self.arrivals.drain(..reached).next_back()?.1
    }

    fn send_moved(&self, bytes: &[u8], arrived: bool, fds: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        match arrived.then(|| socket::send_with_identity(&self.socket, bytes, fds)) {
            // A user that has no number in its namespace cannot name itself, and stays unknown.
            None | Some(Err(Errno::INVAL | Errno::PERM)) => self.try_send(bytes, fds),
            Some(sent) => sent.map(drop),
        }
    }

    /// Sleeps until the peer sends a wake-up or goes, until the socket shows `also`, or for
    /// `timeout`. Only a sender calls this.
    pub fn sleep(&mut self, also: PollFlags, timeout: Option<Duration>) -> Result<()> {
        if !self.peer.died_unwatched() && !self.poll(also, timeout)? {
            return Ok(());
        }
        let has_read_all = self.read_packets(true, None)?;
        // A receiver never sends an `FDS` packet.
        if !has_read_all || self.pending_fds.is_some() {
            return Err(Error::corrupt("control packet"));
        }
        Ok(())
    }

    /// Waits for the socket or the pidfd. True if either has something to read.
    fn poll(&self, also: PollFlags, timeout: Option<Duration>) -> Result<bool> {
        let pidfd = self.peer.pidfd();
        let mut fds = [
            PollFd::new(&self.socket, PollFlags::IN | also),
            PollFd::from_borrowed_fd(pidfd.unwrap_or(self.socket.as_fd()), PollFlags::IN),
        ];
        let fds = &mut fds[..1 + usize::from(pidfd.is_some())];
        poll(fds, timeout)?;
        Ok(fds.iter().any(|fd| !(fd.revents() - PollFlags::OUT).is_empty()))
    }

    /// Handles waiting packets: one, or if `thorough`, enough to know whether the peer is gone.
    /// False if it stopped at an `FDS` packet, because the one before that has not been taken.
    pub fn read_packets(&mut self, thorough: bool, watcher: Watcher<'_>) -> Result<bool> {
        self.read_packets_with(thorough, watcher, |_| Err(Error::corrupt("control packet")))
    }

    /// Like [`read_packets`](Self::read_packets), with `handle_other` for packets of other kinds.
    /// If that fails, its packet stays first in the queue.
    pub fn read_packets_with(
        &mut self,
        thorough: bool,
        watcher: Watcher<'_>,
        mut handle_other: impl FnMut(&mut Packet) -> Result<()>,
    ) -> Result<bool> {
        for _ in 0..if thorough { MOST_PACKETS } else { 1 } {
            let Some(mut first) = self.peek()? else {
                if !thorough || self.is_gone || !self.peer.has_ended()? {
                    break;
                }
                // The process may have sent more packets between the peek above and its end.
                if self.peek()?.is_none() {
                    self.is_gone = true;
                }
                continue;
            };
            match first.bytes[0] {
                packet::WAKE => {}
                packet::EVENT => self.watch_event(&first, watcher),
                packet::FDS if self.pending_fds.is_some() => return Ok(false),
                packet::FDS => self.pending_fds = Some(first.fds),
                packet::MOVED => {
                    self.peer.moved(first.fds.pop(), watcher)?;
                    self.peer.identity = socket::peek_identity(&self.socket);
                    self.note_arrival(first.number());
                }
                packet::REFUSAL => return Err(first.incompatibility()),
                _ => handle_other(&mut first)?,
            }
            self.discard();
        }
        Ok(true)
    }

    fn note_arrival(&mut self, line: u32) {
        if self.arrivals.len() == MOST_ARRIVALS {
            self.arrivals.pop_front();
        }
        self.arrivals.push_back((line, self.peer.identity));
    }

    /// Takes up the peer's offer of an event, once. If that fails, the peer goes on sending packets.
    fn watch_event(&mut self, offer: &Packet, watcher: Watcher<'_>) {
        if let (false, [event], Some((poller, key))) = (self.watches_event, &offer.fds[..], watcher)
        {
            self.watches_event = edge_event::watch(poller, event, Signal::Event.key(key)).is_ok();
        }
    }

    /// The descriptors that the next record needs. They were sent before it was published, so this
    /// never waits. They stay in `pending_fds` until the caller takes them.
    pub fn read_fds(&mut self, watcher: Watcher<'_>) -> Result<&[OwnedFd]> {
        while self.pending_fds.is_none() {
            if !is_readable(&self.socket)? || self.is_gone {
                return Err(Error::corrupt("record of passed descriptors"));
            }
            self.read_packets(false, watcher)?;
        }
        Ok(self.pending_fds.as_deref().unwrap_or_default())
    }

    /// Copies the first packet. At the end of the stream there is none, and the peer is gone.
    pub fn peek(&mut self) -> Result<Option<Packet>> {
        let mut bytes = [0; 5];
        let (mut has_seen_end, mut has_seen_reset) = (false, false);
        loop {
            match socket::peek(&self.socket, &mut bytes) {
                Err(Errno::INTR) => {}
                // Linux reports a reset once, ahead of packets that can still be read. gVisor goes
                // on reporting it, in place of the end of the stream.
                Err(Errno::CONNRESET) if !has_seen_reset => has_seen_reset = true,
                Err(Errno::CONNRESET) => {
                    self.is_gone = true;
                    return Ok(None);
                }
                Err(Errno::AGAIN) => return Ok(None),
                // The offer can be passed over, so a lack of descriptors must not fail a receive.
                Err(Errno::MFILE) if bytes[0] == packet::EVENT => {
                    return Ok(Some(Packet { bytes, fds: Vec::new() }));
                }
                Err(errno) => return Err(Error::os("receive descriptors", errno)),
                // The kernel checks the queue first and the hang-up second, and a last packet can
                // arrive in between. So only the second end of the stream counts.
                Ok((0, _)) if !has_seen_end => has_seen_end = true,
                Ok((0, _)) => {
                    self.is_gone = true;
                    return Ok(None);
                }
                Ok((_, fds)) => return Ok(Some(Packet { bytes, fds })),
            }
        }
    }

    /// Removes the packet that [`peek`](Self::peek) gave, and gives its first byte.
    pub fn discard(&self) -> Option<u8> {
        let mut first = [0];
        let mut has_seen_reset = false;
        loop {
            match rustix::net::recv(&self.socket, &mut first, RecvFlags::DONTWAIT) {
                Err(Errno::INTR) => {}
                Err(Errno::CONNRESET) if !has_seen_reset => has_seen_reset = true,
                taken => return taken.ok().map(|_| first[0]),
            }
        }
    }

    /// Whether the peer has yet to read a packet that this side sent.
    pub fn has_unread_packets(&self) -> bool {
        socket::has_unread(&self.socket).unwrap_or(false)
    }

    /// After `Read` the peer's further packets fail, and those already sent can still be read.
    /// After `Write` the peer takes this side for gone, and its hang-up still shows here.
    pub fn shut_down(&self, how: Shutdown) {
        let _ = rustix::net::shutdown(&self.socket, how);
    }

    /// Hangs up, even if a forked child has a copy of the socket.
    pub fn hang_up(&self) {
        self.shut_down(Shutdown::Both);
    }
}
