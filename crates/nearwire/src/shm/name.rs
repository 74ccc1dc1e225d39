//! Names: where they live, and who owns one.
//!
//! A name is two files in a private directory. `NAME.sock` is what senders connect to, and the
//! holder of an `F_SETLK` lock on `NAME.lock` is the owner. Only that kind of lock ends with its
//! process: `flock`, OFD locks and the listening socket all live on in a forked child.
//!
//! A server has `NAME.srv` in place of `NAME.sock`. A topic is the directory `NAME.topic`, in which
//! each participant owns a name of its own.

use std::fs::DirBuilder;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{self, FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::SocketType;
use rustix::process::{FlockType, Pid, fcntl_getlk, getpid};

use crate::error::Doing;
use crate::sys::fd;
use crate::sys::fork::{Origin, PerProcess};
use crate::sys::socket;
use crate::{Error, ErrorKind, Result};

/// The longest name in bytes. With a suffix it must fit a socket address behind `/proc/self/fd/N`.
const LONGEST: usize = 80;

/// The names that this process owns. The kernel would grant it the lock twice, and drop the lock
/// when any of its descriptors for the file closed.
static OWNED: PerProcess<Mutex<Vec<Identity>>> = PerProcess::new();

/// The directory's device and inode, and the file name.
type Identity = (u64, u64, String);

fn owned() -> MutexGuard<'static, Vec<Identity>> {
    OWNED.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// The suffixes of a channel's and a server's socket.
pub const CHANNEL: &str = "sock";
pub const SERVICE: &str = "srv";
pub const TOPIC: &str = "topic";

#[derive(Clone, Debug)]
pub struct Name {
    directory: PathBuf,
    identity: Identity,
    /// Whoever may write to the directory may use its names, and nobody else.
    pub mode: Mode,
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
        let user = rustix::process::geteuid().as_raw();
        let chosen = std::env::var_os("NEARWIRE_DIR").filter(|path| !path.is_empty());
        let directory = match &chosen {
            Some(path) => std::path::absolute(path).doing("find NEARWIRE_DIR")?,
            None => format!("/dev/shm/nearwire-{user}").into(),
        };
        let remedy = "set NEARWIRE_DIR to a directory that you own";
        match DirBuilder::new().recursive(chosen.is_some()).mode(0o700).create(&directory) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && chosen.is_none() => {}
            made => {
                made.doing(format_args!("create {directory:?}")).map_err(|e| e.remedy(remedy))?
            }
        }
        let found = if chosen.is_some() { fs::stat(&directory) } else { fs::lstat(&directory) };
        let found = found.doing(format_args!("examine {directory:?}"))?;
        let private = FileType::from_raw_mode(found.st_mode).is_dir()
            && found.st_uid == user
            && found.st_mode & 0o077 == 0;
        if chosen.is_none() && !private {
            let cause = format!("{directory:?} is not a directory of yours with mode 0700");
            return Err(Error::new(ErrorKind::PermissionDenied, cause).remedy(remedy));
        }
        let writers = found.st_mode & 0o022;
        let mode = Mode::from_raw_mode(0o600 | writers | writers << 1);
        // No name holds a comma, so two names never share a file.
        let identity = (found.st_dev, found.st_ino, name.replace('/', ","));
        Ok(Self { directory, identity, mode, socket: CHANNEL })
    }

    /// The name whose files, less their suffix, are at `file` in the same directory.
    pub fn beside(&self, file: String) -> Self {
        Self { identity: (self.identity.0, self.identity.1, file), ..self.clone() }
    }

    pub fn file(&self) -> &str {
        &self.identity.2
    }

    pub fn directory(&self) -> &std::path::Path {
        &self.directory
    }

    pub fn path(&self, suffix: &str) -> PathBuf {
        self.directory.join(format!("{}.{suffix}", self.identity.2))
    }

    /// A number that stands for the present owner's socket, if there is one.
    pub fn key(&self) -> Option<u64> {
        let found = fs::lstat(self.path(self.socket)).ok()?;
        // A file system may give the next socket the same inode.
        Some(found.st_ino ^ found.st_dev.rotate_left(48) ^ (found.st_mtime_nsec as u64) << 20)
    }

    pub fn connect(&self) -> Result<Dial> {
        let (socket, path) = (socket::new(SocketType::SEQPACKET)?, self.path(self.socket));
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
        if owned.contains(&self.identity) {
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
        if owned.contains(&self.identity) {
            return Err(Error::new(ErrorKind::InUse, "this process already owns the name"));
        }
        let path = self.path("lock");
        loop {
            let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            // Not O_CREAT alone: in a sticky directory that fails on another user's file.
            let lock = match fd::open(&path, flags, Mode::empty()) {
                Err(Errno::NOENT) => {
                    fd::open(&path, flags | OFlags::CREATE | OFlags::EXCL, self.mode)
                        .and_then(|lock| fs::fchmod(&lock, self.mode).map(|()| lock))
                }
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
            if fs::stat(&path).is_ok_and(|named| named.st_ino == held.st_ino) {
                if held.st_size != 0 {
                    return Err(in_the_way(&path));
                }
                owned.push(self.identity.clone());
                return Ok(Claim { name: self, lock: Some(lock), origin: Origin::here() });
            }
        }
    }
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

pub fn in_the_way(path: &std::path::Path) -> Error {
    Error::new(ErrorKind::InUse, format!("{path:?} is in the way, and is not Nearwire's"))
        .remedy("move it, or choose another name")
}

fn is_socket(path: &std::path::Path) -> Option<bool> {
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
    /// Listens under the name, in place of whatever a killed owner left.
    pub fn listen(&self) -> Result<OwnedFd> {
        // The socket gets its name last, so no sender finds it half set up.
        let (fresh, path) = (self.name.path("new"), self.name.path(self.name.socket));
        if let Some(foreign) =
            [&fresh, &path].into_iter().find(|path| is_socket(path) == Some(false))
        {
            return Err(in_the_way(foreign));
        }
        let listener = socket::new(SocketType::SEQPACKET)?;
        self.remove_sockets();
        socket::at_path(&fresh, |address| rustix::net::bind(&listener, address))
            .and_then(|()| fs::chmod(&fresh, self.name.mode))
            .and_then(|()| rustix::net::listen(&listener, i32::MAX))
            .and_then(|()| fs::rename(&fresh, &path))
            .doing(format_args!("listen at {path:?}"))?;
        Ok(listener)
    }

    fn remove_sockets(&self) {
        for path in ["new", CHANNEL, SERVICE].map(|suffix| self.name.path(suffix)) {
            if is_socket(&path) == Some(true) {
                let _ = fs::unlink(path);
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            // Should this child come to own the name itself, closing this copy would unlock it.
            std::mem::forget(self.lock.take());
            return;
        }
        let mut owned = owned();
        // If the directory was swept, the files there now are a later owner's.
        let inode = |found: Result<fs::Stat, Errno>| found.ok().map(|found| found.st_ino);
        if self.lock.as_ref().and_then(|lock| inode(fs::fstat(lock)))
            == inode(fs::stat(self.name.path("lock")))
        {
            self.remove_sockets();
            let _ = fs::unlink(self.name.path("lock"));
        }
        self.lock = None;
        owned.retain(|identity| *identity != self.name.identity);
    }
}
