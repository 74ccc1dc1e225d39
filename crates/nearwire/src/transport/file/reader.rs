//! The receiver of a queue file.

use std::sync::Arc;

use nearwire_sys::lease::{HANDOVER, Lease};
use nearwire_wire::queue::{self, Checksum, Header, RECORD_HEADER, WANTS_DATA};
use nearwire_wire::units::format_count;

use super::jobs::{Job, State};
use super::ledger::Ledger;
use super::store::Store;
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
    ledger: Arc<Ledger>,
    cursor: Cursor,
    wait_policy: WaitPolicy,
    /// Whether `Corrupt` has been reported for the file as a whole.
    is_ruined: bool,
}

/// How far the ring has been read.
struct Cursor {
    /// The position of the next record.
    next: u64,
    /// The tail when last seen.
    tail: u64,
    /// The position before which an earlier receiver has delivered every job.
    inherited: u64,
    /// Whether the last delivery was a retry. Retries and new jobs take turns, so neither starves.
    has_retried: bool,
    limit: Limit,
    slots: Slots,
}

/// What a receive finds.
enum Found {
    Message(Message),
    /// Damage, which has been passed over.
    Damage(Error),
}

impl Reader {
    pub fn new(store: Store, options: &Options) -> Result<Self> {
        let remedy = "it stays in the queue; raise ?max_message here";
        let cursor = Cursor {
            next: 0,
            tail: 0,
            inherited: 0,
            has_retried: false,
            limit: Limit { bytes: options.max_message, remedy },
            slots: Slots::default(),
        };
        let (ledger, wait_policy) = (Arc::new(Ledger::new(store)), WaitPolicy::new(options.wait));
        let mut reader = Self { ledger, cursor, wait_policy, is_ruined: false };
        reader.arrive().map(|()| reader)
    }

    /// A program may go on after `Corrupt`, so a fault that will not pass has that kind only once.
    #[cold]
    fn lasting(&mut self, error: Error) -> Error {
        if error.kind() != ErrorKind::Corrupt || !std::mem::replace(&mut self.is_ruined, true) {
            return error;
        }
        Error::new(ErrorKind::NotFound, error.cause().to_owned()).remedy("open the address again")
    }
}

impl Cursor {
    #[inline]
    fn look(&mut self, ledger: &Arc<Ledger>) -> Result<Option<Found>> {
        if ledger.is_irregular() {
            return self.look_with_retries(ledger);
        }
        match self.next_job(ledger)? {
            // The jobs in a file that has lost its name are still delivered, as nobody else can.
            None => ledger.store.check_name().map(|()| None),
            found => Ok(found),
        }
    }

    #[inline(never)]
    fn look_with_retries(&mut self, ledger: &Arc<Ledger>) -> Result<Option<Found>> {
        let order = match std::mem::take(&mut self.has_retried) {
            true => [Self::next_job, Self::failed_job],
            false => [Self::failed_job, Self::next_job],
        };
        for take in order {
            if let Some(found) = take(self, ledger)? {
                return Ok(Some(found));
            }
        }
        ledger.make_room()?;
        ledger.store.check_name().map(|()| None)
    }

    fn failed_job(&mut self, ledger: &Arc<Ledger>) -> Result<Option<Found>> {
        let store = &ledger.store;
        let retried = ledger.retry(|job| {
            let (message, sum) = self.copy(store, job.position, job.header.len)?;
            Ok((sum == job.header.sum).then_some(message))
        })?;
        self.has_retried = retried.is_some();
        Ok(retried.map(|(job, message)| match message {
            Some(message) => with_receipt(message, ledger, &job),
            None => damage(store, job.position, job.end()),
        }))
    }

    #[inline]
    fn next_job(&mut self, ledger: &Arc<Ledger>) -> Result<Option<Found>> {
        let store = &ledger.store;
        loop {
            if self.next == self.tail {
                self.tail = store.tail()?;
            }
            if self.next == self.tail {
                return Ok(None);
            }
            let header = store.header(self.next);
            match header.gap_end(self.next).filter(|&end| end <= self.tail) {
                Some(end) => self.skip_to(ledger, store.skip_gaps(end, self.tail))?,
                None => return self.take(ledger, header).map(Some),
            }
        }
    }

    fn skip_to(&mut self, ledger: &Ledger, end: u64) -> Result<()> {
        let start = std::mem::replace(&mut self.next, end);
        ledger.skip(start, end)
    }

    /// Delivers the next record, which starts with `stored`.
    #[inline]
    fn take(&mut self, ledger: &Arc<Ledger>, stored: Header) -> Result<Found> {
        let (store, position) = (&ledger.store, self.next);
        if stored.footprint() > (self.tail - position).min(store.capacity()) {
            return self.skip_damage(ledger);
        }
        if stored.len as usize > self.limit.bytes {
            return self.refuse(ledger, stored);
        }
        let (message, sum) = self.copy(store, position, stored.len)?;
        // The next record, guessed to be as long, is fetched while the program works on this one.
        #[cfg(target_arch = "x86_64")]
        {
            let next = position + stored.footprint();
            store.prefetch(next..self.tail.min(next + stored.footprint().min(2048)));
        }
        let Some(earlier) = self.earlier_deliveries(stored, sum) else {
            return self.skip_damage(ledger);
        };
        let header = Header { sum, ..stored };
        let job =
            Job { id: position, position, header, deliveries: earlier + 1, state: State::Held };
        ledger.deliver(job)?;
        self.next = job.end();
        Ok(with_receipt(message, ledger, &job))
    }

    /// How often the next record, whose checksum is `sum`, has been delivered. `None` if it is damaged.
    #[inline]
    fn earlier_deliveries(&self, stored: Header, sum: u32) -> Option<u32> {
        if self.next < self.inherited {
            stored.repeats(sum).map(|repeats| u32::from(repeats) + 1)
        } else {
            (stored.sum == sum).then_some(0)
        }
    }

    /// Copies a record, and gives the checksum of the copy, so nothing can change after the check.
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

    /// Leaves a record that is over this receiver's limit in the queue, unless its length is damaged.
    #[cold]
    fn refuse(&mut self, ledger: &Ledger, stored: Header) -> Result<Found> {
        let (store, len) = (&ledger.store, u64::from(stored.len));
        let mut sum = Checksum::new(self.next, stored.len, read_tag(store, self.next));
        store.scan(self.next + RECORD_HEADER as u64, len, |_, bytes| sum.update(bytes))?;
        match self.earlier_deliveries(stored, sum.finish()) {
            Some(_) => Err(self.limit.error(len)),
            None => self.skip_damage(ledger),
        }
    }

    #[cold]
    fn skip_damage(&mut self, ledger: &Ledger) -> Result<Found> {
        let (store, start) = (&ledger.store, self.next);
        // What looks like damage may be another queue that was copied over this one.
        store.check_now()?;
        let read = |position, bytes: &mut [u8]| store.check().map(|()| store.read(position, bytes));
        let end = queue::next_record(start..self.tail, self.inherited, read)?;
        // Even if storing that fails, the cursor has moved on, so the loss must be reported now.
        let _ = self.skip_to(ledger, end);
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
fn with_receipt(mut message: Message, ledger: &Arc<Ledger>, job: &Job) -> Found {
    message.set_receipt(Receipt::new(Arc::<Ledger>::clone(ledger), job.id, job.deliveries));
    Found::Message(message)
}

fn damage(store: &Store, start: u64, end: u64) -> Found {
    let (offset, len) = (store.offset(start), format_count(end - start));
    let cause = format!("the queue's record at byte {offset} is damaged; {len} bytes were skipped");
    let remedy = "the jobs in them are lost; receive again for the later ones";
    Found::Damage(Error::new(ErrorKind::Corrupt, cause).remedy(remedy))
}

impl Incoming for Reader {
    fn next(&mut self, deadline: &mut Deadline) -> Result<Event> {
        let (ledger, cursor) = (&self.ledger, &mut self.cursor);
        let (timer, look) = (|| ledger.next_retry(), || cursor.look(ledger));
        match ledger.store.wait(WANTS_DATA, &mut self.wait_policy, deadline, timer, look) {
            Ok(Some(Found::Message(message))) => Ok(Event::Message(message)),
            Ok(Some(Found::Damage(error))) => Err(error),
            Ok(None) => Err(Error::of(ErrorKind::TimedOut)),
            Err(error) => Err(self.lasting(error)),
        }
    }

    fn close(&mut self) -> Result<()> {
        self.ledger.close();
        Ok(())
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        Some(AbortFlag::on(self.ledger.store.file()))
    }

    fn depart(&mut self) -> Result<()> {
        self.ledger.check_nothing_held()?;
        self.close()
    }

    fn arrive(&mut self) -> Result<()> {
        let file = self.ledger.store.file();
        let lease = retry(&mut Deadline::In(HANDOVER), || Ok(Lease::take(file, 0)?))?;
        let lease =
            lease.ok_or_else(|| Error::new(ErrorKind::InUse, "the queue has a live receiver"))?;
        let (head, inherited) = self.ledger.open(lease)?;
        (self.cursor.next, self.cursor.tail, self.cursor.inherited) = (head, head, inherited);
        Ok(())
    }
}

impl Pollable for Reader {
    /// A file gives no notice that a descriptor could report, so the waiter looks again soon.
    fn arm(&mut self) -> Option<Wakeup<'_>> {
        Some(Wakeup::timed(Wakeup::RETRY))
    }
}
