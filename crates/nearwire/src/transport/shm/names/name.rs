//! The files of a name.
//!
//! A name is two files in a private directory: `NAME.sock`, which senders connect to, and
//! `NAME.lock`, which its owner has [claimed](super::claim). A server has `NAME.srv` in place of
//! `NAME.sock`. A topic is the directory `NAME.topic`, in which each participant owns a name, and
//! the servers that share a name have `NAME.servers` in the same way.
//!
//! In a sticky directory, nobody can replace the socket that another user's killed process left.
//! The new owner's is then `NAME.c-UID` or `NAME.s-UID`, and the newest socket is the one that
//! counts.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nearwire_sys::socket;
use rustix::fs;
use rustix::io::Errno;
use rustix::net::SocketType;
use rustix::process::geteuid;

use super::directory::{self, Directory};
use crate::error::{Doing, Error, ErrorKind, Result};

/// The longest name in bytes. With a suffix it must fit a socket address behind `/proc/self/fd/N`.
const LONGEST: usize = 80;

/// The suffixes of a name's files.
pub const CHANNEL: &str = "sock";
pub const SERVICE: &str = "srv";
pub const TOPIC: &str = "topic";
pub const SERVERS: &str = "servers";
pub const LOCK: &str = "lock";

#[derive(Clone, Debug)]
pub struct Name {
    pub directory: Directory,
    /// Its files' path from the directory, less their suffix.
    pub file: String,
    /// The suffix of the socket.
    pub socket: &'static str,
}

/// What came of connecting to a name.
pub enum Dial {
    Connected(OwnedFd),
    Nobody,
    /// The owner's queue is full.
    Busy,
}

impl Name {
    pub fn is_valid(name: &str) -> bool {
        name.len() <= LONGEST && name.chars().all(|c| c.is_alphanumeric() || "._-/:@+".contains(c))
    }

    /// Like [`is_valid`](Self::is_valid), with an error that gives the rule.
    pub fn check(name: &str) -> Result<()> {
        if !Self::is_valid(name) {
            let cause =
                format!("a name is up to {LONGEST} bytes of letters, digits and . _ - / : @ +");
            return Err(Error::new(ErrorKind::InvalidAddress, cause));
        }
        Ok(())
    }

    /// Checks the name, and makes the directory if it is missing.
    pub fn resolve(name: &str) -> Result<Self> {
        Self::check(name)?;
        // No name holds a comma, so two names never share a file.
        Ok(Self { directory: Directory::find()?, file: name.replace('/', ","), socket: CHANNEL })
    }

    /// Like [`resolve`](Self::resolve), for a server or a client.
    pub fn of_service(name: &str) -> Result<Self> {
        Ok(Self { socket: SERVICE, ..Self::resolve(name)? })
    }

    /// The name whose files, less their suffix, are at `file` in the same directory.
    pub fn beside(&self, file: String) -> Self {
        Self { directory: self.directory.clone(), file, socket: self.socket }
    }

    /// The last part of [`file`](Self::file), which for a topic's member is its name in the topic.
    pub fn base_name(&self) -> &str {
        self.file.rsplit_once('/').map_or(&self.file, |(_, base)| base)
    }

    pub fn path(&self, suffix: &str) -> PathBuf {
        self.directory.path.join(format!("{}.{suffix}", self.file))
    }

    /// Whether only their maker can replace its files. A group's directory is never sticky.
    pub fn is_sticky(&self) -> bool {
        self.directory.is_sticky() && !self.file.contains('/')
    }

    /// The path that this user has in place of `path(suffix)`, in a sticky directory.
    pub fn user_path(&self, suffix: &str) -> PathBuf {
        self.path(&format!("{}{:x}", user_prefix(suffix), geteuid().as_raw()))
    }

    /// The socket of the present owner, or of the last.
    fn socket_path(&self) -> PathBuf {
        let usual = self.path(self.socket);
        if !self.is_sticky() || fs::lstat(self.path(LOCK)).is_err() {
            return usual;
        }
        let start = format!("{}.{}", self.file, user_prefix(self.socket));
        let is_other =
            |file: &String| file.strip_prefix(&start).is_some_and(|user| !user.contains('.'));
        let files = directory::list(&self.directory.path).unwrap_or_default();
        let others = files.into_iter().filter(is_other).map(|file| self.directory.path.join(file));
        others.chain([usual.clone()]).max_by_key(|path| time_of(path)).unwrap_or(usual)
    }

    /// A number that stands for the present owner, if there is one: the time of its socket file,
    /// which is when it first listened, in nanoseconds.
    pub fn key(&self) -> Option<u64> {
        time_of(&self.socket_path())
    }

    pub fn connect(&self) -> Result<Dial> {
        let (socket, path) = (socket::new(SocketType::SEQPACKET)?, self.socket_path());
        match socket::at_path(&path, |address| rustix::net::connect(&socket, address)) {
            Err(Errno::NOENT | Errno::CONNREFUSED) => Ok(Dial::Nobody),
            Err(Errno::AGAIN | Errno::INTR) => Ok(Dial::Busy),
            connected => connected
                .map(|()| Dial::Connected(socket))
                .doing(format_args!("connect to {path:?}")),
        }
    }
}

/// What the suffix of one user's own socket starts with.
fn user_prefix(suffix: &str) -> &'static str {
    match suffix {
        CHANNEL => "c-",
        SERVICE => "s-",
        _ => "n-",
    }
}

/// [`CHANNEL`] or [`SERVICE`], if a file with this suffix is such a socket, or one user's own.
pub fn kind_of(suffix: &str) -> Option<&'static str> {
    [CHANNEL, SERVICE]
        .into_iter()
        .find(|&kind| suffix == kind || suffix.starts_with(user_prefix(kind)))
}

fn time_of(path: &Path) -> Option<u64> {
    let found = fs::lstat(path).ok()?;
    Some((found.st_mtime as u64).wrapping_mul(1_000_000_000).wrapping_add(found.st_mtime_nsec as _))
}
