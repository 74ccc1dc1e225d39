//! Appends a publisher's messages to a log in a subscriber's [`Spool`].

use std::fs::File;
use std::io::{BufReader, IoSlice};

use nearwire_sys::clock::monotonic;
use rustix::fs::{self, FallocateFlags, OFlags};
use rustix::io::{Errno, writev};
use rustix::process::{Resource, getrlimit};

use crate::error::{Doing, Result};
use crate::transport::shm::names::claim::Claim;
use crate::transport::shm::topic::queue_policy::QueuePolicy;
use crate::transport::shm::topic::spool::{Header, LogId, Part, Spool, kind};

/// A part is not ended for its count of messages while it is shorter than this.
const SHORTEST_PART: u64 = 64 << 10;

/// It holds the newest messages in two parts, and removes the older to start a third. For a
/// subscriber that blocks it removes nothing, and has no room once it holds `depth` messages.
pub struct SpoolWriter {
    spool: Spool,
    policy: QueuePolicy,
    publisher: u64,
    part: Part,
    /// `None` if the part ends in half a record, or could not be made.
    file: Option<File>,
    /// The bytes of whole records in the part.
    len: u64,
    /// The number of the next message, counted over all the log's publishers.
    next: u64,
    /// How many of the log's messages are this publisher's.
    sent: u64,
    /// The sequence of the first of those.
    pub first_sequence: u64,
    pub has_stamps: bool,
    /// Whether the subscriber may know of this publisher, and so must be told when it leaves.
    pub is_known: bool,
    /// The length that this part may reach.
    longest: u64,
    _claim: Claim,
}

impl SpoolWriter {
    /// Continues the first log that nobody else is writing.
    pub fn open(spool: Spool, policy: QueuePolicy, publisher: u64) -> Result<Self> {
        let mut log = LogId { policy: policy.encode(), number: 0 };
        let claim = loop {
            match spool.claim(log)? {
                Some(claim) => break claim,
                None => log.number += 1,
            }
        };
        let last = spool.parts_of(log)?.pop();
        let part = last.unwrap_or(Part { log, ..Part::default() });
        let mut writer = Self {
            longest: longest_part(&spool),
            spool,
            policy,
            publisher,
            part,
            file: None,
            len: 0,
            next: part.first,
            sent: 0,
            first_sequence: 0,
            has_stamps: false,
            is_known: false,
            _claim: claim,
        };
        if last.is_some() {
            writer.find_end()?;
        }
        if writer.file.is_none() || writer.len + Header::LEN as u64 > writer.longest {
            writer.start_part()?;
        }
        Ok(writer)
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

    /// Whether a message of `len` bytes can be appended with no loss that the policy forbids.
    pub fn has_room(&mut self, len: usize) -> bool {
        if !self.policy.blocks() {
            return true;
        }
        let Ok(parts) = self.spool.parts_of(self.part.log) else { return false };
        let size =
            |&part| fs::lstat(self.spool.path_of(part)).map_or(0, |found| found.st_size as u64);
        let waiting =
            self.next.saturating_sub(parts.first().map_or(self.next, |oldest| oldest.first));
        let bytes = parts.iter().map(size).fold(len as u64, u64::saturating_add);
        let is_full = waiting >= self.policy.depth as u64
            || (waiting > 0 && bytes > self.spool.free_space().min(self.policy.bytes as u64));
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
        let needed = space_for(len);
        self.len + needed <= self.longest
            && self.file.as_ref().is_some_and(|file| {
                let reserved = fs::fallocate(file, FallocateFlags::KEEP_SIZE, self.len, needed);
                matches!(reserved, Ok(()) | Err(Errno::OPNOTSUPP))
            })
    }

    /// If the message cannot be written, the subscriber counts it as missed.
    pub fn push(&mut self, tag: u8, payload: &[u8]) {
        let has_enough =
            self.next - self.part.first >= self.policy.depth as u64 && self.len >= SHORTEST_PART;
        let end = self.len + space_for(payload.len());
        let is_long = self.len > 0 && end > self.longest.min(self.policy.bytes as u64 / 2);
        if !self.policy.blocks() && (has_enough || is_long) {
            let _ = self.start_part();
        }
        let is_written = self.append(kind::MESSAGE, tag, payload);
        self.next += 1;
        self.sent += 1;
        self.is_known = true;
        if !is_written {
            // The next part's name has the number of its first message, which shows the gap.
            let _ = self.start_part();
        }
    }

    /// Ends this publisher's part of the log with a record of the [`kind`] that says why.
    pub fn leave(mut self, kind: u8) {
        if self.is_known || kind == kind::ABORTED {
            self.append(kind, 0, &[]);
        }
    }

    fn append(&mut self, kind: u8, tag: u8, payload: &[u8]) -> bool {
        let (len, publisher, number) = (payload.len() as u64, self.publisher, self.sent);
        let (time, sequence, has_stamp) =
            (monotonic(), self.first_sequence + number, self.has_stamps);
        let header =
            Header { len, time, publisher, number, sequence, has_stamp, kind, tag }.encode();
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
        if !self.policy.blocks() {
            let parts = self.spool.parts_of(self.part.log)?;
            for older in parts.into_iter().filter(|&part| part < self.part) {
                self.spool.remove(older);
            }
        }
        let part = Part { index: self.part.index + 1, first: self.next, ..self.part };
        let (directory, path) = (&self.spool.subscriber.directory, self.spool.path_of(part));
        let file = directory.create_file(&path, OFlags::WRONLY | OFlags::APPEND);
        self.file = Some(file.doing(format_args!("create {path:?}"))?.into());
        (self.part, self.len, self.longest) = (part, 0, longest_part(&self.spool));
        Ok(())
    }
}

/// The bytes that a message needs, together with the record that may have to end the log after it.
fn space_for(len: usize) -> u64 {
    (2 * Header::LEN + len) as u64
}

/// A part takes at most a quarter of the free space, and writing past `ulimit -f` would raise
/// SIGXFSZ.
fn longest_part(spool: &Spool) -> u64 {
    let allowed = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    (spool.free_space() / 4).max(SHORTEST_PART).min(allowed)
}
