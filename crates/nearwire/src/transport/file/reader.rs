//! The receiver of a queue file.

use std::sync::Arc;

use nearwire_sys::lease::{HANDOVER, Lease};
use nearwire_wire::queue::{self, Checksum, Header, RECORD_HEADER, WANTS_DATA};
use nearwire_wire::units::format_count;

use super::jobs::Job;
use super::store::Store;
use super::tracker::JobTracker;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::message::Message;
use crate::message::limit::Limit;
use crate::message::receipt::Receipt;
use crate::message::slots::Slots;
use crate::transport::abort_flag::AbortFlag;
use crate::transport::{Event, Incoming};
use crate::wait::deadline::Deadline;
use crate::wait::retry::retry;
use crate::wait::spin::WaitPolicy;
use crate::wait::wakeup::Wakeup;
use crate::wait::watched::Pollable;

pub struct Reader {
    pub tracker: Arc<JobTracker>,
    cursor: Cursor,
    wait_policy: WaitPolicy,
    /// Whether `Corrupt` has been reported for the file as a whole.
    has_reported_corrupt: bool,
}

/// How far the ring has been read.
#[derive(Default)]
struct Cursor {
    /// The position of the next record.
    next: u64,
    /// The tail when last seen.
    tail: u64,
    /// The position before which an earlier receiver has delivered every job.
    delivered_before: u64,
    /// Whether the last delivery was a retry. Retries and new jobs take turns, so neither starves.
    has_retried: bool,
    max_message: usize,
    slots: Slots,
}

/// What a receive finds: a message, or the error for damage that it has passed over.
type Found = Result<Message>;

impl Reader {
    pub fn new(store: Store, options: &Options) -> Result<Self> {
        let cursor = Cursor { max_message: options.max_message, ..Cursor::default() };
        let tracker = Arc::new(JobTracker::new(store));
        let wait_policy = WaitPolicy::new(options.wait);
        let mut reader = Self { tracker, cursor, wait_policy, has_reported_corrupt: false };
        reader.arrive().map(|()| reader)
    }

    /// A program may receive again after `Corrupt`, as it should after one damaged record. Damage to
    /// the whole file would keep it in that loop, so from the second time on that is `NotFound`.
    #[cold]
    fn corrupt_only_once(&mut self, error: Error) -> Error {
        if error.kind() != ErrorKind::Corrupt {
            return error;
        }
        if !std::mem::replace(&mut self.has_reported_corrupt, true) {
            return error;
        }
        Error::new(ErrorKind::NotFound, error.cause().to_owned()).remedy("open the address again")
    }
}

impl Cursor {
    #[inline]
    fn poll(&mut self, tracker: &Arc<JobTracker>) -> Result<Option<Found>> {
        if tracker.has_retries_or_gaps() {
            return self.poll_with_retries(tracker);
        }
        match self.next_job(tracker)? {
            // A lost name is reported only after the last job, since no other receiver can get them.
            None => tracker.store.check_name().map(|()| None),
            found => Ok(found),
        }
    }

    #[inline(never)]
    fn poll_with_retries(&mut self, tracker: &Arc<JobTracker>) -> Result<Option<Found>> {
        let order = match std::mem::take(&mut self.has_retried) {
            true => [Self::next_job, Self::failed_job],
            false => [Self::failed_job, Self::next_job],
        };
        for take in order {
            if let Some(found) = take(self, tracker)? {
                return Ok(Some(found));
            }
        }
        tracker.make_room()?;
        tracker.store.check_name().map(|()| None)
    }

    fn failed_job(&mut self, tracker: &Arc<JobTracker>) -> Result<Option<Found>> {
        let store = &tracker.store;
        let retried = tracker.retry(|job| {
            let (message, sum) = self.copy(store, job.position, job.header.len)?;
            Ok((sum == job.header.sum).then_some(message))
        })?;
        self.has_retried = retried.is_some();
        Ok(retried.map(|(job, message)| match message {
            Some(message) => with_receipt(message, tracker, &job),
            None => damage(store, job.position, job.end()),
        }))
    }

    #[inline]
    fn next_job(&mut self, tracker: &Arc<JobTracker>) -> Result<Option<Found>> {
        let store = &tracker.store;
        loop {
            if self.next == self.tail {
                self.tail = store.tail()?;
            }
            if self.next == self.tail {
                return Ok(None);
            }
            let header = store.header(self.next);
            match header.gap_end(self.next).filter(|&end| end <= self.tail) {
                Some(end) => self.skip_to(tracker, store.skip_gaps(end, self.tail))?,
                None => return self.take(tracker, header).map(Some),
            }
        }
    }

    fn skip_to(&mut self, tracker: &JobTracker, end: u64) -> Result<()> {
        let start = std::mem::replace(&mut self.next, end);
        tracker.skip(start, end)
    }

    /// Delivers the next record, which starts with `stored`.
    #[inline]
    fn take(&mut self, tracker: &Arc<JobTracker>, stored: Header) -> Result<Found> {
        let (store, position) = (&tracker.store, self.next);
        if stored.footprint() > (self.tail - position).min(store.capacity) {
            return self.skip_damage(tracker);
        }
        if stored.len as usize > self.max_message {
            return self.refuse(tracker, stored);
        }
        let (message, sum) = self.copy(store, position, stored.len)?;
        // Prefetches the next record while the program works on this one, guessing the same length.
        #[cfg(target_arch = "x86_64")]
        {
            let next = position + stored.footprint();
            store.prefetch(next..self.tail.min(next + stored.footprint().min(2048)));
        }
        let Some(earlier) = self.earlier_deliveries(stored, sum) else {
            return self.skip_damage(tracker);
        };
        let header = Header { sum, ..stored };
        let job = Job { id: position, position, header, deliveries: earlier + 1, is_done: false };
        tracker.deliver(job)?;
        self.next = job.end();
        Ok(with_receipt(message, tracker, &job))
    }

    /// How often the next record has been delivered, given the checksum of its bytes. `None` if it
    /// is damaged.
    #[inline]
    fn earlier_deliveries(&self, stored: Header, sum: u32) -> Option<u32> {
        if self.next < self.delivered_before {
            stored.repeats(sum).map(|repeats| u32::from(repeats) + 1)
        } else {
            (stored.sum == sum).then_some(0)
        }
    }

    /// Copies a record, and gives its checksum. That is taken from the copy, which no other process
    /// can change after it has been checked.
    #[inline]
    fn copy(&mut self, store: &Store, position: u64, len: u32) -> Result<(Message, u32)> {
        let tag = read_tag(store, position);
        let payload = position + RECORD_HEADER as u64;
        let mut sum = Checksum::new(position, len, tag);
        let mut copied = Ok(());
        let message = self.slots.write(tag, len as usize, |bytes| {
            copied = store.read_in_pieces(payload, bytes, |piece| sum.update(piece));
        })?;
        copied.map(|()| (message, sum.finish()))
    }

    /// For a record over this receiver's limit: fails with `TooLarge` and leaves it in the queue,
    /// unless its checksum shows that the length is damaged.
    #[cold]
    fn refuse(&mut self, tracker: &JobTracker, stored: Header) -> Result<Found> {
        let (store, len) = (&tracker.store, u64::from(stored.len));
        let mut sum = Checksum::new(self.next, stored.len, read_tag(store, self.next));
        store.scan(self.next + RECORD_HEADER as u64, len, |_, bytes| sum.update(bytes))?;
        let remedy = "it stays in the queue; raise ?max_message here";
        match self.earlier_deliveries(stored, sum.finish()) {
            Some(_) => Err(Limit { bytes: self.max_message, remedy }.error(len)),
            None => self.skip_damage(tracker),
        }
    }

    #[cold]
    fn skip_damage(&mut self, tracker: &JobTracker) -> Result<Found> {
        let (store, start) = (&tracker.store, self.next);
        // What looks like damage may be another queue that was copied over this one.
        store.check_now()?;
        let read = |position, bytes: &mut [u8]| store.check().map(|()| store.read(position, bytes));
        let end = queue::next_record(start..self.tail, self.delivered_before, read)?;
        // The cursor moves on even if the skip cannot be stored, so the loss is reported either way.
        let _ = self.skip_to(tracker, end);
        Ok(damage(store, start, end))
    }
}

#[inline]
fn read_tag(store: &Store, position: u64) -> u8 {
    let mut tag = [0];
    store.read(position + size_of::<Header>() as u64, &mut tag);
    tag[0]
}

#[inline]
fn with_receipt(mut message: Message, tracker: &Arc<JobTracker>, job: &Job) -> Found {
    message.set_receipt(Receipt::new(Arc::<JobTracker>::clone(tracker), job.id, job.deliveries));
    message.set_source((tracker.store.opened_as.writers(), 0));
    Ok(message)
}

fn damage(store: &Store, start: u64, end: u64) -> Found {
    let (offset, len) = (store.offset(start), format_count(end - start));
    let cause = format!("the queue's record at byte {offset} is damaged; {len} bytes were skipped");
    let remedy = "the jobs in them are lost; receive again for the later ones";
    Err(Error::new(ErrorKind::Corrupt, cause).remedy(remedy))
}

impl Incoming for Reader {
    fn next(&mut self, deadline: &mut Deadline) -> Result<Event> {
        let (tracker, cursor) = (&self.tracker, &mut self.cursor);
        let (timer, poll) = (|| tracker.next_retry(), || cursor.poll(tracker));
        match tracker.store.wait(WANTS_DATA, &mut self.wait_policy, deadline, timer, poll) {
            Ok(Some(found)) => found.map(Event::Message),
            Ok(None) => Err(Error::of(ErrorKind::TimedOut)),
            Err(error) => Err(self.corrupt_only_once(error)),
        }
    }

    fn close(&mut self) -> Result<()> {
        self.tracker.close();
        Ok(())
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        Some(AbortFlag::on(&self.tracker.store.file))
    }

    fn depart(&mut self) -> Result<()> {
        self.tracker.check_nothing_held()?;
        self.close()
    }

    fn arrive(&mut self) -> Result<()> {
        let file = &self.tracker.store.file;
        // A receiver that is just closing or dying gets a moment to release the lock.
        let lock = retry(&mut Deadline::In(HANDOVER), || Ok(Lease::take(file, 0)?))?;
        let lock =
            lock.ok_or_else(|| Error::new(ErrorKind::InUse, "the queue has a live receiver"))?;
        let (head, delivered_before) = self.tracker.open(lock)?;
        self.cursor.next = head;
        self.cursor.tail = head;
        self.cursor.delivered_before = delivered_before;
        Ok(())
    }
}

impl Pollable for Reader {
    /// A file gives no notice that a descriptor could report, so the waiter looks again soon.
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        Some(Wakeup::timed(Wakeup::RETRY))
    }
}
