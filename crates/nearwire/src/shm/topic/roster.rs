//! Who takes part in a topic.
//!
//! Each participant owns a name in the topic's directory, and that name says what it is:
//! `pub.ID`, or `sub.ID.DEPTH.BYTES.OVERFLOW`. A participant listens first and reads the directory
//! second, so of any two, at least one finds the other.

use std::io;
use std::path::PathBuf;

use rustix::fs::{self, FileType, Mode};
use rustix::io::Errno;

use crate::deadline::{Deadline, retry};
use crate::error::Doing;
use crate::options::{DEEPEST, Options};
use crate::shm::name::{Claim, Name, TOPIC};
use crate::sys::fork::Origin;
use crate::{Error, ErrorKind, Result};

/// How long a join is tried again, while other participants make or remove the directory.
const JOIN_WAIT: std::time::Duration = std::time::Duration::from_secs(1);

/// What a subscriber asks of its publishers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The messages that may wait for it.
    pub depth: usize,
    /// The bytes of large messages that may wait for it.
    pub bytes: usize,
    pub block: bool,
}

impl Terms {
    /// The ceiling of `bytes`.
    pub const MOST_BYTES: usize = 1 << 30;

    pub fn of(options: &Options) -> Self {
        let (depth, bytes) =
            options.depth.map_or((1024, 128 << 20), |depth| (depth, Self::MOST_BYTES));
        Self { depth, bytes, block: options.block == Some(true) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Publisher,
    Subscriber(Terms),
}

impl Role {
    fn file(self, id: u64) -> String {
        match self {
            Self::Publisher => format!("pub.{id:016x}"),
            Self::Subscriber(Terms { depth, bytes, block }) => {
                format!("sub.{id:016x}.{depth}.{bytes}.{}", if block { "block" } else { "drop" })
            }
        }
    }

    fn parse(file: &str) -> Option<Self> {
        match file.split('.').collect::<Vec<_>>()[..] {
            ["pub", _] => Some(Self::Publisher),
            ["sub", _, depth, bytes, overflow] => Some(Self::Subscriber(Terms {
                depth: depth.parse().ok().filter(|depth| (1..=DEEPEST).contains(depth))?,
                bytes: bytes.parse::<usize>().ok()?.min(Terms::MOST_BYTES),
                block: overflow == "block",
            })),
            _ => None,
        }
    }
}

/// A participant's view of the directory. The last to drop one removes it.
#[derive(Debug)]
pub struct Roster {
    topic: Name,
    directory: PathBuf,
    origin: Origin,
}

impl Roster {
    pub fn of(topic: &str) -> Result<Self> {
        let topic = Name::resolve(topic)?;
        Ok(Self { directory: topic.path(TOPIC), topic, origin: Origin::here() })
    }

    pub fn join(&self, role: Role) -> Result<Claim> {
        let mut failure = Error::of(ErrorKind::TimedOut);
        let claim = retry(&mut Deadline::In(JOIN_WAIT), || {
            let name = member(&self.topic, &role.file(crate::sys::random()));
            // The last to leave may remove the directory, another user may not have opened it up
            // yet, and a participant may take a lock file that is not locked yet for stale.
            match self.create().and_then(|()| name.claim()) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::InUse | ErrorKind::PermissionDenied)
                        || error.raw_os_error() == Some(libc::ENOENT) =>
                {
                    failure = error;
                    Ok(None)
                }
                claim => claim.map(Some),
            }
        });
        claim?.ok_or(failure)
    }

    fn create(&self) -> Result<()> {
        let (path, files) = (&self.directory, self.topic.mode.bits());
        let mode = Mode::from_raw_mode(files | (files & 0o444) >> 2);
        match fs::mkdir(path, mode) {
            Err(Errno::EXIST) => {}
            made => {
                // The umask must not keep out whoever the directory above lets in.
                let opened = made.and_then(|()| fs::stat(path)).and_then(|found| {
                    fs::chmod(path, mode | (Mode::from_raw_mode(found.st_mode) & Mode::SGID))
                });
                return opened.doing(format_args!("create {path:?}"));
            }
        }
        let found = fs::lstat(path).doing(format_args!("examine {path:?}"))?;
        if FileType::from_raw_mode(found.st_mode).is_dir() {
            Ok(())
        } else {
            Err(crate::shm::name::in_the_way(path))
        }
    }

    pub fn members(&self) -> Result<Vec<(Name, Role)>> {
        members(&self.topic)
    }

    /// Whether a member lives. What a dead one left is removed.
    pub fn is_live(member: &Name) -> Result<bool> {
        match member.owner() {
            Ok(None) => drop(member.clone().claim()),
            // Another user's file, which it has not opened up yet.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            owner => return owner.map(|_| true),
        }
        Ok(false)
    }
}

impl Drop for Roster {
    fn drop(&mut self) {
        if self.origin.is_here() {
            // One that lives will tidy up when it leaves.
            let members = self.members().unwrap_or_default();
            if !members.iter().any(|(name, _)| Self::is_live(name).unwrap_or(true)) {
                let _ = fs::rmdir(&self.directory);
            }
        }
    }
}

fn member(topic: &Name, file: &str) -> Name {
    topic.beside(format!("{}.{TOPIC}/{file}", topic.file()))
}

/// Every participant of a topic, living or not.
pub fn members(topic: &Name) -> Result<Vec<(Name, Role)>> {
    let path = topic.path(TOPIC);
    let entries = match std::fs::read_dir(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
    };
    let parse = |entry: &std::fs::DirEntry| {
        let file = entry.file_name().into_string().ok()?;
        let file = file.strip_suffix(".lock")?;
        Some((member(topic, file), Role::parse(file)?))
    };
    Ok(entries.doing(format_args!("read {path:?}"))?.iter().filter_map(parse).collect())
}
