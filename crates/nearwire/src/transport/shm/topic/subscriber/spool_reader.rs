//! Reads the logs in a subscriber's [`Spool`].

use std::collections::BTreeMap;
use std::io::{BufReader, Read, Seek, SeekFrom};

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::backlog::Pending;
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::Message;
use crate::message::alloc::zeroed;
use crate::message::limit::Limit;
use crate::message::peer::Source;
use crate::message::slots::Slots;
use crate::transport::shm::topic::queue_policy::QueuePolicy;
use crate::transport::shm::topic::spool::{Header, LogId, Part, Spool, kind};

/// How far one log has been read.
#[derive(Default)]
struct Cursor {
    part: Part,
    offset: u64,
    /// The number of the next message, counted over all the log's publishers.
    next: u64,
    /// The [`Header::number`] of the present publisher's next message, if none is lost before it.
    expected: u64,
    /// The messages lost that no `Lagged` has reported.
    unreported: u64,
    /// The last record.
    last: Option<Header>,
}

/// What one pass over the spool brought, besides entries for the backlog.
#[derive(Default)]
pub struct Findings {
    pub missed: u64,
    /// The keys of the publishers whose records were read.
    pub publishers: Vec<u64>,
    /// Whether one of those closed cleanly.
    pub has_closed: bool,
}

pub struct SpoolReader {
    cursors: BTreeMap<LogId, Cursor>,
    slots: Slots,
    options: Options,
}

/// One pass over one log.
struct LogPass<'a> {
    policy: QueuePolicy,
    cursor: &'a mut Cursor,
    batch: &'a mut Vec<Pending>,
    found: &'a mut Findings,
    slots: &'a mut Slots,
    options: &'a Options,
}

impl SpoolReader {
    pub fn new(options: &Options) -> Self {
        Self { cursors: BTreeMap::new(), slots: Slots::default(), options: *options }
    }

    /// Whether a log had a writer at the last pass, so that more may come.
    pub fn has_writer(&self) -> bool {
        !self.cursors.is_empty()
    }

    /// Adds all that is new to `batch`, and removes what no publisher needs any more. What cannot
    /// be read now stays for the next call.
    pub fn read(&mut self, spool: &Spool, batch: &mut Vec<Pending>) -> Findings {
        let mut found = Findings::default();
        let Ok(mut logs) = spool.parts() else { return found };
        logs.dedup_by_key(|part| part.log);
        self.cursors.retain(|&log, _| logs.iter().any(|part| part.log == log));
        for Part { log, .. } in logs {
            let cursor = self.cursors.entry(log).or_default();
            let (slots, options) = (&mut self.slots, &self.options);
            let policy = QueuePolicy::decode(log.policy);
            let mut pass = LogPass { policy, cursor, batch, found: &mut found, slots, options };
            let is_finished = pass.read_log(spool, log).unwrap_or_else(|error| {
                // A lack of resources may pass, and the subscriber's other calls show it too.
                if error.kind() != ErrorKind::Exhausted {
                    pass.add(Err(error));
                }
                false
            });
            if is_finished {
                self.cursors.remove(&log);
            }
        }
        found
    }
}

impl LogPass<'_> {
    /// True if the log had no writer, and has been removed.
    fn read_log(&mut self, spool: &Spool, log: LogId) -> Result<bool> {
        // Getting the claim shows that the log has no writer, and keeps a new one out meanwhile.
        let claim = spool.claim(log)?;
        let parts = spool.parts_of(log)?;
        for (index, &part) in parts.iter().enumerate() {
            self.read_part(spool, part)?;
            // Only the last part can still grow.
            if index + 1 < parts.len() || claim.is_some() {
                spool.remove(part);
            }
        }
        self.report_gap();
        if claim.is_some() {
            self.report_death();
        }
        Ok(claim.is_some())
    }

    fn read_part(&mut self, spool: &Spool, part: Part) -> Result<()> {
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
        let writers = spool.subscriber.directory.writers();
        let writers = Source { trusts_all: self.options.trust, ..writers };
        let mut records = BufReader::new(file);
        records.seek(SeekFrom::Start(self.cursor.offset)).doing("read the spool")?;
        while let Some(header) = Header::read(&mut records, size.saturating_sub(self.cursor.offset))
        {
            let len = usize::try_from(header.len).unwrap_or(usize::MAX);
            let message = if len <= self.options.max_message {
                let mut payload = zeroed(len)?;
                records.read_exact(&mut payload).doing("read the spool")?;
                let mut message = self.slots.adopt(header.tag, payload);
                let source = Source { id: header.publisher.max(1), ..writers };
                message.set_source((source, header.sequence));
                if header.has_stamp {
                    message.take_stamp();
                }
                Ok(message)
            } else {
                records.seek_relative(header.len as i64).doing("read the spool")?;
                Err(Limit::skipped(self.options, len))
            };
            self.cursor.offset += Header::LEN as u64 + header.len;
            self.add_record(header, message);
        }
        Ok(())
    }

    fn add_record(&mut self, header: Header, message: Result<Message>) {
        if self.cursor.last.is_none_or(|last| last.publisher != header.publisher) {
            // After a gap, the last publisher's close may be among what was dropped.
            if self.cursor.unreported == 0 {
                self.report_death();
            }
            self.cursor.expected = 0;
            self.found.publishers.push(header.publisher);
        } else if self.found.publishers.is_empty() {
            self.found.publishers.push(header.publisher);
        }
        self.cursor.last = Some(header);
        self.found.has_closed |= header.kind == kind::CLOSED;
        self.report_gap();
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
        self.cursor.unreported += count;
        self.found.missed += count;
    }

    fn report_gap(&mut self) {
        let missed = std::mem::take(&mut self.cursor.unreported);
        if missed > 0 && self.policy.reports_gaps() {
            self.add(Err(Error::lagged(missed)));
        }
    }

    /// Reports the last publisher's death, unless it said that it was leaving.
    fn report_death(&mut self) {
        if self.cursor.last.is_some_and(|last| matches!(last.kind, kind::MESSAGE | kind::ABORTED)) {
            self.add(Err(Error::died("the publisher")));
        }
    }

    fn add(&mut self, outcome: Result<Message>) {
        let last = self.cursor.last;
        let time = last.map_or_else(nearwire_sys::clock::monotonic, |last| last.time);
        let publisher = last.map_or(0, |last| last.publisher);
        self.batch.push(Pending { time, publisher, policy: self.policy, outcome });
    }
}
