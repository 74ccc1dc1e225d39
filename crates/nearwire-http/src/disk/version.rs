//! What is known about one version of a file. All threads share it.

use std::fs::{File, Metadata};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, Weak};
use std::time::{Duration, Instant, SystemTime};

use super::file_system::{FileSystem, await_writes};
use super::snapshot::Snapshot;
use super::stamp::Stamp;

/// How long a file is taken to be unchanged where its stamp may miss a change.
pub const TRUST: Duration = Duration::from_secs(1);
/// A larger file takes too long to read for a request to wait, unless it must.
pub const QUICKLY_READ: u64 = 128 << 20;

/// The XXH3 hash of a file's bytes.
pub type Digest = u128;

pub struct Version {
    pub stamp: Stamp,
    pub system: FileSystem,
    /// Whether every later `write` changes the stamp.
    pub is_settled: bool,
    /// Whether every later write through a mapping does too.
    pub shows_all_writes: bool,
    /// For `Last-Modified`.
    pub date: Option<SystemTime>,
    /// Other bytes have been served under the same path and date, so that date proves nothing.
    pub is_date_shared: AtomicBool,
    /// A reader has found other bytes in the file.
    pub is_outdated: AtomicBool,
    pub digest: OnceLock<Digest>,
    /// Locked while a snapshot is being made.
    pub snapshot: Mutex<Weak<Snapshot>>,
    examined: Instant,
}

impl Version {
    /// `found` is the file's metadata. This may wait for the disk, and for a write under way.
    pub fn examine(file: &File, found: &Metadata, is_small: bool) -> Self {
        let (stamp, now) = (Stamp::of(found), SystemTime::now());
        let system = FileSystem::of(rustix::fs::fstatfs(file));
        let is_settled = stamp.is_settled(now);
        let date = stamp.date(now);
        // A remote file system may have no times, or only those that a build has fixed.
        let is_timed = is_settled && (date.is_some() || system != FileSystem::Remote);
        await_writes(file);
        Self {
            stamp,
            system,
            is_settled,
            shows_all_writes: is_timed && system.expose_mapped_writes(file, is_small),
            date,
            is_date_shared: false.into(),
            is_outdated: false.into(),
            digest: OnceLock::new(),
            snapshot: Mutex::default(),
            examined: Instant::now(),
        }
    }

    /// Whether a file with `stamp` can be taken for this version. A small one is read whole when it
    /// is opened, so its digest shows what its stamp has missed.
    pub fn describes(&self, stamp: Stamp, is_small: bool) -> bool {
        let is_trusted = is_small || self.shows_all_writes || self.examined.elapsed() < TRUST;
        self.stamp == stamp && self.is_settled && is_trusted && !self.is_outdated.load(Relaxed)
    }

    /// False if that is not known.
    pub fn has_the_bytes_of(&self, other: &Self) -> bool {
        match (self.digest.get(), other.digest.get()) {
            (Some(own), Some(others)) => own == others,
            _ => self.stamp == other.stamp && self.shows_all_writes && other.shows_all_writes,
        }
    }
}
