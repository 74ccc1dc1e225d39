//! A publisher's end of a lane.

use std::fs::File;
use std::io::{BufReader, IoSlice};

use nearwire_sys::clock::monotonic;
use rustix::fs::{self, FallocateFlags, OFlags};
use rustix::io::{Errno, writev};
use rustix::process::{Resource, getrlimit};

use super::{Header, LaneId, Part, Spool, kind};
use crate::error::{Doing, Result};
use crate::transport::shm::names::name::Claim;
use crate::transport::shm::topic::terms::Terms;

/// A part is not ended for its count of messages while it is shorter than this.
const SHORTEST_PART: u64 = 64 << 10;

/// It holds the newest messages in two parts, and removes the older to start a third. For a
/// subscriber that blocks it removes nothing, and has no room once it holds `depth` messages.
pub struct Lane {
    spool: Spool,
    terms: Terms,
    publisher: u64,
    part: Part,
    /// `None` if the part ends in half a record, or could not be made.
    file: Option<File>,
    len: u64,
    /// The lane's number for the next message, and how many of its messages are this publisher's.
    next: u64,
    sent: u64,
    /// Whether the subscriber may know of this publisher, and so must be told when it leaves.
    pub is_known: bool,
    /// The length that this part may reach.
    longest: u64,
    _claim: Claim,
}

impl Lane {
    /// Carries on the first lane that nobody else is writing.
    pub fn open(spool: Spool, terms: Terms, publisher: u64) -> Result<Self> {
        let lanes = (0..).map(|number| LaneId { terms: terms.encode(), number });
        let mut claims =
            lanes.map(|lane| Result::<_>::Ok(spool.claim(lane)?.map(|claim| (lane, claim))));
        let (lane, _claim) = claims.find_map(Result::transpose).expect("the lanes do not end")?;
        let last = spool.parts_of(lane)?.pop();
        let part = last.unwrap_or(Part { lane, ..Part::default() });
        let longest = longest_part(&spool);
        let (file, len, next, is_known) = (None, 0, part.first, false);
        let mut lane = Self {
            spool,
            terms,
            publisher,
            part,
            file,
            len,
            next,
            sent: 0,
            is_known,
            longest,
            _claim,
        };
        if last.is_some() {
            lane.find_end()?;
        }
        if lane.file.is_none() || lane.len + Header::LEN as u64 > longest {
            lane.start_part()?;
        }
        Ok(lane)
    }

    fn find_end(&mut self) -> Result<()> {
        let file =
            self.spool.open(self.part, OFlags::RDWR | OFlags::APPEND).doing("open a spool")?;
        let size = file.metadata().doing("examine a spool")?.len();
        let mut records = BufReader::new(&file);
        while let Some(header) = Header::read(&mut records, size - self.len) {
            records.seek_relative(header.len as i64).doing("read a spool")?;
            self.len += Header::LEN as u64 + header.len;
            self.next += u64::from(header.kind == kind::MESSAGE);
        }
        self.file = (self.len == size).then_some(file);
        Ok(())
    }

    /// Whether a message of `len` bytes can be appended with no loss that the terms forbid.
    pub fn has_room(&mut self, len: usize) -> bool {
        if !self.terms.blocks() {
            return true;
        }
        let Ok(parts) = self.spool.parts_of(self.part.lane) else { return false };
        let size =
            |&part| fs::lstat(self.spool.path_of(part)).map_or(0, |found| found.st_size as u64);
        let waiting =
            self.next.saturating_sub(parts.first().map_or(self.next, |oldest| oldest.first));
        let bytes = parts.iter().map(size).fold(len as u64, u64::saturating_add);
        let is_full = waiting >= self.terms.depth as u64
            || (waiting > 0 && bytes > self.spool.free_space().min(self.terms.bytes as u64));
        if !is_full && self.reserve(len) {
            return true;
        }
        // The subscriber can remove a part that it has read only when another follows it.
        if self.len > 0 || self.file.is_none() {
            let _ = self.start_part();
        }
        false
    }

    fn reserve(&self, len: usize) -> bool {
        // With the record that ends this publisher's run.
        let needed = (2 * Header::LEN + len) as u64;
        self.len + needed <= self.longest
            && self.file.as_ref().is_some_and(|file| {
                let reserved = fs::fallocate(file, FallocateFlags::KEEP_SIZE, self.len, needed);
                matches!(reserved, Ok(()) | Err(Errno::OPNOTSUPP))
            })
    }

    /// If the message cannot be written, the subscriber counts it as missed.
    pub fn push(&mut self, tag: u8, payload: &[u8]) {
        let has_enough =
            self.next - self.part.first >= self.terms.depth as u64 && self.len >= SHORTEST_PART;
        // With the record that ends this publisher's run.
        let end = self.len + (2 * Header::LEN + payload.len()) as u64;
        let is_long = self.len > 0 && end > self.longest.min(self.terms.bytes as u64 / 2);
        if !self.terms.blocks() && (has_enough || is_long) {
            let _ = self.start_part();
        }
        let is_written = self.append(kind::MESSAGE, tag, payload);
        self.next += 1;
        self.sent += 1;
        self.is_known = true;
        if !is_written {
            // The new part's name has the number that shows the gap.
            let _ = self.start_part();
        }
    }

    pub fn close(mut self, is_clean: bool) {
        self.is_known |= !is_clean;
        self.end(if is_clean { kind::CLOSED } else { kind::ABORTED });
    }

    /// Leaves because the publisher has connected.
    pub fn hand_over(self) {
        self.end(kind::MOVED);
    }

    fn end(mut self, kind: u8) {
        if self.is_known {
            self.append(kind, 0, &[]);
        }
    }

    fn append(&mut self, kind: u8, tag: u8, payload: &[u8]) -> bool {
        let (len, publisher, number) = (payload.len() as u64, self.publisher, self.sent);
        let header = Header { len, time: monotonic(), publisher, number, kind, tag }.encode();
        let end = self.len + Header::LEN as u64 + len;
        let Some(file) = self.file.take().filter(|_| end <= self.longest) else {
            return false;
        };
        let mut parts = &mut [header.as_flattened(), payload].map(IoSlice::new)[..];
        while !parts.is_empty() {
            match writev(&file, parts) {
                Ok(count @ 1..) => IoSlice::advance_slices(&mut parts, count),
                Err(Errno::INTR) => {}
                Ok(0) | Err(_) => {
                    // Half a record would keep a full disk full.
                    let _ = file.set_len(self.len);
                    return false;
                }
            }
        }
        (self.file, self.len) = (Some(file), end);
        true
    }

    fn start_part(&mut self) -> Result<()> {
        if !self.terms.blocks() {
            let parts = self.spool.parts_of(self.part.lane)?;
            parts
                .into_iter()
                .filter(|&part| part < self.part)
                .for_each(|part| self.spool.remove(part));
        }
        let part = Part { index: self.part.index + 1, first: self.next, ..self.part };
        let (directory, path) = (&self.spool.subscriber.directory, self.spool.path_of(part));
        let file = directory.create_file(&path, OFlags::WRONLY | OFlags::APPEND);
        self.file = Some(file.doing(format_args!("create {path:?}"))?.into());
        (self.part, self.len, self.longest) = (part, 0, longest_part(&self.spool));
        Ok(())
    }
}

/// A part leaves most of the file system to others, and writing past `ulimit -f` would raise SIGXFSZ.
fn longest_part(spool: &Spool) -> u64 {
    let allowed = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    (spool.free_space() / 4).max(SHORTEST_PART).min(allowed)
}
