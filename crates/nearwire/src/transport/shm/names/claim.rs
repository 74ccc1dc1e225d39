//! Who owns a name: the holder of an `F_SETLK` lock on `NAME.lock`.
//!
//! Only that kind of lock ends with its process. `flock`, OFD locks and the listening socket all
//! live on in a forked child.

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

use super::directory::in_the_way;
use super::name::{CHANNEL, LOCK, Name, SERVICE};
use super::schema;
use crate::error::{Doing, Error, ErrorKind, Result};

/// The suffix of a socket that is being set up.
const FRESH: &str = "new";

/// The lock files that this process holds. It must not open one of them again: the kernel would
/// grant it the lock twice, and drop the lock when any of its descriptors for the file closed.
static OWNED: PerProcess<Mutex<Vec<FileId>>> = PerProcess::new();

/// A file's device and inode.
type FileId = (u64, u64);

fn file_id(found: fs::Stat) -> FileId {
    (found.st_dev, found.st_ino)
}

fn lock_file_id(name: &Name) -> Option<FileId> {
    fs::lstat(name.path(LOCK)).ok().map(file_id)
}

fn owned() -> MutexGuard<'static, Vec<FileId>> {
    OWNED.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// The live owner of a name.
pub struct Owner {
    /// `None` if it is in a PID namespace that this process cannot see into.
    pub pid: Option<Pid>,
}

pub fn owner_of(name: &Name) -> Result<Option<Owner>> {
    // The guard stays until the file below is closed, so that no other thread claims it meanwhile.
    let owned = owned();
    if lock_file_id(name).is_some_and(|lock| owned.contains(&lock)) {
        return Ok(Some(Owner { pid: Some(getpid()) }));
    }
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let path = name.path(LOCK);
    match fd::open(&path, flags, Mode::empty()) {
        Err(Errno::NOENT) => Ok(None),
        lock => Ok(holder(&lock.doing(format_args!("open {path:?}"))?)),
    }
}

fn holder(lock: &OwnedFd) -> Option<Owner> {
    let holder = fcntl_getlk(lock, &FlockType::WriteLock.into()).ok()??;
    Some(Owner { pid: holder.pid })
}

fn in_use(lock: &OwnedFd) -> Error {
    let Some(pid) = holder(lock).and_then(|owner| owner.pid) else {
        return Error::of(ErrorKind::InUse);
    };
    Error::new(ErrorKind::InUse, format!("process {} owns this name", pid.as_raw_pid()))
}

/// `None` if nothing is at `path`.
fn is_socket(path: &Path) -> Option<bool> {
    fs::lstat(path).ok().map(|found| FileType::from_raw_mode(found.st_mode).is_socket())
}

/// The ownership of a name. Dropping it removes the name's files.
#[derive(Debug)]
pub struct Claim {
    pub name: Name,
    /// What the owner shows as its `?schema`.
    schema: Option<Box<str>>,
    lock: Option<OwnedFd>,
    /// The paths of the lock file and of the socket, so that checking on them allocates nothing.
    lock_path: PathBuf,
    socket_paths: [PathBuf; 2],
    origin: Origin,
}

impl Claim {
    /// Becomes the owner, or fails with `InUse`.
    pub fn acquire(name: Name) -> Result<Self> {
        let mut owned = owned();
        if lock_file_id(&name).is_some_and(|lock| owned.contains(&lock)) {
            return Err(Error::new(ErrorKind::InUse, "this process already owns the name"));
        }
        let path = name.path(LOCK);
        loop {
            let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            // In a sticky directory `O_CREAT` fails on another user's file, so it comes second.
            let lock = match fd::open(&path, flags, Mode::empty()) {
                Err(Errno::NOENT) => name.directory.create_file(&path, flags),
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
            // An owner that left between the open and the lock has unlinked this file.
            let held = fs::fstat(&lock).doing(format_args!("examine {path:?}"))?;
            if lock_file_id(&name) != Some(file_id(held)) {
                continue;
            }
            // Lock files are empty. Any other file is not Nearwire's to remove later.
            if held.st_size != 0 {
                return Err(in_the_way(&path));
            }
            owned.push(file_id(held));
            let socket_paths = [name.path(name.socket), name.user_path(name.socket)];
            let (lock, origin) = (Some(lock), Origin::here());
            return Ok(Self { name, schema: None, lock, lock_path: path, socket_paths, origin });
        }
    }

    /// Shows a schema to the name's peers, or with `None` that there is none.
    pub fn with_schema(mut self, schema: Option<&str>) -> Result<Self> {
        self.schema = schema.map(Into::into);
        schema::show(&self.name, schema).map(|()| self)
    }

    /// Listens under the name, in place of whatever a killed owner left. The socket file gets the
    /// time `created`, counted from 1970.
    pub fn listen(&self, created: Duration) -> Result<OwnedFd> {
        let name = &self.name;
        // Whatever removed an earlier socket may have removed the schema too.
        schema::show(name, self.schema.as_deref())?;
        // The socket is renamed into place last, so no sender finds it half set up.
        let fresh = if name.is_sticky() { name.user_path(FRESH) } else { name.path(FRESH) };
        let mut path = name.path(name.socket);
        if let Some(foreign) =
            [&fresh, &path].into_iter().find(|path| is_socket(path) == Some(false))
        {
            return Err(in_the_way(foreign));
        }
        let listener = socket::new(SocketType::SEQPACKET)?;
        self.remove_sockets();
        // A socket that is still there is another user's.
        if name.is_sticky() && is_socket(&path).is_some() {
            path = name.user_path(name.socket);
        }
        let time =
            Timespec { tv_sec: created.as_secs() as _, tv_nsec: created.subsec_nanos() as _ };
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
            let own = self.name.is_sticky().then(|| self.name.user_path(suffix));
            for path in own.into_iter().chain([self.name.path(suffix)]) {
                if is_socket(&path) == Some(true) {
                    let _ = fs::unlink(path);
                }
            }
        }
    }

    fn stat_lock(&self) -> Option<fs::Stat> {
        fs::fstat(self.lock.as_ref()?).ok()
    }

    /// Whether the lock file still has its name. If not, the files there now are a later owner's.
    fn has_lock_file(&self) -> bool {
        let is_named = |held| fs::lstat(&self.lock_path).map(file_id) == Ok(file_id(held));
        self.stat_lock().is_some_and(is_named)
    }

    /// Whether the lock file was deleted. This takes one system call, and no path is looked up.
    pub fn is_deleted(&self) -> bool {
        self.stat_lock().is_some_and(|held| held.st_nlink == 0)
    }

    /// Whether the lock file and this owner's socket are both in place, so that peers can find it.
    pub fn is_reachable(&self) -> bool {
        let name = &self.name;
        let is_ours = |found: fs::Stat| {
            !name.is_sticky() || geteuid().is_root() || found.st_uid == geteuid().as_raw()
        };
        let has_socket = |path| fs::lstat(path).is_ok_and(is_ours);
        self.has_lock_file() && self.socket_paths.iter().any(has_socket)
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
        *self = Self::acquire(name)?.with_schema(self.schema.as_deref())?;
        Ok(())
    }

    fn release(&mut self) {
        let mut owned = owned();
        if self.has_lock_file() {
            self.remove_sockets();
            let _ = schema::show(&self.name, None);
            let _ = fs::unlink(self.name.path(LOCK));
        }
        let held = self.stat_lock().map(file_id);
        self.lock = None;
        owned.retain(|&other| Some(other) != held);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.origin.is_here() {
            self.release();
        } else {
            // This forked child may come to own the name itself. Closing its copy of the parent's
            // descriptor would then drop its own lock.
            std::mem::forget(self.lock.take());
        }
    }
}
