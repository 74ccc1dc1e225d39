//! Watches the process at the other end of a socket. A hang-up alone would miss some deaths,
//! because a forked child can keep a dead peer's socket open.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nearwire_sys::process::Process;
use nearwire_sys::socket::{Identity, peer_identity};
use rustix::process::{Pid, getpid};

use crate::error::Result;
use crate::wait::poller::{Poller, is_readable};

/// The poller that watches a connection, if any, and the connection's key.
pub type Watcher<'a> = Option<(&'a Poller, usize)>;

/// What a poller can report of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Socket,
    Pidfd,
    /// The eventfd through which the writer wakes the reader.
    Event,
}

impl Signal {
    const ALL: [Self; 3] = [Self::Socket, Self::Pidfd, Self::Event];

    /// The poller's key for this signal of the connection with the key `connection`.
    pub fn key(self, connection: usize) -> usize {
        connection * Self::ALL.len() + self as usize
    }

    /// The connection and the signal that a poller's key stands for.
    pub fn of(key: usize) -> (usize, Self) {
        (key / Self::ALL.len(), Self::ALL[key % Self::ALL.len()])
    }
}

#[derive(Clone, Debug)]
pub struct PeerProcess {
    process: Process,
    /// The process that made the socket's other end, unless it is this one.
    pub pid: Option<Pid>,
    /// Who has that end now, as far as the kernel has vouched for it.
    pub identity: Option<Identity>,
    /// Whether that end has left the process that made it. Only a `MOVED` packet then says where it
    /// is.
    has_moved: bool,
}

impl PeerProcess {
    pub fn new(socket: BorrowedFd<'_>) -> Self {
        let identity = peer_identity(socket).ok();
        let pid = identity.and_then(|identity| identity.pid).filter(|&pid| pid != getpid());
        Self { process: Process::Unwatched, pid, identity, has_moved: false }
    }

    /// Starts watching the process that made the other end of `socket`, unless that end has moved.
    pub fn find(&mut self, socket: BorrowedFd<'_>, watcher: Watcher<'_>) -> Result<()> {
        if !self.has_moved && matches!(self.process, Process::Unwatched) {
            self.replace(Process::behind(socket)?, watcher)?;
        }
        Ok(())
    }

    /// Follows the peer to the process of `pidfd`, or with `None`, stops watching while it moves.
    pub fn moved(&mut self, pidfd: Option<OwnedFd>, watcher: Watcher<'_>) -> Result<()> {
        let process = pidfd.map_or(Process::Unwatched, |pidfd| Process::Watched(pidfd.into()));
        self.replace(process, watcher)?;
        self.has_moved = true;
        self.identity = None;
        Ok(())
    }

    fn replace(&mut self, process: Process, watcher: Watcher<'_>) -> Result<()> {
        if let Some((poller, key)) = watcher {
            if let Some(new) = pidfd_of(&process) {
                poller.add(new, Signal::Pidfd.key(key))?;
            }
            if let Some(old) = self.pidfd() {
                poller.remove(old);
            }
        }
        self.process = process;
        Ok(())
    }

    /// What turns readable when the process ends, if that can be watched.
    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        pidfd_of(&self.process)
    }

    /// Whether the process ended before it could be watched, so that no poller will report it.
    pub fn died_unwatched(&self) -> bool {
        matches!(self.process, Process::Dead)
    }

    pub fn has_ended(&self) -> Result<bool> {
        self.pidfd().map_or(Ok(self.died_unwatched()), is_readable)
    }

    /// Names the peer in an error: "the sender (process 7)".
    pub fn describe(&self, role: &str) -> String {
        match self.pid.filter(|_| !self.has_moved) {
            Some(pid) => format!("the {role} (process {})", pid.as_raw_pid()),
            None => format!("the {role}"),
        }
    }
}

pub fn pidfd_of(process: &Process) -> Option<BorrowedFd<'_>> {
    match process {
        Process::Watched(pidfd) => Some(pidfd.as_fd()),
        Process::Unwatched | Process::Dead => None,
    }
}
