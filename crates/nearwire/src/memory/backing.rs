//! Makes shared memory, and checks what a peer made before mapping it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nearwire_sys::fd;
use nearwire_sys::mapping::Mapping;
use nearwire_wire::units::format_size;
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;

use super::layout::{CAPACITIES, LARGEST_MESSAGE, RING};
use super::region::Region;
use crate::address::options::{Memory, Options};
use crate::error::{Doing, Error, ErrorKind, Result};

/// What a region's memfd is called in `/proc`.
pub const REGION_NAME: &str = "nearwire-region";

/// What `fstatfs` gives as the type of a memfd, or of a file in `/dev/shm`.
const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

/// Makes and maps `len` zeroed bytes. Every page is reserved now, so that a lack of memory is an
/// error here and not a SIGBUS later. The file is not sealed yet.
fn create(name: &str, memory: Memory, len: usize) -> Result<(OwnedFd, Mapping)> {
    let failed = |errno| Error::os(format!("reserve {} of shared memory", format_size(len)), errno);
    let file = if memory == Memory::Posix {
        // What shm_open does, but with no name that a kill could leave behind.
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::EXCL | OFlags::CLOEXEC;
        fd::open("/dev/shm", flags, Mode::RUSR | Mode::WUSR).doing("create a file in /dev/shm")?
    } else {
        fd::create(|| fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))
            .doing("create a memfd")?
    };
    let mapping = Mapping::new(Some(file.as_fd()), len, true)?;
    nearwire_sys::file::reserve(&file, len).map_err(failed)?;
    Ok((file, mapping))
}

/// Fixes a memfd's size for good, and adds the seals in `more`.
fn seal(file: &OwnedFd, memory: Memory, more: SealFlags) -> Result<()> {
    if memory == Memory::Posix {
        return Ok(());
    }
    let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL | more;
    fs::fcntl_add_seals(file, seals).doing("seal a memfd")
}

/// Makes a segment of a pool, with a file through which peers can only read it. Otherwise one
/// subscriber could change what the others see.
pub fn create_segment(memory: Memory, len: usize) -> Result<(OwnedFd, Mapping)> {
    let (file, mapping) = create("nearwire-pool", memory, len)?;
    let read_only =
        match fd::open(nearwire_sys::file::path_of(&file), OFlags::RDONLY, Mode::empty()) {
            // Without /proc a seal has to do, which also keeps this side from freeing idle pages.
            Err(Errno::NOENT | Errno::ACCESS) => {
                return seal(&file, memory, SealFlags::FUTURE_WRITE).map(|()| (file, mapping));
            }
            opened => opened.doing("open shared memory for reading")?,
        };
    seal(&file, memory, SealFlags::empty())?;
    // With write permission, a peer could reopen its read-only descriptor for writing through
    // /proc.
    fs::fchmod(&file, Mode::RUSR).doing("protect shared memory")?;
    Ok((read_only, mapping))
}

/// Makes a region, with the file through which another process can map it.
pub fn create_region(options: &Options) -> Result<(OwnedFd, Region)> {
    let (file, mapping) = create(REGION_NAME, options.memory, RING + options.capacity)?;
    seal(&file, options.memory, SealFlags::empty())?;
    Ok((file, Region::new(mapping)))
}

/// Makes a region for this process and its forks.
pub fn create_unnamed_region(options: &Options) -> Result<Region> {
    match options.memory {
        Memory::Anon => {
            Mapping::new(None, RING + options.capacity, true).map(Region::new).map_err(Error::from)
        }
        _ => Ok(create_region(options)?.1),
    }
}

pub fn map_region(file: BorrowedFd<'_>, options: &Options) -> Result<Region> {
    let len = checked_len(file, options)?;
    let capacity = len.saturating_sub(RING);
    if !CAPACITIES.contains(&capacity) || !capacity.is_power_of_two() {
        return Err(Error::corrupt("ring size"));
    }
    map(file, len, true).map(Region::new)
}

pub fn map_segment(file: BorrowedFd<'_>, options: &Options) -> Result<Mapping> {
    match checked_len(file, options)? {
        len if len / 2 > LARGEST_MESSAGE => Err(Error::corrupt("segment size")),
        len => map(file, len, false),
    }
}

/// Maps a peer's file. If the file is of a kind that cannot be mapped so, the error is `Corrupt`.
fn map(file: BorrowedFd<'_>, len: usize, writable: bool) -> Result<Mapping> {
    Mapping::new(Some(file), len, writable).map_err(Error::from).map_err(|error| {
        let is_peers_fault = error.kind() == ErrorKind::PermissionDenied
            || error.raw_os_error() == Some(Errno::NODEV.raw_os_error());
        if is_peers_fault { Error::corrupt("shared memory") } else { error }
    })
}

/// The length of a peer's file, if this side's options allow mapping it.
fn checked_len(file: BorrowedFd<'_>, options: &Options) -> Result<usize> {
    // The seals are read first: only a size that was read after them cannot shrink.
    let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    if !sealed && options.copy && options.memory != Memory::Posix {
        let cause = "the peer's memory is not sealed, and ?copy trusts no peer";
        let remedy = "drop ?memory=posix there, or add it here to trust the peer not to truncate";
        return Err(Error::new(ErrorKind::Incompatible, cause).remedy(remedy));
    }
    // A sealed file must also be on tmpfs. On huge pages, for one, a page fault can raise SIGBUS.
    let in_memory = fs::fstatfs(file).is_ok_and(|found| found.f_type == TMPFS_MAGIC);
    let len = fs::fstat(file).ok().and_then(|found| usize::try_from(found.st_size).ok());
    len.filter(|&len| len > 0 && (in_memory || !sealed))
        .ok_or_else(|| Error::corrupt("shared memory"))
}
