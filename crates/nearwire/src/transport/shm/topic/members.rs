//! Who takes part in a topic.
//!
//! Each participant owns a name in the topic's directory, and that name says what it is:
//! `pub.ID`, `pub.ID.thread` or `sub.ID.DEPTH.BYTES.OVERFLOW`.
//! A participant listens first and reads the directory
//! second, so of any two, at least one finds the other.

use std::path::PathBuf;

use nearwire_sys::fork::Origin;
use rustix::fs;
use rustix::io::Errno;

use super::queue_policy::{Overflow, QueuePolicy};
use super::spool::SPOOL;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::shm::names::claim::{Claim, owner_of};
use crate::transport::shm::names::directory;
use crate::transport::shm::names::name::{LOCK, Name, TOPIC};
use crate::transport::shm::names::schema;
use crate::wait::deadline::Deadline;
use crate::wait::retry::retry;

/// How long a join is tried again, while other participants make or remove the directory.
const JOIN_WAIT: std::time::Duration = std::time::Duration::from_secs(1);

/// The longest that a new subscriber waits for a publisher that admits it on a thread.
pub const ADMISSION_WAIT: std::time::Duration = std::time::Duration::from_millis(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Publisher {
        admits_on_thread: bool,
    },
    /// With the policy that it chose, if it did.
    Subscriber(Option<QueuePolicy>),
}

impl Role {
    fn file(self, id: u64) -> String {
        match self {
            Self::Publisher { admits_on_thread: false } => format!("pub.{id:016x}"),
            Self::Publisher { admits_on_thread: true } => format!("pub.{id:016x}.thread"),
            Self::Subscriber(chosen) => {
                let QueuePolicy { depth, bytes, overflow } = chosen.unwrap_or(QueuePolicy::DEFAULT);
                let overflow = match overflow {
                    Overflow::Report => "default",
                    Overflow::Drop => "drop",
                    Overflow::Block => "block",
                };
                format!("sub.{id:016x}.{depth}.{bytes}.{overflow}")
            }
        }
    }

    fn parse(file: &str) -> Option<Self> {
        match file.split('.').collect::<Vec<_>>()[..] {
            ["pub", _] => Some(Self::Publisher { admits_on_thread: false }),
            ["pub", _, "thread"] => Some(Self::Publisher { admits_on_thread: true }),
            ["sub", _, _, _, "default"] => Some(Self::Subscriber(None)),
            ["sub", _, depth, bytes, overflow] => {
                let overflow = if overflow == "block" { Overflow::Block } else { Overflow::Drop };
                let policy =
                    QueuePolicy::clamped(depth.parse().ok()?, bytes.parse().ok()?, overflow);
                Some(Self::Subscriber(Some(policy)))
            }
            _ => None,
        }
    }
}

/// A participant's view of the directory. The last to drop one removes it.
#[derive(Debug)]
pub struct Members {
    topic: Name,
    directory: PathBuf,
    origin: Origin,
}

impl Members {
    pub fn of(topic: &str) -> Result<Self> {
        let topic = Name::resolve(topic)?;
        Ok(Self { directory: topic.path(TOPIC), topic, origin: Origin::here() })
    }

    /// Fails with `Incompatible` if a live participant has another schema. Each shows its own before
    /// it reads the others', so of two that join at once, at least one fails.
    pub fn join(&self, role: Role, schema: Option<&str>) -> Result<Claim> {
        let claim = self.claim(role)?.with_schema(schema)?;
        let Some(ours) = schema else { return Ok(claim) };
        for (member, role) in self.members()? {
            let role = match role {
                Role::Publisher { .. } => "a publisher",
                Role::Subscriber(_) => "a subscriber",
            };
            // A topic's directory is never sticky, so the member's user does not matter.
            if let Err(error) = schema::compare(&member, 0, role, ours)
                && Self::is_live(&member)?
            {
                return Err(error);
            }
        }
        Ok(claim)
    }

    fn claim(&self, role: Role) -> Result<Claim> {
        let mut failure = Error::of(ErrorKind::TimedOut);
        let claim = retry(&mut Deadline::In(JOIN_WAIT), || {
            let name = member(&self.topic, &role.file(nearwire_sys::random()));
            let created = self.topic.directory.create_subdirectory(&self.directory);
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

    pub fn members(&self) -> Result<Vec<(Name, Role)>> {
        members(&self.topic)
    }

    /// Whether a member lives. What a dead one left is removed.
    pub fn is_live(member: &Name) -> Result<bool> {
        match owner_of(member) {
            Ok(None) => {
                // Dropping the claim removes the member's socket and lock file.
                if let Ok(_claim) = Claim::acquire(member.clone()) {
                    let _ = std::fs::remove_dir_all(member.path(SPOOL));
                }
            }
            // Another user has just made the lock file, and has yet to set its mode.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            owner => return owner.map(|_| true),
        }
        Ok(false)
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            return;
        }
        // A spool is made after its subscriber's lock file, so one with none is of no use.
        for file in directory::list(&self.directory).unwrap_or_default() {
            if let Some((owner, SPOOL)) = file.rsplit_once('.')
                && !member(&self.topic, owner).path(LOCK).exists()
            {
                let _ = std::fs::remove_dir_all(self.directory.join(&file));
            }
        }
        // If any member lives, it removes the directory when it leaves.
        let members = self.members().unwrap_or_default();
        if !members.iter().any(|(name, _)| Self::is_live(name).unwrap_or(true)) {
            let _ = fs::rmdir(&self.directory);
        }
    }
}

/// Whether a join may have failed only because of another participant. That may have taken the new
/// lock file for a dead member's, have yet to set the mode of the directory, or have removed it.
fn may_be_race(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InUse | ErrorKind::PermissionDenied)
        || error.raw_os_error() == Some(Errno::NOENT.raw_os_error())
}

fn member(topic: &Name, file: &str) -> Name {
    topic.beside(format!("{}.{TOPIC}/{file}", topic.file))
}

/// Every participant of a topic, living or not.
pub fn members(topic: &Name) -> Result<Vec<(Name, Role)>> {
    let parse = |file: &String| {
        let file = file.strip_suffix(".lock")?;
        Some((member(topic, file), Role::parse(file)?))
    };
    Ok(directory::list(&topic.path(TOPIC))?.iter().filter_map(parse).collect())
}
