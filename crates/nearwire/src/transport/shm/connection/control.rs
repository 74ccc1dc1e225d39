//! The socket beside a ring. It carries bells and descriptors, and tells when the peer is gone.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nearwire_sys::process::{Process, peer_pid};
use nearwire_sys::socket;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};
use rustix::process::{Pid, getpid};

use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{VERSION, packet};
use crate::wait::deadline::Deadline;
use crate::wait::poller::{Poller, is_readable, poll, poll_one};
use crate::wait::retry::{Backoff, retry};

/// How long a full socket may hold up the news that an end has moved.
const MOVE_WAIT: Duration = Duration::from_secs(5);

/// The set that watches a [`Control`], and its key there. The socket is registered as twice the
/// key, and the pidfd as one more.
pub type Watcher<'a> = Option<(&'a Poller, usize)>;

/// A packet that is still first in the socket's queue.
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

    pub fn version_error(&self) -> Error {
        let theirs = self.number();
        if theirs == VERSION {
            return Error::new(
                ErrorKind::Incompatible,
                "the peer has ?copy, and takes only sealed memory",
            )
            .remedy("drop ?memory=posix here, or add it there");
        }
        let cause =
            format!("the peer has layout version {theirs}, and this side version {VERSION}");
        Error::new(ErrorKind::Incompatible, cause)
    }
}

#[derive(Debug)]
pub struct Control {
    socket: OwnedFd,
    /// A forked child can keep the peer's socket open, so its process is watched as well.
    process: Process,
    /// For errors to name.
    pid: Option<Pid>,
    /// A parcel that came off the socket ahead of its record.
    parcel: Option<Vec<OwnedFd>>,
    /// Whether the socket still leads to the process that made it.
    unmoved: bool,
    gone: bool,
}

impl Control {
    pub fn new(socket: OwnedFd) -> Self {
        let pid = peer_pid(socket.as_fd()).filter(|&pid| pid != getpid());
        Self { socket, pid, process: Process::Unwatched, parcel: None, unmoved: true, gone: false }
    }

    /// For a socket that was just connected. A killed owner's forked child keeps its socket
    /// listening, with nobody to accept.
    pub fn is_alive(&mut self) -> Result<bool> {
        self.find_process(None)?;
        self.process_ended().map(|ended| !ended)
    }

    /// For a socket whose other end is on its way to a new program.
    pub fn to_child(socket: OwnedFd) -> Self {
        Self { unmoved: false, ..Self::new(socket) }
    }

    /// The other direction's control, which leads to the same process.
    pub fn sibling(&self, socket: OwnedFd) -> Self {
        Self {
            process: self.process.clone(),
            unmoved: self.unmoved,
            pid: self.pid,
            ..Self::new(socket)
        }
    }

    /// Starts watching the peer's process, unless the peer has said where it is.
    pub fn find_process(&mut self, watcher: Watcher<'_>) -> Result<()> {
        if self.unmoved && matches!(self.process, Process::Unwatched) {
            self.set_process(Process::behind(self.socket.as_fd())?, watcher)?;
        }
        Ok(())
    }

    /// What turns readable when the peer's process ends, if that can be watched.
    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.fds().nth(1)
    }

    fn set_process(&mut self, process: Process, watcher: Watcher<'_>) -> Result<()> {
        if let Some((poller, key)) = watcher {
            if let Process::Watched(new) = &process {
                poller.add(new, key * 2 + 1)?;
            }
            if let Process::Watched(old) = &self.process {
                poller.remove(old);
            }
        }
        self.process = process;
        Ok(())
    }

    pub fn watch(&self, poller: &Poller, key: usize) -> Result<()> {
        let added = self.fds().zip(key * 2..).try_for_each(|(fd, key)| poller.add(fd, key));
        added.inspect_err(|_| self.unwatch(poller))
    }

    pub fn unwatch(&self, poller: &Poller) {
        self.fds().for_each(|fd| poller.remove(fd));
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let pidfd = match &self.process {
            Process::Watched(pidfd) => Some(pidfd.as_fd()),
            Process::Unwatched | Process::Dead => None,
        };
        std::iter::once(self.socket.as_fd()).chain(pidfd)
    }

    /// Whether the peer has hung up or died, and everything that it sent here has been heard.
    #[inline]
    pub fn is_gone(&self) -> bool {
        self.gone
    }

    /// Takes the peer for gone, though its socket may be open in a forked child.
    pub fn give_up(&mut self) {
        self.gone = true;
    }

    /// Whether the process ended before it could be watched, so that no event will tell.
    pub fn died_unseen(&self) -> bool {
        matches!(self.process, Process::Dead)
    }

    pub fn process_ended(&self) -> Result<bool> {
        Ok(match &self.process {
            Process::Watched(pidfd) => is_readable(pidfd)?,
            Process::Unwatched => false,
            Process::Dead => true,
        })
    }

    /// Whether the peer has ended or hung up in both directions, so that it does nothing more.
    pub fn has_left_for_good(&self) -> bool {
        let events = poll_one(&self.socket, PollFlags::empty(), Some(Duration::ZERO));
        events.is_ok_and(|events| events.contains(PollFlags::HUP))
            || self.process_ended().unwrap_or(false)
    }

    pub fn pid(&self) -> Option<Pid> {
        self.pid
    }

    /// Names the peer in an error: "the sender (process 7)".
    pub fn describe(&self, role: &str) -> String {
        match self.pid.filter(|_| self.unmoved) {
            Some(pid) => format!("the {role} (process {})", pid.as_raw_pid()),
            None => format!("the {role}"),
        }
    }

    /// Wakes the peer. False if it has hung up.
    #[cold]
    pub fn wake(&self) -> bool {
        loop {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match rustix::net::send(&self.socket, &[packet::WAKE], flags) {
                // A full socket is readable already.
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
            let errno = match self.try_send(bytes, fds) {
                Ok(()) => return Ok(true),
                Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => return Ok(false),
                Err(Errno::INTR) => continue,
                // The second counts this user's descriptors in flight, until receivers take them.
                Err(errno @ (Errno::AGAIN | Errno::TOOMANYREFS)) => errno,
                Err(errno) => return Err(Error::os("pass descriptors", errno)),
            };
            let pause = backoff.next(deadline).ok_or_else(|| match errno {
                Errno::AGAIN => deadline.no_room(),
                _ => {
                    deadline.no_room().remedy("too many descriptors are in flight; raise ulimit -n")
                }
            })?;
            let writable = if errno == Errno::AGAIN { PollFlags::OUT } else { PollFlags::empty() };
            self.sleep_for(writable, Some(pause))?;
            if self.gone {
                return Ok(false);
            }
        }
    }

    pub fn try_send(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        socket::send_with_fds(&self.socket, &[IoSlice::new(bytes)], fds, SendFlags::DONTWAIT)
            .map(drop)
    }

    /// Tells the peer that this end is leaving its process, or has `arrived` in this one.
    pub fn announce_move(&mut self, arrived: bool) -> Result<()> {
        let own = if arrived { Process::own()? } else { Process::Unwatched };
        let pidfd = match &own {
            Process::Watched(pidfd) => Some(pidfd.as_fd()),
            Process::Unwatched | Process::Dead => None,
        };
        let sent = retry(&mut Deadline::In(MOVE_WAIT), || {
            match self.try_send(&[packet::MOVED], pidfd.as_slice()) {
                Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(Some(())),
                Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::INTR) => Ok(None),
                Err(errno) => Err(Error::os("tell the peer of the move", errno)),
            }
        });
        sent?.ok_or_else(|| Error::new(ErrorKind::TimedOut, "too many descriptors are in flight"))
    }

    /// Sleeps until the peer rings or goes, or for `timeout`.
    pub fn sleep(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.sleep_for(PollFlags::empty(), timeout)
    }

    fn sleep_for(&mut self, also: PollFlags, timeout: Option<Duration>) -> Result<()> {
        let (readable, ended) = match &self.process {
            Process::Dead => (true, true),
            Process::Unwatched => {
                let events = poll_one(&self.socket, PollFlags::IN | also, timeout)?;
                (!(events - PollFlags::OUT).is_empty(), false)
            }
            Process::Watched(pidfd) => {
                let socket = PollFd::new(&self.socket, PollFlags::IN | also);
                let mut fds = [socket, PollFd::new(pidfd, PollFlags::IN)];
                poll(&mut fds, timeout)?;
                (!(fds[0].revents() - PollFlags::OUT).is_empty(), !fds[1].revents().is_empty())
            }
        };
        // Only senders sleep here, and nobody sends them parcels.
        if (readable || ended) && (!self.hear(true, None)? || self.parcel.is_some()) {
            return Err(Error::corrupt("control packet"));
        }
        Ok(())
    }

    /// Handles waiting packets: one, or if `thorough`, enough to know whether the peer is gone.
    /// False if a parcel is in the way, because the one before it has not been taken.
    pub fn hear(&mut self, thorough: bool, watcher: Watcher<'_>) -> Result<bool> {
        self.hear_with(thorough, watcher, |_| Err(Error::corrupt("control packet")))
    }

    /// Like [`hear`](Self::hear), with `other` for packets of other kinds. If that fails, its
    /// packet stays first.
    pub fn hear_with(
        &mut self,
        thorough: bool,
        watcher: Watcher<'_>,
        mut other: impl FnMut(&Packet) -> Result<()>,
    ) -> Result<bool> {
        // A peer that floods the socket cannot keep the caller here. A real queue is far shorter.
        for _ in 0..if thorough { 4096 } else { 1 } {
            let Some(mut first) = self.peek()? else {
                // The process is asked first, so that its last packets are not missed.
                if !thorough || self.gone || !self.process_ended()? {
                    break;
                }
                if self.peek()?.is_none() {
                    self.gone = true;
                }
                continue;
            };
            match first.bytes[0] {
                packet::WAKE => {}
                packet::PARCEL if self.parcel.is_some() => return Ok(false),
                packet::PARCEL => self.parcel = Some(first.fds),
                packet::MOVED => {
                    self.set_process(
                        first
                            .fds
                            .pop()
                            .map_or(Process::Unwatched, |fd| Process::Watched(fd.into())),
                        watcher,
                    )?;
                    self.unmoved = false;
                }
                packet::REFUSAL => return Err(first.version_error()),
                _ => other(&first)?,
            }
            self.discard();
        }
        Ok(true)
    }

    /// The parcel that the current record asks for. It was sent before the record was published.
    pub fn parcel(&mut self, watcher: Watcher<'_>) -> Result<&mut Option<Vec<OwnedFd>>> {
        while self.parcel.is_none() {
            if !is_readable(&self.socket)? || self.gone {
                return Err(Error::corrupt("record of passed descriptors"));
            }
            self.hear(false, watcher)?;
        }
        Ok(&mut self.parcel)
    }

    /// Looks at the first packet. At the end of the stream there is none, and the peer is gone.
    pub fn peek(&mut self) -> Result<Option<Packet>> {
        let (mut bytes, mut ended) = ([0; 5], false);
        loop {
            match socket::peek(&self.socket, &mut bytes) {
                // A reset is reported once, ahead of packets that can still be read.
                Err(Errno::INTR | Errno::CONNRESET) => continue,
                Err(Errno::AGAIN) => {}
                Err(errno) => return Err(Error::os("receive descriptors", errno)),
                // The kernel looks at the queue first and at the hang-up second, so a last
                // packet can slip in between.
                Ok((0, _)) if !std::mem::replace(&mut ended, true) => continue,
                Ok((0, _)) => self.gone = true,
                Ok((_, fds)) => return Ok(Some(Packet { bytes, fds })),
            }
            return Ok(None);
        }
    }

    /// Removes the packet that [`peek`](Self::peek) gave, and gives its first byte.
    pub fn discard(&self) -> Option<u8> {
        let mut first = [0];
        loop {
            match rustix::net::recv(&self.socket, &mut first, RecvFlags::DONTWAIT) {
                Err(Errno::INTR | Errno::CONNRESET) => {}
                taken => return taken.ok().map(|_| first[0]),
            }
        }
    }

    /// Makes the peer's further packets fail. Those already sent can still be read.
    pub fn stop_hearing(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Read);
    }

    /// Makes the peer take this side for gone. Its own hang-up can still be heard.
    pub fn stop_speaking(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
    }

    /// Whether the peer has yet to hear a packet.
    pub fn is_unheard(&self) -> bool {
        socket::has_unread(&self.socket).unwrap_or(false)
    }

    /// Hangs up, even if a forked child has a copy of the socket.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
    }
}
