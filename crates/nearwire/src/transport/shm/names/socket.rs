//! The socket that listens under a name, and puts the name back when something removes it.
//!
//! systemd's `RemoveIPC` empties a user's part of `/dev/shm` at logout, also under processes that
//! live on. Nothing can keep it from that, so the owner checks its name now and then.

use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime};

use nearwire_sys::event::TimerFd;
use nearwire_sys::socket;
use rustix::net::Shutdown;

use super::claim::Claim;
use crate::error::{Error, ErrorKind, Result};
use crate::wait::poller::{Poller, is_readable};

/// The key that the sockets and the timer have in their owner's poller.
pub const LISTENER: usize = usize::MAX;
/// How often the name is checked. It must be back within a second.
const CHECK_EVERY: Duration = Duration::from_millis(750);
/// How soon a first failure to put it back is tried again. It may only have been a race.
const RETRY: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct NamedSocket {
    /// The last has the name. Earlier ones have lost it, and stay while peers are queued on them.
    sockets: Vec<OwnedFd>,
    timer: TimerFd,
    /// The socket file's time, which is this owner's [key](super::name::Name::key) for life.
    created: Duration,
    /// The attempts in a row to put the name back that failed.
    failures: u32,
    _directory_lock: Option<OwnedFd>,
    pub claim: Claim,
}

impl NamedSocket {
    /// The poller reports [`LISTENER`] when it is time to [`accept`](Self::accept) or to
    /// [`keep_name`](Self::keep_name).
    pub fn open(claim: Claim, poller: &Poller) -> Result<Self> {
        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (timer, _directory_lock) = (TimerFd::new()?, claim.name.directory.protect());
        poller.add(&timer, LISTENER)?;
        let mut listener =
            Self { sockets: Vec::new(), timer, created, failures: 0, _directory_lock, claim };
        listener.listen(poller)?;
        listener.check_in(CHECK_EVERY);
        Ok(listener)
    }

    fn listen(&mut self, poller: &Poller) -> Result<()> {
        let socket = self.claim.listen(self.created)?;
        poller.add(&socket, LISTENER).inspect_err(|_| self.claim.remove_sockets())?;
        self.sockets.push(socket);
        Ok(())
    }

    /// Sets when the poller next reports the key by itself.
    pub fn check_in(&self, delay: Duration) {
        let _ = self.timer.set(Some(delay), Some(CHECK_EVERY));
    }

    pub fn has_queued(&self) -> Result<bool> {
        self.sockets.iter().try_fold(false, |any, socket| Ok(any || is_readable(socket)?))
    }

    pub fn accept(&self) -> Result<Option<OwnedFd>> {
        let accepted = self.sockets.iter().find_map(|socket| socket::accept(socket).transpose());
        Ok(accepted.transpose()?)
    }

    /// If it is time, checks the name and puts it back. True if it had to. If that fails twice in a
    /// row, the error is given once, and later attempts fail in silence.
    pub fn keep_name(&mut self, poller: &Poller) -> Result<bool> {
        if !self.timer.take() {
            return Ok(false);
        }
        if self.sockets.len() > 1 && !is_readable(&self.sockets[0])? {
            poller.remove(self.sockets.remove(0));
        }
        if self.claim.is_reachable() { Ok(false) } else { self.restore(poller) }
    }

    /// Like [`keep_name`](Self::keep_name), at any time. It is quicker, and sees only that the
    /// name's files were deleted.
    pub fn keep_name_now(&mut self, poller: &Poller) -> Result<bool> {
        if self.failures == 0 && self.claim.is_deleted() { self.restore(poller) } else { Ok(false) }
    }

    fn restore(&mut self, poller: &Poller) -> Result<bool> {
        let restored = self.claim.renew().and_then(|()| self.listen(poller));
        self.failures = if restored.is_ok() { 0 } else { self.failures.saturating_add(1) };
        match restored {
            Ok(()) => self._directory_lock = self.claim.name.directory.protect(),
            Err(_) if self.failures == 1 => self.check_in(RETRY),
            Err(error) if self.failures == 2 => return Err(lost_name(&error)),
            Err(_) => {}
        }
        Ok(self.failures == 0)
    }

    /// Refuses further peers, even if a forked child has a copy of the socket. Those that are
    /// queued can still be accepted.
    pub fn shut_down(&self) {
        for socket in &self.sockets {
            let _ = rustix::net::shutdown(socket, Shutdown::Both);
        }
    }
}

fn lost_name(error: &Error) -> Error {
    let kind = if error.kind() == ErrorKind::InUse { ErrorKind::InUse } else { ErrorKind::Io };
    let cause = format!("the name was removed, and cannot be put back: {}", error.cause());
    Error::new(kind, cause)
        .remedy("no new peer can reach this end until it can; calls go on trying")
}
