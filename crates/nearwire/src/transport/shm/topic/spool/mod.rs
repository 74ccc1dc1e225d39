//! Where publishers leave their messages for a subscriber that has stopped taking connections.
//!
//! A connection that waits in a subscriber's socket keeps its wheel and its pool alive, and only
//! that subscriber can end it. So each publisher leaves a *notice* in the subscriber's spool
//! directory when it connects, and the subscriber removes the notices when it has taken the
//! connections. Once too many notices are of publishers that have gone, new publishers do not
//! connect. They append their messages to a *lane* there instead, where they can drop the oldest.
//!
//! | File | Is |
//! | --- | --- |
//! | `pub.ID` | A notice. Its length is the size of the pool that waits, in [`UNIT`]s |
//! | `TERMS.LANE.lock` | The claim of a lane's one writer. The next publisher with the same terms carries the lane on |
//! | `TERMS.LANE.PART.FIRST.log` | A part of a lane: records, of which the first message has number `FIRST` |

pub mod reader;
pub mod writer;

use std::path::PathBuf;

use nearwire_sys::fd;
use rustix::fs::{self, Mode, OFlags};

use crate::error::{ErrorKind, Result};
use crate::transport::shm::names::directory;
use crate::transport::shm::names::name::{Claim, Name};

pub use self::reader::Reader;
pub use self::writer::Lane;

/// The suffix of the directory, beside the subscriber's socket.
pub const SPOOL: &str = "spool";

/// The publishers that have gone that may wait in a subscriber's socket, and their pools' bytes.
const MOST_WAITING: (usize, u64) = (16, 128 << 20);
const UNIT: u64 = 64 << 10;

/// What a record is.
mod kind {
    pub const MESSAGE: u8 = 1;
    /// Its publisher closed cleanly. One whose records just stop has died.
    pub const CLOSED: u8 = 2;
    /// Its publisher has connected after all, and goes on there.
    pub const MOVED: u8 = 3;
    pub const ABORTED: u8 = 4;
}

/// What comes before each record's payload: four native words.
#[derive(Clone, Copy)]
struct Header {
    len: u64,
    /// On the monotonic clock.
    time: u64,
    /// Its publisher's [key](Name::key).
    publisher: u64,
    /// How many messages the same publisher had for this lane before.
    number: u64,
    kind: u8,
    tag: u8,
}

impl Header {
    const LEN: usize = 32;

    fn encode(&self) -> [[u8; 8]; 4] {
        let last = self.number << 16 | u64::from(self.tag) << 8 | u64::from(self.kind);
        [self.len, self.time, self.publisher, last].map(u64::to_ne_bytes)
    }

    /// Reads the next header, if its whole record lies in the `left` bytes that remain.
    fn read(from: &mut impl std::io::Read, left: u64) -> Option<Self> {
        let room = left.checked_sub(Self::LEN as u64)?;
        let mut words = [[0; 8]; 4];
        from.read_exact(words.as_flattened_mut()).ok()?;
        let [len, time, publisher, last] = words.map(u64::from_ne_bytes);
        let (number, tag, kind) = (last >> 16, (last >> 8) as u8, last as u8);
        (len <= room).then_some(Self { len, time, publisher, number, kind, tag })
    }
}

/// Publishers with other terms have other lanes, so that none drops what another has promised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct LaneId {
    /// As [`Terms::encode`](super::terms::Terms::encode) gives them.
    terms: u64,
    number: u64,
}

/// One file of a lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Part {
    lane: LaneId,
    index: u64,
    /// The number of its first message.
    first: u64,
}

#[derive(Clone, Debug)]
pub struct Spool {
    subscriber: Name,
    path: PathBuf,
}

impl Spool {
    pub fn of(subscriber: &Name) -> Self {
        Self { path: subscriber.path(SPOOL), subscriber: subscriber.clone() }
    }

    pub fn create(&self) -> Result<()> {
        self.subscriber.directory.create_subdirectory(&self.path)
    }

    /// Says that `publisher` is about to connect. Without the notice the connection still works.
    pub fn leave_notice(&self, publisher: &Name) -> Notice {
        let path = self.path.join(publisher.base_name());
        let _ = self.subscriber.directory.create_file(&path, OFlags::WRONLY);
        Notice { path, bytes: 0 }
    }

    pub fn notices(&self) -> Result<Vec<String>> {
        let mut files = directory::list(&self.path)?;
        files.retain(|file| file.starts_with("pub."));
        Ok(files)
    }

    pub fn remove_notices(&self, notices: &[String]) {
        for notice in notices {
            let _ = fs::unlink(self.path.join(notice));
        }
    }

    /// Whether a publisher should not connect. `live` has the publishers that have not gone.
    pub fn is_crowded(&self, live: &[Name]) -> Result<bool> {
        let mut departed = self.notices()?;
        departed.retain(|notice| !live.iter().any(|name| name.base_name() == notice));
        let size =
            |notice| fs::lstat(self.path.join(notice)).map_or(0, |found| found.st_size as u64);
        let units = || departed.iter().map(size).fold(0, u64::saturating_add);
        Ok(departed.len() >= MOST_WAITING.0 || units() >= MOST_WAITING.1 / UNIT)
    }

    /// Becomes the only user of a lane. `None` if another is.
    fn claim(&self, lane: LaneId) -> Result<Option<Claim>> {
        let file = format!("{}.{SPOOL}/{}.{}", self.subscriber.file(), lane.terms, lane.number);
        match self.subscriber.beside(file).claim() {
            Err(error) if error.kind() == ErrorKind::InUse => Ok(None),
            claim => claim.map(Some),
        }
    }

    /// The parts of all lanes, in order.
    fn parts(&self) -> Result<Vec<Part>> {
        let parse = |file: &String| {
            let mut numbers = file.strip_suffix(".log")?.split('.').map(|word| word.parse().ok());
            let terms = numbers.next()??;
            // So that no sum of them overflows.
            let mut number = || numbers.next().flatten().filter(|&number: &u64| number < 1 << 52);
            Some(Part {
                lane: LaneId { terms, number: number()? },
                index: number()?,
                first: number()?,
            })
        };
        let mut parts: Vec<_> = directory::list(&self.path)?.iter().filter_map(parse).collect();
        parts.sort_unstable();
        Ok(parts)
    }

    fn parts_of(&self, lane: LaneId) -> Result<Vec<Part>> {
        let mut parts = self.parts()?;
        parts.retain(|part| part.lane == lane);
        Ok(parts)
    }

    /// The bytes that its file system has left.
    fn free_space(&self) -> u64 {
        fs::statvfs(&self.path).map_or(0, |found| found.f_bavail.saturating_mul(found.f_frsize))
    }

    fn path_of(&self, Part { lane, index, first }: Part) -> PathBuf {
        self.path.join(format!("{}.{}.{index}.{first}.log", lane.terms, lane.number))
    }

    fn open(&self, part: Part, access: OFlags) -> Result<std::fs::File, rustix::io::Errno> {
        let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        fd::open(self.path_of(part), flags, Mode::empty()).map(Into::into)
    }

    fn remove(&self, part: Part) {
        let _ = fs::unlink(self.path_of(part));
    }
}

/// A publisher's notice that it waits in a subscriber's socket.
#[derive(Debug)]
pub struct Notice {
    path: PathBuf,
    bytes: u64,
}

impl Notice {
    /// Adds to the memory that waits. False if the subscriber has taken the connection.
    pub fn add(&mut self, bytes: usize) -> bool {
        self.bytes += bytes as u64;
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = fd::open(&self.path, flags, Mode::empty());
        file.and_then(|file| fs::ftruncate(file, self.bytes.div_ceil(UNIT)))
            != Err(rustix::io::Errno::NOENT)
    }
}
