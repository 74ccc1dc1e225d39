//! One thread's cache of files.
//!
//! A cached file is used only if a `statx` made after the request arrived shows the same stamp.
//! Every entry also expires after a second, and is then opened anew. That limits the two changes
//! which a stamp may not show: a write through `mmap`, and a directory that was moved out of the
//! root and replaced by a link. It also keeps the path in the kernel's memory, so that the `statx`
//! does not wait for a disk. Where such a write could go unseen, a conditional request has the file
//! read again, since a 304 would renew the client's old copy.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use rustix::io::Errno;

use super::clock::Clock;
use super::file::{Contents, File};
use super::opener::{Found, Opener, Query, is_exhaustion};
use crate::disk::arena::{Arena, Placed};
use crate::disk::file_system::FileSystem;
use crate::disk::helpers;
use crate::disk::stamp::Stamp;
use crate::disk::version::TRUST;
use crate::quota::Share;

/// About what an entry takes beside its path and contents.
const OVERHEAD: usize = 512;
/// A file gets a snapshot at this many requests in a second, which repay the copy.
const BUSY: u32 = 4;
/// No snapshot takes more than one part in this many of the cache's memory.
const SNAPSHOT_SHARE: usize = 4;

pub struct FileCache {
    opener: Arc<Opener>,
    /// By the whole path.
    entries: HashMap<Vec<u8>, Entry>,
    offers: mpsc::Receiver<(Vec<u8>, Entry)>,
    supplier: Supplier,
    arena: Arena,
}

/// Opens files on a helper thread, and offers them to a cache.
#[derive(Clone)]
pub struct Supplier {
    pub opener: Arc<Opener>,
    offers: mpsc::Sender<(Vec<u8>, Entry)>,
}

struct Entry {
    /// `None` if there is no such file.
    file: Option<Arc<File>>,
    /// Tells which root it was opened under. If one root lies within another, a link that the outer
    /// one allows may lead out of the inner one.
    root_len: usize,
    expires: Instant,
    /// The last batch in which the stamp was seen.
    checked: u64,
    hits: u32,
    _memory: Share,
    descriptor: Option<Share>,
}

impl FileCache {
    pub fn new(opener: Arc<Opener>) -> Self {
        let (sender, offers) = mpsc::channel();
        let supplier = Supplier { opener: Arc::clone(&opener), offers: sender };
        Self { opener, entries: HashMap::new(), offers, supplier, arena: Arena::Empty }
    }

    pub fn supplier(&self) -> Supplier {
        self.supplier.clone()
    }

    /// Looks a path up without waiting. Any error but `NotFound` leaves it to the [`Supplier`].
    pub fn find(&mut self, query: Query<'_>, clock: &Clock) -> io::Result<Found> {
        if let Some(entry) = self.entries.get_mut(query.path)
            && entry.answers(query, clock)
        {
            return match &entry.file {
                Some(file) if query.needs_bytes_of(&file.version) => self.opener.try_open(query),
                _ => entry.hit(&self.opener),
            };
        }
        // The old entry stays until here, so that the new one can take its snapshot over.
        let found = self.opener.try_open(query);
        match &found {
            Ok(Found::File(file)) => {
                self.entries.remove(query.path);
                if let Some(entry) = Entry::new(&self.opener, query, Some(file), clock.batch) {
                    self.entries.insert(query.path.into(), entry);
                }
            }
            Err(error) if is_exhaustion(error) => {
                self.entries.retain(|_, entry| entry.descriptor.is_none());
            }
            _ => {}
        }
        found
    }

    /// Stores a response's head and body as a snapshot, if there is room.
    pub fn place(&mut self, parts: [&[u8]; 2]) -> Option<Placed> {
        self.arena.place(parts, &self.opener.memory, &self.opener.descriptors)
    }

    /// Takes in what the supplier has opened.
    pub fn accept_offers(&mut self) {
        self.entries.extend(self.offers.try_iter());
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && matches!(self.arena, Arena::Empty)
    }

    /// Drops the entries that have expired. Busy ones get time to be renewed, which keeps their
    /// snapshots and the arena.
    pub fn expire(&mut self, now: Instant) {
        self.entries.retain(|_, entry| {
            let has_snapshot = entry.file.as_ref().is_some_and(|file| file.has_snapshot());
            let is_busy = has_snapshot || entry.hits >= BUSY;
            now < entry.expires || (is_busy && now < entry.expires + TRUST)
        });
        if self.entries.is_empty() {
            self.arena = Arena::Empty;
        }
        self.entries.shrink_to(2 * self.entries.len());
    }
}

impl Supplier {
    /// `is_guess` says that the server made the name up, as it does for `NAME.gz` in each request.
    /// Then it is worth keeping that there is no such file, which not every kernel does.
    pub fn find(&self, query: Query<'_>, is_guess: bool) -> io::Result<Found> {
        let found = self.opener.open(query);
        let is_local = || {
            let parent = Path::new(OsStr::from_bytes(query.path)).parent().unwrap_or(query.root);
            FileSystem::of(rustix::fs::statfs(parent)) != FileSystem::Remote
        };
        let file = match &found {
            Ok(Found::File(file)) => Some(file),
            Err(error) if error.kind() == io::ErrorKind::NotFound && is_guess && is_local() => None,
            _ => return found,
        };
        if let Some(entry) = Entry::new(&self.opener, query, file, 0) {
            let _ = self.offers.send((query.path.into(), entry));
        }
        found
    }
}

impl Entry {
    /// `None` if it cannot be kept.
    fn new(
        opener: &Opener,
        query: Query<'_>,
        file: Option<&Arc<File>>,
        checked: u64,
    ) -> Option<Self> {
        let version = file.map(|file| &file.version);
        if version.is_some_and(|it| !it.is_settled || it.system == FileSystem::Remote) {
            return None;
        }
        let (len, descriptor) = match file.map(|file| &file.contents) {
            Some(Contents::Read(bytes)) => (bytes.len(), None),
            Some(Contents::Open(_)) => (0, Some(opener.descriptors.take(1)?)),
            None => (0, None),
        };
        Some(Self {
            file: file.cloned(),
            root_len: query.root.as_os_str().len(),
            expires: Instant::now() + TRUST,
            checked,
            hits: 0,
            _memory: opener.memory.take(OVERHEAD + query.path.len() + len)?,
            descriptor,
        })
    }

    fn answers(&mut self, query: Query<'_>, clock: &Clock) -> bool {
        let is_unchanged =
            || match (Path::new(OsStr::from_bytes(query.path)).metadata(), &self.file) {
                (Ok(found), Some(file)) => file.version.describes(Stamp::of(&found), true),
                (Err(error), None) => error.kind() == io::ErrorKind::NotFound,
                _ => false,
            };
        // One `statx` serves a whole batch, since all its requests arrived before the first was
        // handled.
        let answers = self.root_len == query.root.as_os_str().len()
            && clock.instant < self.expires
            && self.file.as_ref().is_none_or(|file| file.has_tag_for(query.needs_tag()))
            && (self.checked == clock.batch || is_unchanged());
        if answers {
            self.checked = clock.batch;
        }
        answers
    }

    fn hit(&mut self, opener: &Opener) -> io::Result<Found> {
        let file = self.file.clone().ok_or(Errno::NOENT)?;
        self.hits = self.hits.saturating_add(1);
        if self.hits == BUSY
            && file.wants_snapshot()
            && file.len() <= (opener.memory.limit() / SNAPSHOT_SHARE) as u64
            && let Some(memory) = opener.memory.take(file.len() as usize)
            && let Some(descriptor) = opener.descriptors.take(1)
        {
            let file = Arc::clone(&file);
            helpers::spawn(move || file.take_snapshot([memory, descriptor]));
        }
        Ok(Found::File(file))
    }
}
