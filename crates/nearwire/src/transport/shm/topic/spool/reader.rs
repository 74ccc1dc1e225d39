//! A subscriber's end of its lanes.

use std::collections::BTreeMap;
use std::io::{BufReader, Read, Seek, SeekFrom};

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Header, LaneId, Part, Spool, kind};
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::Message;
use crate::message::alloc::zeroed;
use crate::message::limit::Limit;
use crate::message::slots::Slots;
use crate::transport::shm::topic::leftovers::Leftover;
use crate::transport::shm::topic::terms::Terms;

/// How far one lane has been read.
#[derive(Default)]
struct Cursor {
    part: Part,
    offset: u64,
    /// The number of the next message.
    next: u64,
    /// The number that the last record's publisher gives to the message after the last that was read.
    expected: u64,
    /// The messages lost that nobody has been told of.
    untold: u64,
    /// The last record.
    last: Option<Header>,
}

/// What one reading brought, besides leftovers.
#[derive(Default)]
pub struct Findings {
    pub missed: u64,
    /// The keys of the publishers that were heard.
    pub publishers: Vec<u64>,
    pub has_closed: bool,
    /// Whether more may come.
    pub has_writer: bool,
}

pub struct Reader {
    cursors: BTreeMap<LaneId, Cursor>,
    slots: Slots,
    options: Options,
}

/// One reading of one lane.
struct Reading<'a> {
    terms: Terms,
    cursor: &'a mut Cursor,
    batch: &'a mut Vec<Leftover>,
    found: &'a mut Findings,
    slots: &'a mut Slots,
    options: &'a Options,
}

impl Reader {
    pub fn new(options: &Options) -> Self {
        Self { cursors: BTreeMap::new(), slots: Slots::default(), options: *options }
    }

    /// Adds all that is new to `batch`, and removes what no publisher needs any more. What cannot
    /// be read now stays for the next call.
    pub fn read(&mut self, spool: &Spool, batch: &mut Vec<Leftover>) -> Findings {
        let mut found = Findings::default();
        let Ok(mut lanes) = spool.parts() else {
            found.has_writer = !self.cursors.is_empty();
            return found;
        };
        lanes.dedup_by_key(|part| part.lane);
        self.cursors.retain(|&lane, _| lanes.iter().any(|part| part.lane == lane));
        for Part { lane, .. } in lanes {
            let cursor = self.cursors.entry(lane).or_default();
            let (slots, options) = (&mut self.slots, &self.options);
            let terms = Terms::decode(lane.terms);
            let mut reading = Reading { terms, cursor, batch, found: &mut found, slots, options };
            let is_finished = reading.lane(spool, lane).unwrap_or_else(|error| {
                // A lack of resources may pass, and the subscriber's other calls show it too.
                if error.kind() != ErrorKind::Exhausted {
                    reading.add(Err(error));
                }
                false
            });
            if is_finished {
                self.cursors.remove(&lane);
            }
        }
        found.has_writer = !self.cursors.is_empty();
        found
    }
}

impl Reading<'_> {
    /// True if the lane had no writer, and is gone.
    fn lane(&mut self, spool: &Spool, lane: LaneId) -> Result<bool> {
        let claim = spool.claim(lane)?;
        let parts = spool.parts_of(lane)?;
        for (index, &part) in parts.iter().enumerate() {
            self.part(spool, part)?;
            // Only the last part can still grow.
            if index + 1 < parts.len() || claim.is_some() {
                spool.remove(part);
            }
        }
        self.tell_gap();
        if claim.is_some() {
            self.end_run();
        }
        Ok(claim.is_some())
    }

    fn part(&mut self, spool: &Spool, part: Part) -> Result<()> {
        if part < self.cursor.part {
            return Ok(());
        }
        let file = match spool.open(part, OFlags::RDONLY) {
            // Its writer has dropped it, and the next part's name says how much that was.
            Err(Errno::NOENT) => return Ok(()),
            file => file.doing("open the spool")?,
        };
        if part != self.cursor.part {
            self.miss(part.first.saturating_sub(self.cursor.next));
            (self.cursor.part, self.cursor.offset, self.cursor.next) = (part, 0, part.first);
        }
        let size = file.metadata().doing("examine the spool")?.len();
        let mut records = BufReader::new(file);
        records.seek(SeekFrom::Start(self.cursor.offset)).doing("read the spool")?;
        while let Some(header) = Header::read(&mut records, size.saturating_sub(self.cursor.offset))
        {
            let len = usize::try_from(header.len).unwrap_or(usize::MAX);
            let message = if len <= self.options.max_message {
                let mut payload = zeroed(len)?;
                records.read_exact(&mut payload).doing("read the spool")?;
                Ok(self.slots.adopt(header.tag, payload))
            } else {
                records.seek_relative(header.len as i64).doing("read the spool")?;
                Err(Limit::skipped(self.options, len))
            };
            self.cursor.offset += Header::LEN as u64 + header.len;
            self.record(header, message);
        }
        Ok(())
    }

    fn record(&mut self, header: Header, message: Result<Message>) {
        if self.cursor.last.is_none_or(|last| last.publisher != header.publisher) {
            // The end of the last publisher's run may be among what was dropped.
            if self.cursor.untold == 0 {
                self.end_run();
            }
            self.cursor.expected = 0;
            self.found.publishers.push(header.publisher);
        } else if self.found.publishers.is_empty() {
            self.found.publishers.push(header.publisher);
        }
        self.cursor.last = Some(header);
        self.found.has_closed |= header.kind == kind::CLOSED;
        self.tell_gap();
        if header.kind != kind::MESSAGE {
            return;
        }
        self.cursor.next += 1;
        let outcome = message.map(|mut message| {
            message.set_missed(header.number.saturating_sub(self.cursor.expected));
            self.cursor.expected = header.number + 1;
            message
        });
        self.found.missed += u64::from(outcome.is_err());
        self.add(outcome);
    }

    fn miss(&mut self, count: u64) {
        self.cursor.untold += count;
        self.found.missed += count;
    }

    fn tell_gap(&mut self) {
        let missed = std::mem::take(&mut self.cursor.untold);
        if missed > 0 && self.terms.reports_gaps() {
            self.add(Err(Error::lagged(missed)));
        }
    }

    /// Reports the last publisher's death, unless it said that it was leaving.
    fn end_run(&mut self) {
        if self.cursor.last.is_some_and(|last| matches!(last.kind, kind::MESSAGE | kind::ABORTED)) {
            self.add(Err(Error::died("the publisher")));
        }
    }

    fn add(&mut self, outcome: Result<Message>) {
        let (time, publisher) = self.cursor.last.map_or_else(
            || (nearwire_sys::clock::monotonic(), 0),
            |last| (last.time, last.publisher),
        );
        self.batch.push(Leftover { time, publisher, terms: self.terms, outcome });
    }
}
