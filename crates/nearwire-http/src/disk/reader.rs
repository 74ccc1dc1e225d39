//! Reads a range of a file, and fails unless all its bytes are of one version.
//!
//! The stamp is checked after each read, and an overwritten file fails at once. A stamp can also
//! change while the bytes stay, as when a file is renamed over or appended to, and some writes leave
//! it as it was. So what is read is hashed, and the last part is given out only once that hash is
//! known to be right.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::page_cache;
use rustix::buffer::spare_capacity;
use rustix::io::retry_on_intr;
use twox_hash::XxHash3_128;

use super::file_system::{FileSystem, await_writes};
use super::stamp::Stamp;
use super::version::{Digest, QUICKLY_READ, Version};
use super::{buffers, helpers};

/// How much is read at a time when no client sets the pace.
const PART: usize = buffers::SIZE;
/// To close a larger file that has been deleted can take long, since that frees its blocks.
const QUICKLY_FREED: u64 = 16 << 20;

/// The kind of error for a file that is no longer the version that was opened.
pub const CHANGED: io::ErrorKind = io::ErrorKind::UnexpectedEof;

/// Whether the calling thread may wait for a disk. If not, such a call fails with `WouldBlock`.
#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    Allowed,
    Never,
}

/// An open file, and the version that it is expected to have.
pub struct OpenFile {
    /// `None` only during the drop.
    file: Option<File>,
    pub version: Arc<Version>,
}

pub struct Reader {
    open: Arc<OpenFile>,
    range: Range<u64>,
    position: u64,
    /// Has had the bytes before `position`.
    hasher: XxHash3_128,
}

impl OpenFile {
    pub fn new(file: File, version: Arc<Version>) -> Arc<Self> {
        Arc::new(Self { file: Some(file), version })
    }

    /// Reads it all, and waits for the disk.
    pub fn parts(self: &Arc<Self>) -> impl Iterator<Item = io::Result<Vec<u8>>> + use<> {
        let len = self.version.stamp.len;
        let mut reader = Reader::new(Arc::clone(self), 0..len);
        (0..len.div_ceil(PART as u64)).map(move |_| reader.read(PART, Wait::Allowed))
    }

    fn file(&self) -> &File {
        self.file.as_ref().expect("it is open until it is dropped")
    }

    /// Gives exactly `len` bytes.
    fn read_at(&self, offset: u64, len: usize, wait: Wait) -> io::Result<Vec<u8>> {
        match (wait, self.version.system) {
            (Wait::Allowed, _) | (_, FileSystem::Memory) => {}
            (_, FileSystem::Remote) => return Err(io::ErrorKind::WouldBlock.into()),
            (_, FileSystem::Local | FileSystem::Overlay) => {
                let mut bytes = buffers::take(len);
                let _ = page_cache::read(self.file(), offset, len, &mut bytes);
                let is_whole = bytes.len() == len;
                return is_whole.then_some(bytes).ok_or(io::ErrorKind::WouldBlock.into());
            }
        }
        let mut bytes = buffers::take(len);
        while bytes.len() < len {
            let at = offset + bytes.len() as u64;
            let read = || rustix::io::pread(self.file(), spare_capacity(&mut bytes), at);
            if retry_on_intr(read)? == 0 {
                return Err(self.changed());
            }
        }
        bytes.truncate(len);
        Ok(bytes)
    }

    /// Hashes what the file has in `range` now.
    fn digest(&self, range: &Range<u64>) -> io::Result<Digest> {
        let mut hasher = XxHash3_128::new();
        for start in range.clone().step_by(PART) {
            let len = (range.end - start).min(PART as u64) as usize;
            hasher.write(&self.read_at(start, len, Wait::Allowed)?);
        }
        Ok(hasher.finish_128())
    }

    /// Fails if the stamp shows that it was overwritten. True if it shows that nothing was written.
    fn is_untouched(&self, wait: Wait) -> io::Result<bool> {
        let (known, mut found) = (&self.version.stamp, self.file().metadata()?);
        if Stamp::of(&found).is_overwritten_since(known) {
            // An append looks the same until it has ended.
            allow(wait)?;
            await_writes(self.file());
            found = self.file().metadata()?;
        }
        let stamp = Stamp::of(&found);
        if stamp.is_overwritten_since(known) {
            return Err(self.changed());
        }
        // Renaming another file over this one changes its stamp. To prove that this was all, a huge
        // file would have to be read again while its client waits.
        let is_replaced = found.nlink() == 0 && stamp.len == known.len && known.len > QUICKLY_READ;
        Ok(stamp == *known || is_replaced)
    }

    fn changed(&self) -> io::Error {
        self.version.is_outdated.store(true, Relaxed);
        io::Error::new(CHANGED, "it keeps changing while it is read")
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if self.version.system == FileSystem::Remote || self.version.stamp.len > QUICKLY_FREED {
            let file = self.file.take();
            helpers::spawn(move || drop(file));
        }
    }
}

impl Reader {
    pub fn new(open: Arc<OpenFile>, range: Range<u64>) -> Self {
        Self { open, position: range.start, range, hasher: XxHash3_128::new() }
    }

    /// Gives the next `limit` bytes, or the rest. After `WouldBlock` it can be called again.
    pub fn read(&mut self, limit: usize, wait: Wait) -> io::Result<Vec<u8>> {
        let left = self.range.end - self.position;
        let bytes = self.open.read_at(self.position, left.min(limit as u64) as usize, wait)?;
        let is_untouched = self.open.is_untouched(wait)?;
        if bytes.len() as u64 == left {
            let mut hasher = self.hasher.clone();
            hasher.write(&bytes);
            self.confirm(hasher.finish_128(), is_untouched, wait)?;
        } else {
            self.hasher.write(&bytes);
        }
        self.position += bytes.len() as u64;
        Ok(bytes)
    }

    /// Checks the hash of the whole range. The first reader of a whole file sets its digest.
    fn confirm(&self, read: Digest, is_untouched: bool, wait: Wait) -> io::Result<()> {
        let (open, version) = (&self.open, &self.open.version);
        let whole = 0..version.stamp.len;
        let is_right = match version.digest.get() {
            Some(&digest) if self.range == whole => read == digest,
            _ if is_untouched && version.shows_all_writes => true,
            // Bytes that are the same in a second pass were all in the file between the two.
            digest => {
                allow(wait)?;
                await_writes(open.file());
                let other_parts = digest.filter(|_| !is_untouched);
                open.digest(&self.range)? == read
                    && other_parts
                        .map_or(Ok(true), |&all| open.digest(&whole).map(|it| it == all))?
            }
        };
        let is_agreed = || self.range != whole || *version.digest.get_or_init(|| read) == read;
        if is_right && is_agreed() { Ok(()) } else { Err(open.changed()) }
    }
}

fn allow(wait: Wait) -> io::Result<()> {
    if wait == Wait::Allowed { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
}
