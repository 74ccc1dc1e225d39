//! Names: where they live, and who owns one.
//!
//! A name is two files in a private directory. `NAME.sock` is what senders connect to, and the
//! holder of an `F_SETLK` lock on `NAME.lock` is the owner. Only that kind of lock ends with its
//! process: `flock`, OFD locks and the listening socket all live on in a forked child.
//!
//! A server has `NAME.srv` in place of `NAME.sock`. A topic is the directory `NAME.topic`, in which
//! each participant owns a name of its own.
//!
//! In a sticky directory, nobody can replace the socket that another user's killed process left.
//! The new owner's is then `NAME.c-UID` or `NAME.s-UID`, and the newest socket is the one that counts.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nearwire_sys::fork::{Origin, PerProcess};
use nearwire_sys::{fd, socket};
use rustix::fs::{
    self, AtFlags, CWD, FileType, FlockOperation, Mode, OFlags, Timespec, Timestamps,
};
use rustix::io::Errno;
use rustix::net::SocketType;
use rustix::process::{FlockType, Pid, fcntl_getlk, geteuid, getpid};

use super::directory::{self, Directory, in_the_way};
use crate::error::{Doing, Error, ErrorKind, Result};

/// The longest name in bytes. With a suffix it must fit a socket address behind `/proc/self/fd/N`.
const LONGEST: usize = 80;

/// The names that this process owns. The kernel would grant it the lock twice, and drop the lock
/// when any of its descriptors for the file closed.
static OWNED: PerProcess<Mutex<Vec<Identity>>> = PerProcess::new();

/// A lock file's device and inode.
type Identity = (u64, u64);

fn identity(found: Result<fs::Stat, Errno>) -> Option<Identity> {
    found.ok().map(|found| (found.st_dev, found.st_ino))
}

fn owned() -> MutexGuard<'static, Vec<Identity>> {
    OWNED.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// The suffixes of a channel's and a server's socket.
pub const CHANNEL: &str = "sock";
pub const SERVICE: &str = "srv";
pub const TOPIC: &str = "topic";
/// The suffix of a socket that is being set up.
const FRESH: &str = "new";

#[derive(Clone, Debug)]
pub struct Name {
    pub directory: Directory,
    /// Its files' path from the directory, less their suffix.
    file: String,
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

    /// Checks the name, and makes the directory if it is missing.
    pub fn resolve(name: &str) -> Result<Self> {
        if !Self::is_valid(name) {
            let cause =
                format!("a name is up to {LONGEST} bytes of letters, digits and . _ - / : @ +");
            return Err(Error::new(ErrorKind::InvalidAddress, cause));
        }
        // No name holds a comma, so two names never share a file.
        Ok(Self { directory: Directory::find()?, file: name.replace('/', ","), socket: CHANNEL })
    }

    /// The name whose files, less their suffix, are at `file` in the same directory.
    pub fn beside(&self, file: String) -> Self {
        Self { directory: self.directory.clone(), file, socket: self.socket }
    }

    pub fn file(&self) -> &str {
        &self.file
    }

    /// The last part of [`file`](Self::file), which for a topic's member is its name in the topic.
    pub fn base_name(&self) -> &str {
        self.file.rsplit_once('/').map_or(&self.file, |(_, base)| base)
    }

    fn identity(&self) -> Option<Identity> {
        identity(fs::lstat(self.path("lock")))
    }

    pub fn path(&self, suffix: &str) -> PathBuf {
        self.directory.path.join(format!("{}.{suffix}", self.file))
    }

    /// Whether its files lie where only their maker can replace them. A topic's directory never does.
    fn is_sticky(&self) -> bool {
        self.directory.is_sticky() && !self.file.contains('/')
    }

    /// The path of this user's own socket of a kind, for a sticky directory.
    fn own_path(&self, suffix: &str) -> PathBuf {
        self.path(&format!("{}{:x}", user_prefix(suffix), geteuid().as_raw()))
    }

    /// The socket of the present owner, or of the last.
    fn socket_path(&self) -> PathBuf {
        let usual = self.path(self.socket);
        if !self.is_sticky() || fs::lstat(self.path("lock")).is_err() {
            return usual;
        }
        let start = format!("{}.{}", self.file, user_prefix(self.socket));
        let is_other =
            |file: &String| file.strip_prefix(&start).is_some_and(|user| !user.contains('.'));
        let files = directory::list(&self.directory.path).unwrap_or_default();
        let others = files.into_iter().filter(is_other).map(|file| self.directory.path.join(file));
        others.chain([usual.clone()]).max_by_key(|path| time_of(path)).unwrap_or(usual)
    }

    /// A number that stands for the present owner, if there is one: when it first listened, in
    /// nanoseconds.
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

    /// The live owner, if there is one, with its id unless it is in another namespace.
    pub fn owner(&self) -> Result<Option<Option<Pid>>> {
        // Held to the end: closing the file below would drop a lock that this process has on it.
        let owned = owned();
        if self.identity().is_some_and(|lock| owned.contains(&lock)) {
            return Ok(Some(Some(getpid())));
        }
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let path = self.path("lock");
        match fd::open(&path, flags, Mode::empty()) {
            Err(Errno::NOENT) => Ok(None),
            lock => Ok(holder(&lock.doing(format_args!("open {path:?}"))?)),
        }
    }

    /// Becomes the owner.
    pub fn claim(self) -> Result<Claim> {
        let mut owned = owned();
        if self.identity().is_some_and(|lock| owned.contains(&lock)) {
            return Err(Error::new(ErrorKind::InUse, "this process already owns the name"));
        }
        let path = self.path("lock");
        loop {
            let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            // Not O_CREAT alone: in a sticky directory that fails on another user's file.
            let lock = match fd::open(&path, flags, Mode::empty()) {
                Err(Errno::NOENT) => self.directory.create_file(&path, flags),
                opened => opened,
            };
            let lock = match lock {
                Err(Errno::EXIST) => continue,
                lock => lock.doing(format_args!("open {path:?}"))?,
            };
            match fs::fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::AGAIN | Errno::ACCESS) => return Err(in_use(&lock)),
                locked => locked.doing(format_args!("lock {path:?}"))?,
            }
            // An owner that left between the open and the lock took this file's name with it.
            let held = fs::fstat(&lock).doing(format_args!("examine {path:?}"))?;
            if self.identity() == Some((held.st_dev, held.st_ino)) {
                if held.st_size != 0 {
                    return Err(in_the_way(&path));
                }
                owned.push((held.st_dev, held.st_ino));
                return Ok(Claim { name: self, lock: Some(lock), origin: Origin::here() });
            }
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

/// The suffix that a socket file's own stands for, if it is a channel's or a server's.
pub fn kind_of(suffix: &str) -> Option<&'static str> {
    [CHANNEL, SERVICE]
        .into_iter()
        .find(|&kind| suffix == kind || suffix.starts_with(user_prefix(kind)))
}

fn time_of(path: &Path) -> Option<u64> {
    let found = fs::lstat(path).ok()?;
    Some((found.st_mtime as u64).wrapping_mul(1_000_000_000).wrapping_add(found.st_mtime_nsec as _))
}

fn holder(lock: &OwnedFd) -> Option<Option<Pid>> {
    fcntl_getlk(lock, &FlockType::WriteLock.into()).ok().flatten().map(|holder| holder.pid)
}

fn in_use(lock: &OwnedFd) -> Error {
    match holder(lock).flatten() {
        Some(pid) => {
            Error::new(ErrorKind::InUse, format!("process {} owns this name", pid.as_raw_pid()))
        }
        None => Error::of(ErrorKind::InUse),
    }
}

fn is_socket(path: &Path) -> Option<bool> {
    fs::lstat(path).ok().map(|found| FileType::from_raw_mode(found.st_mode).is_socket())
}

/// The ownership of a name. Dropping it removes the name's files.
#[derive(Debug)]
pub struct Claim {
    pub name: Name,
    lock: Option<OwnedFd>,
    origin: Origin,
}

impl Claim {
    /// Listens under the name, in place of whatever a killed owner left. The socket file gets the
    /// time `born`, counted from 1970.
    pub fn listen(&self, born: Duration) -> Result<OwnedFd> {
        let name = &self.name;
        // The socket gets its name last, so no sender finds it half set up.
        let fresh = if name.is_sticky() { name.own_path(FRESH) } else { name.path(FRESH) };
        let mut path = name.path(name.socket);
        if let Some(foreign) =
            [&fresh, &path].into_iter().find(|path| is_socket(path) == Some(false))
        {
            return Err(in_the_way(foreign));
        }
        let listener = socket::new(SocketType::SEQPACKET)?;
        self.remove_sockets();
        if name.is_sticky() && is_socket(&path).is_some() {
            path = name.own_path(name.socket);
        }
        let time = Timespec { tv_sec: born.as_secs() as _, tv_nsec: born.subsec_nanos() as _ };
        let times = Timestamps { last_access: time, last_modification: time };
        // The file takes its mode from the socket, less the umask.
        fs::fchmod(&listener, name.directory.file_mode())
            .and_then(|()| socket::at_path(&fresh, |address| rustix::net::bind(&listener, address)))
            .and_then(|()| fs::utimensat(CWD, &fresh, &times, AtFlags::SYMLINK_NOFOLLOW))
            .and_then(|()| name.directory.share_socket(&fresh))
            .and_then(|()| rustix::net::listen(&listener, i32::MAX))
            .and_then(|()| fs::rename(&fresh, &path))
            .doing(format_args!("listen at {path:?}"))?;
        Ok(listener)
    }

    pub fn remove_sockets(&self) {
        for suffix in [FRESH, CHANNEL, SERVICE] {
            let own = self.name.is_sticky().then(|| self.name.own_path(suffix));
            for path in own.into_iter().chain([self.name.path(suffix)]) {
                if is_socket(&path) == Some(true) {
                    let _ = fs::unlink(path);
                }
            }
        }
    }

    /// Whether the lock file still has its name. If not, the files there now are a later owner's.
    fn has_lock_file(&self) -> bool {
        let held = self.lock.as_ref().and_then(|lock| identity(fs::fstat(lock)));
        held.is_some() && held == self.name.identity()
    }

    pub fn is_deleted(&self) -> bool {
        self.lock
            .as_ref()
            .is_some_and(|lock| fs::fstat(lock).is_ok_and(|found| found.st_nlink == 0))
    }

    /// Whether peers can still find the name.
    pub fn is_whole(&self) -> bool {
        let name = &self.name;
        let has_socket = || {
            let is_ours = |path: &Path| {
                let is_mine =
                    |found: fs::Stat| geteuid().is_root() || found.st_uid == geteuid().as_raw();
                fs::lstat(path).is_ok_and(|found| !name.is_sticky() || is_mine(found))
            };
            is_ours(&name.path(name.socket)) || is_ours(&name.own_path(name.socket))
        };
        self.has_lock_file() && has_socket()
    }

    /// Claims the name again, if its lock file was removed, perhaps with the directories above it.
    pub fn renew(&mut self) -> Result<()> {
        if self.has_lock_file() {
            return Ok(());
        }
        self.release();
        let name = Name { directory: self.name.directory.restored()?, ..self.name.clone() };
        if let Some((topic, _)) = name.file.split_once('/') {
            name.directory.create_subdirectory(&name.directory.path.join(topic))?;
        }
        *self = name.claim()?;
        Ok(())
    }

    fn release(&mut self) {
        let mut owned = owned();
        if self.has_lock_file() {
            self.remove_sockets();
            let _ = fs::unlink(self.name.path("lock"));
        }
        let held = self.lock.take().and_then(|lock| identity(fs::fstat(lock)));
        owned.retain(|&other| Some(other) != held);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            // Should this child come to own the name itself, closing this copy would unlock it.
            std::mem::forget(self.lock.take());
            return;
        }
        self.release();
    }
}
