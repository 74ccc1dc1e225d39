//! Where publishers leave their messages for a subscriber that has stopped accepting connections.
//!
//! A connection that waits in a subscriber's socket keeps its ring and its pool alive, and only
//! that subscriber can end it. So each publisher leaves a *marker* in the subscriber's spool
//! directory when it connects, and the subscriber removes the markers when it has accepted the
//! connections. Once too many markers are of publishers that have gone, new publishers do not
//! connect. They append their messages to a *log* there instead, from which they can drop the
//! oldest.
//!
//! | File | Is |
//! | --- | --- |
//! | `pub.ID` | A marker. Its length is the size of the pool that waits, in [`UNIT`]s |
//! | `POLICY.LOG.lock` | The claim of a log's one writer. The next publisher with the same policy continues the log |
//! | `POLICY.LOG.PART.FIRST.log` | A part of a log: records, of which the first message has number `FIRST` |

use std::path::PathBuf;

use nearwire_sys::fd;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::error::{ErrorKind, Result};
use crate::transport::shm::names::claim::Claim;
use crate::transport::shm::names::directory;
use crate::transport::shm::names::name::Name;

/// The suffix of the directory, beside the subscriber's socket.
pub const SPOOL: &str = "spool";

/// How many connections of publishers that have gone may wait in a subscriber's socket.
const MOST_WAITING: usize = 16;
/// The bytes of shared memory that those may keep alive.
const MOST_WAITING_BYTES: u64 = 128 << 20;
/// The bytes of a pool that one byte of a marker's length stands for.
const UNIT: u64 = 64 << 10;

/// What a record is.
pub mod kind {
    pub const MESSAGE: u8 = 1;
    /// Its publisher closed cleanly. One whose records just stop has died.
    pub const CLOSED: u8 = 2;
    /// Its publisher has connected after all, and goes on in a ring.
    pub const MOVED: u8 = 3;
    pub const ABORTED: u8 = 4;
}

/// What comes before each record's payload: five native words.
#[derive(Clone, Copy)]
pub struct Header {
    pub len: u64,
    /// On the monotonic clock.
    pub time: u64,
    /// Its publisher's [key](Name::key).
    pub publisher: u64,
    /// How many messages the same publisher had for this log before.
    pub number: u64,
    /// How many it had published before.
    pub sequence: u64,
    pub has_stamp: bool,
    pub kind: u8,
    pub tag: u8,
}

impl Header {
    pub const LEN: usize = 40;

    pub fn encode(&self) -> [[u8; 8]; 5] {
        let sequence = self.sequence << 1 | u64::from(self.has_stamp);
        let last = self.number << 16 | u64::from(self.tag) << 8 | u64::from(self.kind);
        [self.len, self.time, self.publisher, sequence, last].map(u64::to_ne_bytes)
    }

    /// Reads the next header, if its whole record lies in the `left` bytes that remain.
    pub fn read(from: &mut impl std::io::Read, left: u64) -> Option<Self> {
        let room = left.checked_sub(Self::LEN as u64)?;
        let mut words = [[0; 8]; 5];
        from.read_exact(words.as_flattened_mut()).ok()?;
        let [len, time, publisher, sequence, last] = words.map(u64::from_ne_bytes);
        let (sequence, has_stamp) = (sequence >> 1, sequence & 1 == 1);
        let (number, tag, kind) = (last >> 16, (last >> 8) as u8, last as u8);
        (len <= room).then_some(Self {
            len,
            time,
            publisher,
            number,
            sequence,
            has_stamp,
            kind,
            tag,
        })
    }
}

/// Each policy has its own logs, so that no publisher drops what another has promised to keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogId {
    /// As [`QueuePolicy::encode`](super::queue_policy::QueuePolicy::encode) gives them.
    pub policy: u64,
    /// Publishers that run at the same time each take the lowest number that is free.
    pub number: u64,
}

/// One file of a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    pub log: LogId,
    pub index: u64,
    /// The number of its first message.
    pub first: u64,
}

#[derive(Clone, Debug)]
pub struct Spool {
    pub subscriber: Name,
    path: PathBuf,
}

impl Spool {
    pub fn of(subscriber: &Name) -> Self {
        Self { path: subscriber.path(SPOOL), subscriber: subscriber.clone() }
    }

    pub fn create(&self) -> Result<()> {
        self.subscriber.directory.create_subdirectory(&self.path)
    }

    /// Says that `publisher` is about to connect. Without the marker the connection still works.
    pub fn leave_marker(&self, publisher: &Name) -> Marker {
        let path = self.path.join(publisher.base_name());
        let _ = self.subscriber.directory.create_file(&path, OFlags::WRONLY);
        Marker { path, bytes: 0 }
    }

    pub fn markers(&self) -> Result<Vec<String>> {
        let mut files = directory::list(&self.path)?;
        files.retain(|file| file.starts_with("pub."));
        Ok(files)
    }

    pub fn remove_markers(&self, markers: &[String]) {
        for marker in markers {
            let _ = fs::unlink(self.path.join(marker));
        }
    }

    /// Whether a publisher should not connect. `live` has the publishers that have not gone.
    pub fn has_too_many_waiting(&self, live: &[Name]) -> Result<bool> {
        let mut departed = self.markers()?;
        departed.retain(|marker| !live.iter().any(|name| name.base_name() == marker));
        let size =
            |marker| fs::lstat(self.path.join(marker)).map_or(0, |found| found.st_size as u64);
        let units = || departed.iter().map(size).fold(0, u64::saturating_add);
        Ok(departed.len() >= MOST_WAITING || units() >= MOST_WAITING_BYTES / UNIT)
    }

    /// Becomes the only user of a log. `None` if another is.
    pub fn claim(&self, log: LogId) -> Result<Option<Claim>> {
        let file = format!("{}.{SPOOL}/{}.{}", self.subscriber.file, log.policy, log.number);
        match Claim::acquire(self.subscriber.beside(file)) {
            Err(error) if error.kind() == ErrorKind::InUse => Ok(None),
            claim => claim.map(Some),
        }
    }

    /// The parts of all logs, in order.
    pub fn parts(&self) -> Result<Vec<Part>> {
        let parse = |file: &String| {
            let mut numbers = file.strip_suffix(".log")?.split('.').map(|word| word.parse().ok());
            let policy = numbers.next()??;
            // Larger numbers are refused, so that no sum of them overflows.
            let mut number = || numbers.next().flatten().filter(|&number: &u64| number < 1 << 52);
            let log = LogId { policy, number: number()? };
            Some(Part { log, index: number()?, first: number()? })
        };
        let mut parts: Vec<_> = directory::list(&self.path)?.iter().filter_map(parse).collect();
        parts.sort_unstable();
        Ok(parts)
    }

    pub fn parts_of(&self, log: LogId) -> Result<Vec<Part>> {
        let mut parts = self.parts()?;
        parts.retain(|part| part.log == log);
        Ok(parts)
    }

    /// The bytes that its file system has left.
    pub fn free_space(&self) -> u64 {
        fs::statvfs(&self.path).map_or(0, |found| found.f_bavail.saturating_mul(found.f_frsize))
    }

    pub fn path_of(&self, Part { log, index, first }: Part) -> PathBuf {
        self.path.join(format!("{}.{}.{index}.{first}.log", log.policy, log.number))
    }

    pub fn open(&self, part: Part, access: OFlags) -> Result<std::fs::File, Errno> {
        let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        fd::open(self.path_of(part), flags, Mode::empty()).map(Into::into)
    }

    pub fn remove(&self, part: Part) {
        let _ = fs::unlink(self.path_of(part));
    }
}

/// The file that says that a publisher's connection waits in a subscriber's socket.
#[derive(Debug)]
pub struct Marker {
    path: PathBuf,
    bytes: u64,
}

impl Marker {
    /// Adds to the memory that waits. False if the subscriber has accepted the connection.
    pub fn add(&mut self, bytes: usize) -> bool {
        self.bytes += bytes as u64;
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = fd::open(&self.path, flags, Mode::empty());
        let resized = file.and_then(|file| fs::ftruncate(file, self.bytes.div_ceil(UNIT)));
        resized != Err(Errno::NOENT)
    }
}
