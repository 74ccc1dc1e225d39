//! Who takes part in a topic.
//!
//! Each participant owns a name in the topic's directory, and that name says what it is:
//! `pub.ID`, `pub.ID.thread` or `sub.ID.DEPTH.BYTES.OVERFLOW`.
//! A participant listens first and reads the directory
//! second, so of any two, at least one finds the other.

use nearwire_sys::fork::Origin;

use super::queue_policy::{Overflow, QueuePolicy};
use super::spool::SPOOL;
use crate::error::Result;
use crate::transport::shm::names::claim::Claim;
use crate::transport::shm::names::directory;
use crate::transport::shm::names::group::{self, Group};
use crate::transport::shm::names::name::{LOCK, Name, TOPIC};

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
    group: Group,
    origin: Origin,
}

impl Members {
    pub fn of(topic: &str) -> Result<Self> {
        Ok(Self { group: Group::new(Name::resolve(topic)?, TOPIC), origin: Origin::here() })
    }

    /// Fails with `Incompatible` if a live participant has another schema.
    pub fn join(&self, role: Role, schema: Option<&str>) -> Result<Claim> {
        let claim = self.group.join(|id| role.file(id))?.with_schema(schema)?;
        let Some(ours) = schema else { return Ok(claim) };
        for (member, role) in self.members()? {
            let role = match role {
                Role::Publisher { .. } => "a publisher",
                Role::Subscriber(_) => "a subscriber",
            };
            group::compare_schema(&member, role, ours, Self::is_live)?;
        }
        Ok(claim)
    }

    pub fn members(&self) -> Result<Vec<(Name, Role)>> {
        members(&self.group)
    }

    /// Whether a member lives. What a dead one left is removed.
    pub fn is_live(member: &Name) -> Result<bool> {
        group::is_live(member, || _ = std::fs::remove_dir_all(member.path(SPOOL)))
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            return;
        }
        // A spool is made after its subscriber's lock file, so one with none is of no use.
        for file in directory::list(&self.group.directory).unwrap_or_default() {
            if let Some((owner, SPOOL)) = file.rsplit_once('.')
                && !self.group.member(owner).path(LOCK).exists()
            {
                let _ = std::fs::remove_dir_all(self.group.directory.join(&file));
            }
        }
        self.group.remove_if_empty(Self::is_live);
    }
}

/// Every participant of a topic, living or not.
pub fn members(topic: &Group) -> Result<Vec<(Name, Role)>> {
    let parse = |file: &String| Some((topic.member(file), Role::parse(file)?));
    Ok(topic.files()?.iter().filter_map(parse).collect())
}
