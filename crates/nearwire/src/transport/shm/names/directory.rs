//! The directory of `shm` names. Whoever may write to it may use its names, and nobody else.

use std::fs::DirBuilder;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use nearwire_sys::fd;
use rustix::fs::{self, AtFlags, CWD, FileType, FlockOperation, Gid, Mode, OFlags, RawDir, Uid};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid, getgroups};

use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::peer::Source;

const REMEDY: &str = "set NEARWIRE_DIR to a directory that you own";

#[derive(Clone, Debug)]
pub struct Directory {
    pub path: PathBuf,
    /// Whether `NEARWIRE_DIR` names it.
    is_chosen: bool,
    owner: Uid,
    group: Gid,
    mode: Mode,
}

impl Directory {
    /// This process's directory, which is made if it is missing.
    pub fn find() -> Result<Self> {
        match std::env::var_os("NEARWIRE_DIR").filter(|path| !path.is_empty()) {
            Some(path) => Self::at(std::path::absolute(path).doing("find NEARWIRE_DIR")?, true),
            None => Self::at(format!("/dev/shm/nearwire-{}", geteuid().as_raw()).into(), false),
        }
    }

    fn at(path: PathBuf, is_chosen: bool) -> Result<Self> {
        match DirBuilder::new().recursive(is_chosen).mode(0o700).create(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && !is_chosen => {}
            made => made.doing(format_args!("create {path:?}")).map_err(|e| e.remedy(REMEDY))?,
        }
        let found = if is_chosen { fs::stat(&path) } else { fs::lstat(&path) };
        let found = found.doing(format_args!("examine {path:?}"))?;
        let (owner, group) = (Uid::from_raw(found.st_uid), Gid::from_raw(found.st_gid));
        let is_private = FileType::from_raw_mode(found.st_mode).is_dir()
            && owner == geteuid()
            && found.st_mode & 0o077 == 0;
        if !is_chosen && !is_private {
            let cause = format!("{path:?} is not a directory of yours with mode 0700");
            return Err(Error::new(ErrorKind::PermissionDenied, cause).remedy(REMEDY));
        }
        Ok(Self { path, is_chosen, owner, group, mode: Mode::from_raw_mode(found.st_mode) })
    }

    /// The directory at the same path now. If it was removed, it is made again for the same users.
    pub fn restored(&self) -> Result<Self> {
        if fs::lstat(&self.path).is_err_and(|errno| errno == Errno::NOENT) {
            Self::at(self.path.clone(), self.is_chosen)?;
            // This fails if another user made it first, who then sets its mode.
            let _ = open_directory(&self.path).and_then(|made| self.share(made, self.mode));
        }
        Self::at(self.path.clone(), self.is_chosen)
    }

    /// Whoever can have left files in it.
    pub fn writers(&self) -> Source {
        Source::writers_of(self.owner.as_raw(), self.mode.as_raw_mode())
    }

    /// Whether only a file's owner may remove or replace it.
    pub fn is_sticky(&self) -> bool {
        self.mode.contains(Mode::SVTX)
    }

    /// Keeps `systemd-tmpfiles` out for as long as the descriptor is open: it passes over a
    /// directory that is locked with `flock`.
    pub fn protect(&self) -> Option<OwnedFd> {
        let directory = fd::open(&self.path, OFlags::DIRECTORY, Mode::empty()).ok()?;
        fs::flock(&directory, FlockOperation::NonBlockingLockShared).ok().map(|()| directory)
    }

    /// The permissions of a file in it.
    pub fn file_mode(&self) -> Mode {
        let group_writes = self.mode.contains(Mode::WGRP);
        // Where others cannot even enter, only the directory's owner and its group reach a file. If
        // the owner may be outside that group, the file has to let everyone in for both to use it.
        let is_closed = !self.mode.contains(Mode::XOTH);
        let others_write = self.mode.contains(Mode::WOTH)
            || (group_writes && is_closed && !self.owner_has_group());
        let mut mode = Mode::RUSR | Mode::WUSR;
        mode.set(Mode::RGRP | Mode::WGRP, group_writes);
        mode.set(Mode::ROTH | Mode::WOTH, others_write);
        mode
    }

    /// Whether the directory's owner is known to be root or a member of the directory's group.
    fn owner_has_group(&self) -> bool {
        let is_member = || {
            getegid() == self.group || getgroups().is_ok_and(|groups| groups.contains(&self.group))
        };
        self.owner.is_root() || (self.owner == geteuid() && is_member())
    }

    /// Makes a file that must be new, for all who use the directory.
    pub fn create_file(&self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let file = fd::open(path, flags | OFlags::CREATE | OFlags::EXCL, self.file_mode())?;
        self.share(&file, self.file_mode()).map(|()| file)
    }

    /// Makes a directory in it or further down, unless there is one.
    pub fn create_subdirectory(&self, path: &Path) -> Result<()> {
        let files = self.file_mode().bits();
        // Whoever may read a file may enter the directory.
        let mode = Mode::from_raw_mode(files | (files & 0o444) >> 2);
        let made = match fs::mkdir(path, mode) {
            Err(Errno::EXIST) => match fs::lstat(path) {
                Ok(found) if !FileType::from_raw_mode(found.st_mode).is_dir() => {
                    return Err(in_the_way(path));
                }
                found => found.map(drop),
            },
            made => made.and_then(|()| self.share(open_directory(path)?, mode)),
        };
        made.doing(format_args!("create {path:?}"))
    }

    /// Opens a socket that was just bound to all who use the directory.
    pub fn share_socket(&self, path: &Path) -> Result<(), Errno> {
        if Mode::from_raw_mode(fs::lstat(path)?.st_mode) != self.file_mode() {
            fs::chmod(path, self.file_mode())?;
        }
        let (owner, group) = self.owners();
        let _ = fs::chownat(CWD, path, owner, group, AtFlags::SYMLINK_NOFOLLOW);
        Ok(())
    }

    fn share(&self, file: impl AsFd, mode: Mode) -> Result<(), Errno> {
        let (owner, group) = self.owners();
        // This fails for a user outside the group. `file_mode` allows for that.
        let _ = fs::fchown(&file, owner, group);
        // The umask must not keep out whoever the directory lets in.
        fs::fchmod(&file, mode)
    }

    /// Whom a new file is given to, where its maker's own user or group would keep others out.
    fn owners(&self) -> (Option<Uid>, Option<Gid>) {
        (
            geteuid().is_root().then_some(self.owner),
            self.mode.contains(Mode::WGRP).then_some(self.group),
        )
    }
}

fn open_directory(path: &Path) -> Result<OwnedFd, Errno> {
    fd::open(path, OFlags::DIRECTORY | OFlags::NOFOLLOW, Mode::empty())
}

/// The names of a directory's entries that are text. A directory that is missing has none. It
/// allocates nothing for one that is empty.
pub fn list(path: &Path) -> Result<Vec<String>> {
    let read = || {
        let mut names = Vec::new();
        let mut buffer = [MaybeUninit::uninit(); 2048];
        let mut entries =
            RawDir::new(fd::open(path, OFlags::DIRECTORY, Mode::empty())?, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_str().ok().filter(|name| !matches!(*name, "." | ".."));
            names.extend(name.map(String::from));
        }
        Ok(names)
    };
    match read() {
        Err(Errno::NOENT) => Ok(Vec::new()),
        names => names.doing(format_args!("read {path:?}")),
    }
}

pub fn in_the_way(path: &Path) -> Error {
    Error::new(ErrorKind::InUse, format!("{path:?} is in the way, and is not Nearwire's"))
        .remedy("move it, or choose another name")
}
