//! One thread's cache of files.
//!
//! A cached file is used only if a `statx` made after the request arrived shows the same stamp.
//! Every entry also expires after a second, and is then opened and read anew. That limits the two
//! changes which a stamp does not show: a write through `mmap`, and a directory that was moved out
//! of the root and replaced by a link.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use nearwire_net::Warning;
use rustix::io::Errno;

use super::clock::Clock;
use super::confine;
use super::file::{File, Stamp, media_type};
use crate::config::Config;
use crate::protocol::response::Piece;

const LIFETIME: Duration = Duration::from_secs(1);
/// With the cache off, a file up to this size is read. For a larger one, `sendfile` is faster.
const WORTH_READING: usize = 16 << 10;
/// About what an entry takes beside its path and contents.
const OVERHEAD: usize = 512;

pub enum Found {
    File(Rc<File>),
    Directory(std::fs::File),
}

pub struct FileCache {
    config: Arc<Config>,
    /// Private keys that lie under a root, and must not be served. They are kept by path, because
    /// renewing a certificate puts a new file there.
    exposed: Vec<PathBuf>,
    /// By the whole path.
    entries: HashMap<Vec<u8>, Entry>,
    /// What is left of this thread's share of the limits.
    room: Cost,
    /// A buffer that each lookup uses again.
    path: Vec<u8>,
    warning: Warning,
}

struct Entry {
    file: Rc<File>,
    /// Tells which root it was opened under. If one root lies within another, a link that the outer
    /// one allows may lead out of the inner one.
    root_len: usize,
    expires: Instant,
    /// The last batch in which the stamp was seen.
    checked: u64,
    cost: Cost,
}

struct Cost {
    memory: usize,
    descriptors: usize,
}

impl FileCache {
    pub fn new(config: Arc<Config>) -> Self {
        let keys = config.hosts.iter().flat_map(|host| &host.keys);
        let roots: Vec<_> =
            config.hosts.iter().filter_map(|host| host.root.canonicalize().ok()).collect();
        let is_under_root = |key: &&PathBuf| {
            key.canonicalize().is_ok_and(|real| roots.iter().any(|root| real.starts_with(root)))
        };
        let exposed = keys.filter(is_under_root).cloned().collect();
        let share = |all| if config.cache.enabled { all / config.threads.max(1) } else { 0 };
        let room = Cost {
            memory: share(config.cache.memory),
            descriptors: share(config.cache.descriptors),
        };
        Self {
            config,
            exposed,
            entries: HashMap::new(),
            room,
            path: Vec::new(),
            warning: Warning::default(),
        }
    }

    /// Looks up the path that `parts` make under `root`.
    pub fn find(
        &mut self,
        root: &Path,
        parts: &[&[u8]],
        clock: &Clock,
    ) -> Result<Found, StatusCode> {
        let mut path = std::mem::take(&mut self.path);
        path.clear();
        path.extend_from_slice(root.as_os_str().as_bytes());
        parts.iter().for_each(|part| path.extend_from_slice(part));
        let mut found =
            self.cached(root, &path, clock).map_or_else(|| self.open(root, &path, clock), Ok);
        if found.as_ref().is_err_and(is_exhaustion) && self.close_descriptors() {
            found = self.open(root, &path, clock);
        }
        let found = found.map_err(|error| self.status(&error, &path));
        self.path = path;
        found
    }

    /// What a listing may show of `path`, if anything.
    pub fn describe(&self, root: &Path, path: &[u8]) -> Option<std::fs::Metadata> {
        let mut found = Path::new(OsStr::from_bytes(path)).symlink_metadata().ok()?;
        if found.is_symlink() {
            found = std::fs::File::from(confine::open(root, path).ok()?).metadata().ok()?;
        }
        Some(found).filter(|found| self.is_served(found))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn expire(&mut self, now: Instant) {
        self.remove(|entry| entry.expires <= now);
        self.entries.shrink_to(2 * self.entries.len());
    }

    /// Drops the entries that keep a file open. False if there were none.
    pub fn close_descriptors(&mut self) -> bool {
        let share = self.config.cache.descriptors / self.config.threads.max(1);
        self.room.descriptors < share && self.remove(|entry| entry.cost.descriptors > 0)
    }

    fn remove(&mut self, chosen: impl Fn(&Entry) -> bool) -> bool {
        let removed = self.entries.extract_if(|_, entry| chosen(entry));
        removed.map(|(_, entry)| entry.refund(&mut self.room)).count() > 0
    }

    fn is_served(&self, found: &std::fs::Metadata) -> bool {
        let mut secrets = self.exposed.iter().filter_map(|key| identity(key));
        found.is_dir()
            || (found.is_file() && secrets.all(|secret| secret != Stamp::of(found).identity))
    }

    fn cached(&mut self, root: &Path, path: &[u8], clock: &Clock) -> Option<Found> {
        let entry = self.entries.get_mut(path)?;
        let stamp = || Path::new(OsStr::from_bytes(path)).metadata().map(|found| Stamp::of(&found));
        // One `statx` serves a whole batch, since all its requests arrived before the first was
        // handled.
        if entry.root_len == root.as_os_str().len()
            && clock.instant < entry.expires
            && (entry.checked == clock.batch || stamp().is_ok_and(|now| now == entry.file.stamp))
        {
            entry.checked = clock.batch;
            return Some(Found::File(Rc::clone(&entry.file)));
        }
        self.entries.remove(path)?.refund(&mut self.room);
        None
    }

    fn open(&mut self, root: &Path, path: &[u8], clock: &Clock) -> io::Result<Found> {
        let opened = std::fs::File::from(confine::open(root, path)?);
        let found = opened.metadata()?;
        if !self.is_served(&found) {
            return Err(Errno::NOENT.into());
        }
        if found.is_dir() {
            return Ok(Found::Directory(opened));
        }
        let small = match &self.config.cache {
            cache if cache.enabled => cache.largest_file,
            _ => WORTH_READING,
        };
        let kind = media_type(path, &self.config.types);
        let file = Rc::new(File::load(opened, Stamp::of(&found), small, kind, clock.time)?);
        let cost = match &file.whole {
            Piece::Bytes(bytes) => {
                Cost { memory: OVERHEAD + path.len() + bytes.len(), descriptors: 0 }
            }
            Piece::File(..) => Cost { memory: OVERHEAD + path.len(), descriptors: 1 },
        };
        let fits = cost.memory <= self.room.memory && cost.descriptors <= self.room.descriptors;
        if fits && file.stamp.is_settled(clock.time) {
            self.room.memory -= cost.memory;
            self.room.descriptors -= cost.descriptors;
            let root_len = root.as_os_str().len();
            let expires = clock.instant + LIFETIME;
            let entry =
                Entry { file: Rc::clone(&file), root_len, expires, checked: clock.batch, cost };
            self.entries.insert(path.into(), entry);
        }
        Ok(Found::File(file))
    }

    fn status(&mut self, error: &io::Error, path: &[u8]) -> StatusCode {
        let status = match Errno::from_io_error(error) {
            Some(
                Errno::NOENT
                | Errno::NOTDIR
                | Errno::LOOP
                | Errno::NAMETOOLONG
                | Errno::NXIO
                | Errno::ILSEQ,
            ) => return StatusCode::NOT_FOUND,
            Some(Errno::ACCESS | Errno::PERM) => return StatusCode::FORBIDDEN,
            _ if is_exhaustion(error) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        self.warning.print(format_args!("cannot open {:?}: {error}", OsStr::from_bytes(path)));
        status
    }
}

impl Entry {
    fn refund(self, room: &mut Cost) {
        room.memory += self.cost.memory;
        room.descriptors += self.cost.descriptors;
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    Some(Stamp::of(&path.metadata().ok()?).identity)
}

fn is_exhaustion(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}
