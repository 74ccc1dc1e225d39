//! A name that any number of processes share, such as a topic's.
//!
//! It is a directory, `NAME.SUFFIX`, in which each member owns a name of its own.

use std::path::PathBuf;
use std::time::Duration;

use rustix::fs;
use rustix::io::Errno;

use super::claim::{Claim, owner_of};
use super::name::Name;
use super::{directory, schema};
use crate::error::{Error, ErrorKind, Result};
use crate::wait::deadline::Deadline;
use crate::wait::retry::retry;

/// How long a join is tried again, while other members make or remove the directory.
const JOIN_WAIT: Duration = Duration::from_secs(1);

/// Tells whether a member lives, and removes what a dead one left.
pub type IsLive = fn(&Name) -> Result<bool>;

#[derive(Debug)]
pub struct Group {
    pub name: Name,
    suffix: &'static str,
    pub directory: PathBuf,
}

impl Group {
    pub fn new(name: Name, suffix: &'static str) -> Self {
        Self { directory: name.path(suffix), name, suffix }
    }

    /// The name of the member whose files, less their suffix, are called `file`.
    pub fn member(&self, file: &str) -> Name {
        self.name.beside(format!("{}.{}/{file}", self.name.file, self.suffix))
    }

    /// What the files of every member are called, living or not.
    pub fn files(&self) -> Result<Vec<String>> {
        let files = directory::list(&self.directory)?;
        Ok(files.iter().filter_map(|file| Some(file.strip_suffix(".lock")?.into())).collect())
    }

    pub fn members(&self) -> Result<Vec<Name>> {
        Ok(self.files()?.iter().map(|file| self.member(file)).collect())
    }

    /// Becomes a member. `file` names its files, given a random number.
    pub fn join(&self, file: impl Fn(u64) -> String) -> Result<Claim> {
        let mut failure = Error::of(ErrorKind::TimedOut);
        let claim = retry(&mut Deadline::In(JOIN_WAIT), || {
            let name = self.member(&file(nearwire_sys::random()));
            let created = self.name.directory.create_subdirectory(&self.directory);
            match created.and_then(|()| Claim::acquire(name)) {
                Err(error) if may_be_race(&error) => {
                    failure = error;
                    Ok(None)
                }
                claim => claim.map(Some),
            }
        });
        claim?.ok_or(failure)
    }

    /// Removes the directory unless a member lives, which then does so when it leaves.
    pub fn remove_if_empty(&self, is_live: IsLive) {
        let members = self.members().unwrap_or_default();
        if !members.iter().any(|member| is_live(member).unwrap_or(true)) {
            let _ = fs::rmdir(&self.directory);
        }
    }
}

/// Whether a member lives. A dead one's name is removed, after `tidy` has removed its other files.
pub fn is_live(member: &Name, tidy: impl FnOnce()) -> Result<bool> {
    match owner_of(member) {
        Ok(None) => {
            // Dropping the claim removes the member's socket and lock file.
            if let Ok(_claim) = Claim::acquire(member.clone()) {
                tidy();
            }
        }
        // Another user has just made the lock file, and has yet to set its mode.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
        owner => return owner.map(|_| true),
    }
    Ok(false)
}

/// Fails with `Incompatible` if a live member, which the error calls `role`, has another schema. Each
/// shows its own before it reads the others', so of two that join at once, at least one fails.
pub fn compare_schema(member: &Name, role: &str, ours: &str, is_live: IsLive) -> Result<()> {
    // A group's directory is never sticky, so the member's user does not matter.
    match schema::compare(member, 0, role, ours) {
        Err(error) if is_live(member)? => Err(error),
        _ => Ok(()),
    }
}

/// Whether a join may have failed only because of another process. That may have taken the new lock
/// file for a dead member's, have yet to set the mode of the directory, or have removed it.
fn may_be_race(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InUse | ErrorKind::PermissionDenied)
        || error.raw_os_error() == Some(Errno::NOENT.raw_os_error())
}
