//! Who may use an abstract name. It has no file, so the kernel lets everybody in, and `?mode` is
//! applied here: as for a file that belongs to this process's user and group.

use std::os::fd::AsFd;

use nearwire_sys::socket::{self, Identity};
use rustix::fs::Mode;
use rustix::process::{getegid, geteuid, getuid};

use crate::address::Address;
use crate::error::{Doing, Error, ErrorKind, Result};

/// The most connections or datagrams that one call refuses, so that a flood cannot outlast a timeout.
pub const MOST_REFUSED: usize = 1024;

/// The users that an abstract name admits.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    mode: Mode,
    /// A connection shows its maker's effective user, and a datagram its sender's real one.
    users: [u32; 2],
    group: u32,
}

impl Access {
    /// `None` if there is nobody to keep out, or the kernel does that.
    pub fn of(address: &Address) -> Option<Self> {
        let mode = address.options.permissions();
        let users = [geteuid().as_raw(), getuid().as_raw()];
        let is_guarded = address.name().starts_with('@') && !mode.contains(Mode::WOTH);
        is_guarded.then(|| Self { mode, users, group: getegid().as_raw() })
    }

    /// Whether it admits no other user.
    pub(crate) fn is_private(&self) -> bool {
        !self.mode.contains(Mode::WGRP) && self.users == [geteuid().as_raw(); 2]
    }

    pub(crate) fn admits(&self, peer: Identity) -> bool {
        self.is_own(peer) || (self.mode.contains(Mode::WGRP) && peer.group == self.group)
    }

    fn is_own(&self, peer: Identity) -> bool {
        // A program that has changed its user since it opened the name may still reach it.
        self.users.contains(&peer.user) || peer.user == geteuid().as_raw()
    }

    /// Whether the process that made an accepted connection is let in.
    pub fn admits_peer(&self, connection: impl AsFd) -> bool {
        let is_member = || socket::peer_groups(&connection).contains(&self.group);
        socket::peer_identity(&connection).is_ok_and(|peer| self.admits(peer))
            || (self.mode.contains(Mode::WGRP) && is_member())
    }

    /// Refuses a connection to a name that an untrusted user has taken.
    pub(crate) fn check_owner(&self, connection: impl AsFd) -> Result<()> {
        let owner = socket::peer_identity(connection).doing("find the name's owner")?;
        // Root is trusted: system services have such names, and it could read the messages anyway.
        if self.is_own(owner) || owner.user == 0 || self.mode.contains(Mode::WGRP) {
            return Ok(());
        }
        let cause = format!("this name belongs to user {}", owner.user);
        Err(Error::new(ErrorKind::PermissionDenied, cause)
            .remedy("run both ends as one user, or give both ?mode=660 or ?mode=666"))
    }
}
