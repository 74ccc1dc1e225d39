//! From a path to a file that is ready to be sent.
//!
//! A helper thread can open anything. A serving thread opens only what the kernel has in memory, and
//! only a version that a helper has examined before.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use http::StatusCode;
use nearwire_net::Warning;
use rustix::io::Errno;

use super::file::File;
use super::media_type::media_type;
use super::{confine, listing};
use crate::config::Config;
use crate::disk::file_system::FileSystem;
use crate::disk::helpers::lock;
use crate::disk::history::History;
use crate::disk::reader::{CHANGED, OpenFile, Wait};
use crate::disk::stamp::Stamp;
use crate::disk::version::{QUICKLY_READ, Version};
use crate::protocol::conditions::Condition;
use crate::protocol::prepared;
use crate::quota::Quota;

/// How often a file is read at most, if it keeps changing during the read.
const READS: usize = 8;

pub enum Found {
    File(Arc<File>),
    Directory,
}

/// What is looked for.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub root: &'a Path,
    /// The root, followed by segments that are not `..`.
    pub path: &'a [u8],
    pub condition: Condition,
}

impl Query<'_> {
    /// Whether the answer depends on the file's ETag, however long that takes to find.
    pub fn needs_tag(&self) -> bool {
        self.condition == Condition::Tag
    }

    /// Whether the client asks if its copy is current, and only the file's bytes can show that.
    pub fn needs_bytes_of(&self, version: &Version) -> bool {
        self.condition != Condition::None && !version.shows_all_writes
    }
}

/// Opens files under one set of settings. All threads share it.
pub struct Opener {
    pub config: Arc<Config>,
    /// The cache's limits.
    pub memory: Arc<Quota>,
    pub descriptors: Arc<Quota>,
    history: Arc<History>,
    /// Private keys that lie under a root, and must not be served. They are kept by path, because
    /// renewing a certificate puts a new file there.
    exposed: Vec<PathBuf>,
    warning: Mutex<Warning>,
}

impl Opener {
    /// It takes over what an `earlier` one has learned and still holds.
    pub fn new(config: Config, earlier: Option<&Self>) -> Self {
        let roots: Vec<_> =
            config.hosts.iter().filter_map(|host| host.root.canonicalize().ok()).collect();
        let is_under_root = |key: &&PathBuf| {
            key.canonicalize().is_ok_and(|real| roots.iter().any(|root| real.starts_with(root)))
        };
        let keys = config.hosts.iter().flat_map(|host| &host.keys).filter(is_under_root);
        let earlier_keys = earlier.iter().flat_map(|earlier| &earlier.exposed);
        let mut exposed: Vec<_> = keys.chain(earlier_keys).cloned().collect();
        exposed.sort();
        exposed.dedup();

        let kept =
            earlier.map(|it| (it.memory.clone(), it.descriptors.clone(), it.history.clone()));
        let (memory, descriptors, history) = kept.unwrap_or_default();
        memory.set_limit(if config.cache.enabled { config.cache.memory } else { 0 });
        descriptors.set_limit(config.cache.descriptors);
        let (config, warning) = (Arc::new(config), Mutex::default());
        Self { config, memory, descriptors, history, exposed, warning }
    }

    /// Opens it, for however long that takes.
    pub fn open(&self, query: Query<'_>) -> io::Result<Found> {
        for _ in 1..READS {
            match self.open_once(query) {
                Err(error) if error.kind() == CHANGED => {}
                opened => return opened,
            }
        }
        self.open_once(query)
    }

    /// Opens it without waiting. Any error but `NotFound` leaves the matter to [`Self::open`].
    pub fn try_open(&self, query: Query<'_>) -> io::Result<Found> {
        let would_block = || Err(io::ErrorKind::WouldBlock.into());
        let known = self.history.get(query.path).filter(|it| it.system != FileSystem::Remote);
        let Some(version) = known else {
            return confine::probe(query.path).and_then(|()| would_block());
        };
        let file = std::fs::File::from(confine::open_cached(query.path)?);
        let found = file.metadata()?;
        let is_small = self.is_small(&found);
        let is_known = version.describes(Stamp::of(&found), is_small);
        if !is_known || !self.is_served(&found) || needs_hashing(&version, is_small, query) {
            return would_block();
        }
        self.load(OpenFile::new(file, version), is_small, query, Wait::Never)
    }

    /// The page that lists a directory, whose path in a URL is `shown`.
    pub fn list(&self, root: &Path, shown: &[u8]) -> io::Result<String> {
        let path = [root.as_os_str().as_bytes(), shown].concat();
        let describe = |name: &[u8]| self.describe(root, &[&path, name].concat());
        Ok(listing::render(confine::open(root, &path)?, shown, describe)?)
    }

    /// The status for a failure to open `path`. One that is not the client's fault is reported.
    pub fn status(&self, error: &io::Error, path: &[u8]) -> StatusCode {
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
            _ if is_exhaustion(error) || error.kind() == CHANGED => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let path = OsStr::from_bytes(path);
        lock(&self.warning).print(format_args!("cannot serve {path:?}: {error}"));
        status
    }

    fn open_once(&self, query: Query<'_>) -> io::Result<Found> {
        let file = std::fs::File::from(confine::open(query.root, query.path)?);
        let found = file.metadata()?;
        if !self.is_served(&found) {
            return Err(Errno::NOENT.into());
        }
        if found.is_dir() {
            return Ok(Found::Directory);
        }
        let is_small = self.is_small(&found);
        let version = match self.history.get(query.path) {
            Some(known) if known.describes(Stamp::of(&found), is_small) => known,
            _ => Arc::new(Version::examine(&file, &found, is_small)),
        };
        let open = OpenFile::new(file, Arc::clone(&version));
        if needs_hashing(&version, is_small, query) {
            open.parts().try_for_each(|part| part.map(drop))?;
        }
        let loaded = self.load(open, is_small, query, Wait::Allowed)?;
        self.history.record(query.path, &version);
        Ok(loaded)
    }

    fn load(
        &self,
        open: Arc<OpenFile>,
        is_small: bool,
        query: Query<'_>,
        wait: Wait,
    ) -> io::Result<Found> {
        let kind = media_type(query.path, &self.config.types);
        let mut file = File::load(open, is_small, kind, wait)?;
        if is_small && self.config.cache.enabled && prepared::SIZES.contains(&file.len()) {
            file.prepared = Some(Arc::default());
        }
        Ok(Found::File(Arc::new(file)))
    }

    fn is_small(&self, found: &Metadata) -> bool {
        found.len() <= self.config.cache.largest_file as u64
    }

    /// What a listing may show of `path`, if anything.
    fn describe(&self, root: &Path, path: &[u8]) -> Option<Metadata> {
        let mut found = Path::new(OsStr::from_bytes(path)).symlink_metadata().ok()?;
        if found.is_symlink() {
            found = std::fs::File::from(confine::open(root, path).ok()?).metadata().ok()?;
        }
        Some(found).filter(|found| self.is_served(found))
    }

    fn is_served(&self, found: &Metadata) -> bool {
        let identity = |found: &Metadata| Stamp::of(found).identity;
        let mut secrets = self.exposed.iter().filter_map(|key| key.metadata().ok());
        found.is_dir() || (found.is_file() && secrets.all(|it| identity(&it) != identity(found)))
    }
}

/// Whether the file must be read to its end before the response can begin. A small one is in any
/// case, when it is loaded.
fn needs_hashing(version: &Version, is_small: bool, query: Query<'_>) -> bool {
    let is_known = version.digest.get().is_some() && !query.needs_bytes_of(version);
    !is_small && !is_known && (query.needs_tag() || version.stamp.len <= QUICKLY_READ)
}

pub fn is_exhaustion(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}
