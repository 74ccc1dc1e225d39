//! What a receiver and its messages share: the fate of each job, in memory and in the file.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nearwire_sys::lease::Lease;
use nearwire_wire::queue::{DELIVERED, Header, STALLED, WANTS_DATA, WANTS_ROOM, WAS_FULL};

use super::compact::compact;
use super::jobs::{Job, Jobs, State};
use super::moves::Moves;
use super::store::Store;
use crate::error::{Error, ErrorKind, Result};
use crate::message::receipt::JobQueue;

/// The pause after a job's first failure. It doubles with each delivery, up to the next.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A job that has failed this often is no longer worth a sender's wait.
const HOPELESS: u32 = 6;

#[derive(Debug)]
pub struct Ledger {
    pub store: Store,
    /// False if no job waits for a retry and there are no gaps, so that a receive needs no lock
    /// to find that out.
    is_irregular: AtomicBool,
    book: Mutex<Book>,
}

#[derive(Debug, Default)]
struct Book {
    /// The right to change the file, which the receiver gives up when it closes.
    lease: Option<Lease>,
    jobs: Jobs,
    moves: Moves,
    /// How many messages have had neither `ack` nor `nack`.
    held: usize,
    /// When each failed job is due, with its id.
    retries: BinaryHeap<Reverse<(Instant, u64)>>,
    /// What the file has at [`DELIVERED`].
    delivered: u64,
    /// The bytes of gaps that the last compaction could not free.
    stuck_bytes: u64,
}

impl Ledger {
    pub fn new(store: Store) -> Self {
        Self { store, is_irregular: AtomicBool::new(false), book: Mutex::default() }
    }

    #[inline]
    fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The book, for a caller that has checked the file and goes on to touch it. Another thread can
    /// hold the lock for as long as the disk takes, so after a wait the file is checked again.
    #[inline]
    fn checked_book(&self) -> Result<MutexGuard<'_, Book>> {
        if let Ok(book) = self.book.try_lock()
            && !self.store.has_failed()
        {
            return Ok(book);
        }
        let book = self.book();
        self.store.check()?;
        Ok(book)
    }

    /// Starts as the queue's receiver. Gives the head, and the position before which an earlier
    /// receiver has delivered every job.
    pub fn open(&self, lease: Lease) -> Result<(u64, u64)> {
        self.store.check_now()?;
        self.store.upgrade()?;
        let (head, tail) = self.store.span()?;
        // If the mark is damaged, any record may have a count.
        let delivered = self.store.mark(DELIVERED).map_or(tail, |mark| mark.min(tail));
        self.store.set_mark(DELIVERED, delivered);
        self.store.word(STALLED).store(0, SeqCst);
        let jobs = Jobs::starting_at(head);
        let moves = Moves::inherit(&self.store, tail);
        *self.book() = Book { lease: Some(lease), jobs, moves, delivered, ..Book::default() };
        Ok((head, delivered))
    }

    pub fn close(&self) {
        self.book().lease = None;
    }

    pub fn check_nothing_held(&self) -> Result<()> {
        if self.book().held == 0 {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InUse, "messages from this end are still in use")
            .remedy("drop them first"))
    }

    /// Notes the delivery of the next job in the ring.
    #[inline]
    pub fn deliver(&self, job: Job) -> Result<()> {
        let mut book = self.checked_book()?;
        self.count(&mut book, &job)?;
        book.jobs.push(job);
        book.held += 1;
        Ok(())
    }

    /// Stores a delivery before the program sees the job, so that one that kills it counts too.
    #[inline]
    fn count(&self, book: &mut Book, job: &Job) -> Result<()> {
        self.raise_delivered(book, job.end());
        if job.deliveries > 1 {
            // A count in a record that the disk's header calls undelivered would pass for damage.
            if self.store.is_durable()? {
                self.store.flush_header()?;
            }
            self.store.replace_header(job.position, job.header, job.counted_header());
        }
        Ok(())
    }

    #[inline]
    fn raise_delivered(&self, book: &mut Book, position: u64) {
        if position > book.delivered {
            book.delivered = position;
            self.store.set_mark(DELIVERED, position);
        }
    }

    /// Passes over bytes that hold no job: gaps, or damage.
    pub fn skip(&self, start: u64, end: u64) -> Result<()> {
        let mut book = self.book();
        book.jobs.skip_to(end);
        self.store.check()?;
        self.release(&mut book, start, end)
    }

    #[inline]
    pub fn is_irregular(&self) -> bool {
        self.is_irregular.load(SeqCst)
    }

    /// How soon a failed job is to be delivered again.
    pub fn next_retry(&self) -> Option<Duration> {
        let book = self.is_irregular().then(|| self.book())?;
        let Reverse((due, _)) = book.retries.peek()?;
        Some(due.saturating_duration_since(Instant::now()))
    }

    /// Delivers a failed job again, if one is due. `read` copies it, while no other thread can move
    /// it, and gives `None` if it is damaged.
    pub fn retry<T>(
        &self,
        read: impl FnOnce(&Job) -> Result<Option<T>>,
    ) -> Result<Option<(Job, Option<T>)>> {
        let mut book = self.checked_book()?;
        let Some(mut job) = self.due_job(&mut book)? else { return Ok(None) };
        job.deliveries = job.deliveries.saturating_add(1);
        job.state = State::Held;
        let message = read(&job)?;
        if message.is_some() {
            self.count(&mut book, &job)?;
            book.jobs.get_mut(job.id).into_iter().for_each(|entry| *entry = job);
            book.held += 1;
        } else {
            self.finish(&mut book, job.id)?;
        }
        book.retries.pop();
        Ok(Some((job, message)))
    }

    /// The job at the top of the retries, if its pause is over.
    fn due_job(&self, book: &mut Book) -> Result<Option<Job>> {
        while let Some(&Reverse((due, id))) = book.retries.peek() {
            if due > Instant::now() {
                return Ok(None);
            }
            match book.jobs.get_mut(id) {
                Some(job) if !self.was_finished_elsewhere(job) => return Ok(Some(*job)),
                _ => self.finish(book, id)?,
            }
            book.retries.pop();
        }
        self.is_irregular.store(book.jobs.gap_bytes() > 0, SeqCst);
        Ok(None)
    }

    /// Whether a message from an earlier receiver has finished the job.
    fn was_finished_elsewhere(&self, job: &Job) -> bool {
        self.store.header(job.position).gap_end(job.position).is_some()
    }

    /// Has a job delivered again. `pause` gets it and [`Book::delivered`], and says when.
    fn fail(&self, id: u64, pause: impl FnOnce(&mut Job, &mut u64) -> Duration) -> Result<()> {
        let book = &mut *self.book();
        book.held -= 1;
        self.store.check()?;
        // After its receiver has closed, a job that is left alone goes to the next one.
        let Some(job) = book.jobs.get_mut(id).filter(|_| book.lease.is_some()) else {
            return Ok(());
        };
        job.state = State::Failed;
        let due = Instant::now() + pause(job, &mut book.delivered);
        book.retries.push(Reverse((due, id)));
        self.is_irregular.store(true, SeqCst);
        self.store.notify(WANTS_DATA);
        Ok(())
    }

    #[inline]
    fn finish(&self, book: &mut Book, id: u64) -> Result<()> {
        match book.jobs.remove(id) {
            Some(job) if book.lease.is_some() => self.release(book, job.position, job.end()),
            Some(job) => self.finish_after_close(&job),
            None => Ok(()),
        }
    }

    /// Stores that these bytes, which the book has forgotten, are not needed any more.
    #[inline]
    fn release(&self, book: &mut Book, start: u64, end: u64) -> Result<()> {
        let head = book.jobs.head();
        if head > start {
            book.stuck_bytes = book.stuck_bytes.min(book.jobs.gap_bytes());
            return self.move_head(head);
        }
        self.release_behind_head(book, start, end)
    }

    #[inline]
    fn move_head(&self, head: u64) -> Result<()> {
        self.store.set_head(head);
        self.store.notify(WANTS_ROOM);
        if self.store.syncs() { self.store.flush_header() } else { Ok(()) }
    }

    #[inline(never)]
    fn release_behind_head(&self, book: &mut Book, start: u64, end: u64) -> Result<()> {
        self.store.set_header(start, Header::gap(start, end));
        self.is_irregular.store(true, SeqCst);
        if book.moves.covers(start) {
            book.moves.update(&self.store, &book.jobs);
        }
        self.announce_gap(start)?;
        self.compact_if_worthwhile(book)
    }

    fn announce_gap(&self, position: u64) -> Result<()> {
        // A sender may be draining.
        self.store.notify(WANTS_ROOM);
        if self.store.syncs() { self.store.flush(position, 1) } else { Ok(()) }
    }

    /// Another receiver may be at work by now, in any process. It passes over the gap.
    #[cold]
    fn finish_after_close(&self, job: &Job) -> Result<()> {
        let store = &self.store;
        if store.head()? > job.position {
            return Ok(());
        }
        store.replace_header(job.position, job.header, Header::gap(job.position, job.end()));
        self.announce_gap(job.position)?;
        if store.head()? < job.position {
            return Ok(());
        }
        // If no receiver is there to move the head, senders would wait for this room in vain.
        if let Ok(Some(_lease)) = Lease::take(store.file(), 0) {
            let (head, tail) = store.span()?;
            store.set_head(store.skip_gaps(head, tail));
            store.notify(WANTS_ROOM);
        }
        Ok(())
    }

    fn was_full(&self) -> bool {
        self.store.flag(WAS_FULL).load(SeqCst) != 0
    }

    /// Compacts once gaps take a quarter of the ring, or sooner if a sender has found it full. Both
    /// rules keep the bytes that are copied within a small multiple of those that are freed.
    fn compact_if_worthwhile(&self, book: &mut Book) -> Result<()> {
        let gaps = book.jobs.gap_bytes();
        let new_gaps = gaps.saturating_sub(book.stuck_bytes);
        let is_wanted = new_gaps > 0 && gaps >= book.jobs.unfinished_bytes() / 8 && self.was_full();
        if !is_wanted && new_gaps < self.store.capacity() / 4 {
            return Ok(());
        }
        self.store.flag(WAS_FULL).store(0, Relaxed);
        let end = book.jobs.end();
        self.raise_delivered(book, end);
        book.jobs.sweep(|job| self.was_finished_elsewhere(job));
        book.moves.announce(&self.store, &book.jobs);
        compact(&self.store, book.jobs.as_mut_slice(), end)?;
        book.stuck_bytes = book.jobs.gap_bytes();
        self.move_head(book.jobs.head())
    }

    /// For a receiver that has nothing to deliver: makes room for a sender that has found none, or
    /// tells it that only jobs that keep failing are in its way.
    pub fn make_room(&self) -> Result<()> {
        if !self.was_full() {
            return Ok(());
        }
        let mut book = self.checked_book()?;
        self.compact_if_worthwhile(&mut book)?;
        let is_hopeless = book.jobs.oldest().is_some_and(|job| job.deliveries >= HOPELESS);
        let stalled = book.jobs.head() + book.jobs.end();
        if is_hopeless
            && book.held == 0
            && self.store.word(STALLED).swap(stalled, SeqCst) != stalled
        {
            self.store.notify(WANTS_ROOM);
        }
        Ok(())
    }
}

impl JobQueue for Ledger {
    fn ack(&self, id: u64) -> Result<()> {
        let mut book = self.book();
        book.held -= 1;
        self.store.check()?;
        self.finish(&mut book, id)
    }

    fn nack(&self, id: u64) -> Result<()> {
        self.fail(id, |job, _| {
            let doublings = job.deliveries.saturating_sub(1);
            FIRST_PAUSE.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST_PAUSE)
        })
    }

    fn put_back(&self, id: u64) -> Result<()> {
        self.fail(id, |job, delivered| {
            job.deliveries -= 1;
            if job.deliveries > 0 {
                self.store.replace_header(job.position, job.header, job.counted_header());
            } else if *delivered == job.end() {
                *delivered = job.position;
                self.store.set_mark(DELIVERED, job.position);
            }
            Duration::ZERO
        })
    }
}
