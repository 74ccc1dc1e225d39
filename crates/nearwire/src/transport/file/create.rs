//! Makes queue files. One gets its name only when it is complete, and never replaces another.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nearwire_sys::fd;
use nearwire_wire::queue::{self, RING};
use rustix::fs::{self, AtFlags, CWD, FileType, FsWord, IFlags, Mode, OFlags};
use rustix::io::Errno;

use super::store::unusable;
use crate::address::options::Options;
use crate::error::{Doing, Result};

const ACCESS: OFlags = OFlags::RDWR.union(OFlags::CLOEXEC);

/// Opens the file at the absolute `path`, and first makes an empty queue there if there is none.
pub fn open(path: &Path, options: &Options) -> Result<OwnedFd> {
    let directory = path.parent().unwrap_or(path);
    match fs::stat(path) {
        Ok(found) if !FileType::from_raw_mode(found.st_mode).is_file() => {
            return Err(unusable(queue::Error::Foreign));
        }
        Err(Errno::NOENT) => drop(new_queue(directory, Some(path), options)?),
        _ => {}
    }
    if options.sync {
        fd::open(directory, OFlags::DIRECTORY, Mode::empty())
            .and_then(fs::fsync)
            .doing("write the directory to disk")?;
    }
    fd::open(path, ACCESS, Mode::empty()).doing("open the queue")
}

/// Makes an empty queue in `directory`, and gives it the `name` if there is one.
pub fn new_queue(directory: &Path, name: Option<&Path>, options: &Options) -> Result<OwnedFd> {
    // A temporary name is needed only on a file system without `O_TMPFILE`.
    let mut temporary = None;
    let file = match fd::open(directory, ACCESS | OFlags::TMPFILE, Mode::empty()) {
        Err(Errno::OPNOTSUPP | Errno::ISDIR) => {
            let path = directory.join(format!(".nearwire-{:x}", nearwire_sys::random()));
            fd::open(temporary.insert(path), ACCESS | OFlags::CREATE | OFlags::EXCL, Mode::empty())
        }
        opened => opened,
    };
    let file = File::from(file.doing(format_args!("create a file in {directory:?}"))?);
    let made = initialise(&file, options).and_then(|()| {
        let Some(name) = name else { return Ok(()) };
        file.sync_all().doing("write the queue to disk")?;
        let source = temporary.clone().unwrap_or_else(|| nearwire_sys::file::path_of(&file));
        match fs::linkat(CWD, source, CWD, name, AtFlags::SYMLINK_FOLLOW) {
            // Another process made the queue first, and that one is used.
            Err(Errno::EXIST) => Ok(()),
            linked => linked.doing("name the queue"),
        }
    });
    let _ = temporary.map(fs::unlink);
    made.map(|()| file.into())
}

fn initialise(file: &File, options: &Options) -> Result<()> {
    fs::fchmod(file, options.permissions()).doing("set the queue's mode")?;
    rewrite_in_place(file);
    let (header, len) = (queue::new_header(options.capacity as u64), RING + options.capacity);
    let reserved = match nearwire_sys::file::reserve(file, len) {
        // Without `fallocate`, writing zeroes takes the space.
        Err(Errno::OPNOTSUPP) => {
            (0..len as u64).step_by(RING).try_for_each(|at| file.write_all_at(&[0; RING], at))
        }
        reserved => reserved.map_err(Into::into),
    };
    let written = reserved.and_then(|()| file.write_all_at(&header, 0));
    written
        .doing(format_args!("reserve {len} bytes"))
        .map_err(|error| error.remedy("free some space, raise ulimit -f, or lower ?capacity"))
}

/// Turns off copy-on-write on btrfs, where each rewrite would need new space and on a full disk
/// raise SIGBUS. That is possible only while the file is empty. If it fails, the queue still works.
fn rewrite_in_place(file: &File) {
    if fs::fstatfs(file).is_ok_and(|found| found.f_type == libc::BTRFS_SUPER_MAGIC as FsWord) {
        let _ = fs::ioctl_getflags(file)
            .and_then(|flags| fs::ioctl_setflags(file, flags | IFlags::NOCOW));
    }
}
