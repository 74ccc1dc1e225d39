//! Which servers share a name. Each owns a name of its own in the directory `NAME.servers`.
//!
//! A name has either those or one sole server. Each kind takes its place first and looks for the
//! other second, so of two that start at once, at least one fails.

use nearwire_sys::fork::Origin;

use crate::error::{Error, ErrorKind, Result};
use crate::transport::shm::names::claim::{Claim, owner_of};
use crate::transport::shm::names::group::{self, Group};
use crate::transport::shm::names::name::{Name, SERVERS};

pub fn servers_of(name: &Name) -> Group {
    Group::new(name.clone(), SERVERS)
}

/// Whether a server lives. What a dead one left is removed.
pub fn is_live(server: &Name) -> Result<bool> {
    group::is_live(server, || ())
}

/// For a sole server that has claimed its name.
pub fn check_not_shared(name: &Name) -> Result<()> {
    for server in servers_of(name).members()? {
        if is_live(&server)? {
            let error = Error::new(ErrorKind::InUse, "several servers share this name");
            return Err(error.remedy("add ?shared to be one of them"));
        }
    }
    Ok(())
}

/// The last server to drop this removes the directory. Its claim must be dropped first.
pub struct Membership(Group, Origin);

impl Membership {
    pub fn new(name: &Name) -> Self {
        Self(servers_of(name), Origin::here())
    }

    pub fn join(&self, schema: Option<&str>) -> Result<Claim> {
        let claim = self.0.join(|id| format!("{id:016x}"))?.with_schema(schema)?;
        if owner_of(&self.0.name)?.is_some() {
            let error = Error::new(ErrorKind::InUse, "this name's owner does not share it");
            return Err(error.remedy("give every server ?shared"));
        }
        if let Some(ours) = schema {
            let compare = |other: &_| group::compare_schema(other, "a server", ours, is_live);
            self.0.members()?.iter().try_for_each(compare)?;
        }
        Ok(claim)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.1.is_here() {
            self.0.remove_if_empty(is_live);
        }
    }
}
