//! Tracks each job from its delivery until it is done, in memory and in the file.
//!
//! The receiver and its messages share the tracker, since a message may be acknowledged on any
//! thread, and after its receiver has closed.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nearwire_sys::lease::Lease;
use nearwire_wire::queue::{DELIVERED, Header, STALLED, WANTS_DATA, WANTS_ROOM, WAS_FULL};

use super::compact::compact;
use super::jobs::{Job, Jobs};
use super::moves::Moves;
use super::store::Store;
use crate::error::{Error, ErrorKind, Result};
use crate::message::receipt::JobQueue;

/// The pause after a job's first failure. It doubles with each delivery, up to `LONGEST_PAUSE`.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// If a job that has failed this often keeps a sender out, the send fails instead of waiting.
const DELIVERIES_UNTIL_STALLED: u32 = 6;

#[derive(Debug)]
pub struct JobTracker {
    pub store: Store,
    /// While it is false, a receive need not take the lock to look for retries or to compact.
    has_retries_or_gaps: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The file lock that makes this the queue's one receiver. `None` after a close.
    receiver_lock: Option<Lease>,
    jobs: Jobs,
    moves: Moves,
    /// How many messages have had neither `ack` nor `nack`.
    held: usize,
    /// When each failed job is due, with its id.
    retries: BinaryHeap<Reverse<(Instant, u64)>>,
    /// What the file has at [`DELIVERED`].
    delivered: u64,
    /// The bytes of gaps that the last compaction could not free.
    unfreed_bytes: u64,
}

impl JobTracker {
    pub fn new(store: Store) -> Self {
        Self { store, has_retries_or_gaps: AtomicBool::new(false), state: Mutex::default() }
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the state, for a caller that has just checked the file and will touch its mapping.
    /// Another thread may hold the lock during a disk write, so after a wait it checks again.
    #[inline]
    fn lock_checked(&self) -> Result<MutexGuard<'_, State>> {
        if let Ok(state) = self.state.try_lock()
            && !self.store.has_failed()
        {
            return Ok(state);
        }
        let state = self.lock();
        self.store.check()?;
        Ok(state)
    }

    /// Starts as the queue's receiver. Gives the head, and the position before which an earlier
    /// receiver has delivered every job.
    pub fn open(&self, lock: Lease) -> Result<(u64, u64)> {
        self.store.check_now()?;
        self.store.upgrade()?;
        let (head, tail) = self.store.head_and_tail()?;
        // If the stored position is damaged, any record may have been delivered.
        let delivered = self.store.load_position(DELIVERED).map_or(tail, |mark| mark.min(tail));
        self.store.store_position(DELIVERED, delivered);
        self.store.word(STALLED).store(0, SeqCst);
        let jobs = Jobs::starting_at(head);
        let moves = Moves::inherit(&self.store, tail);
        *self.lock() =
            State { receiver_lock: Some(lock), jobs, moves, delivered, ..State::default() };
        Ok((head, delivered))
    }

    pub fn close(&self) {
        self.lock().receiver_lock = None;
    }

    pub fn check_nothing_held(&self) -> Result<()> {
        if self.lock().held == 0 {
            return Ok(());
        }
        Err(Error::new(ErrorKind::InUse, "messages from this end are still in use")
            .remedy("drop them first"))
    }

    /// Notes the delivery of the next job in the ring.
    #[inline]
    pub fn deliver(&self, job: Job) -> Result<()> {
        let mut state = self.lock_checked()?;
        self.record_delivery(&mut state, &job)?;
        state.jobs.push(job);
        state.held += 1;
        Ok(())
    }

    /// Stores a delivery before the program sees the job, so that it counts even if the job then
    /// crashes the program.
    #[inline]
    fn record_delivery(&self, state: &mut State, job: &Job) -> Result<()> {
        self.raise_delivered(state, job.end());
        if job.deliveries > 1 {
            // Only a record before `DELIVERED` may carry a count, and any other would be taken for
            // damaged after a power loss. So that position must reach the disk first.
            if self.store.needs_ordered_writes()? {
                self.store.flush_header()?;
            }
            self.store.replace_header(job.position, job.header, job.counted_header());
        }
        Ok(())
    }

    #[inline]
    fn raise_delivered(&self, state: &mut State, position: u64) {
        if position > state.delivered {
            state.delivered = position;
            self.store.store_position(DELIVERED, position);
        }
    }

    /// Passes over bytes that hold no job: gaps, or damage.
    pub fn skip(&self, start: u64, end: u64) -> Result<()> {
        let mut state = self.lock();
        state.jobs.end = end;
        self.store.check()?;
        self.release(&mut state, start, end)
    }

    #[inline]
    pub fn has_retries_or_gaps(&self) -> bool {
        self.has_retries_or_gaps.load(SeqCst)
    }

    /// How soon a failed job is to be delivered again.
    pub fn next_retry(&self) -> Option<Duration> {
        let state = self.has_retries_or_gaps().then(|| self.lock())?;
        let Reverse((due, _)) = state.retries.peek()?;
        Some(due.saturating_duration_since(Instant::now()))
    }

    /// Delivers a failed job again, if one is due. `read` copies it, while no other thread can move
    /// it, and gives `None` if it is damaged.
    pub fn retry<T>(
        &self,
        read: impl FnOnce(&Job) -> Result<Option<T>>,
    ) -> Result<Option<(Job, Option<T>)>> {
        let mut state = self.lock_checked()?;
        let Some(mut job) = self.due_job(&mut state)? else { return Ok(None) };
        job.deliveries = job.deliveries.saturating_add(1);
        let message = read(&job)?;
        if message.is_some() {
            self.record_delivery(&mut state, &job)?;
            if let Some(entry) = state.jobs.get_mut(job.id) {
                *entry = job;
            }
            state.held += 1;
        } else {
            self.finish(&mut state, job.id)?;
        }
        state.retries.pop();
        Ok(Some((job, message)))
    }

    /// The job at the top of the retries, if its pause is over.
    fn due_job(&self, state: &mut State) -> Result<Option<Job>> {
        while let Some(&Reverse((due, id))) = state.retries.peek() {
            if due > Instant::now() {
                return Ok(None);
            }
            match state.jobs.get_mut(id) {
                Some(job) if !self.was_finished_elsewhere(job) => return Ok(Some(*job)),
                _ => self.finish(state, id)?,
            }
            state.retries.pop();
        }
        self.has_retries_or_gaps.store(state.jobs.gap_bytes() > 0, SeqCst);
        Ok(None)
    }

    /// Whether the job has been acknowledged through a message that outlived an earlier receiver.
    fn was_finished_elsewhere(&self, job: &Job) -> bool {
        self.store.header(job.position).gap_end(job.position).is_some()
    }

    /// Schedules another delivery of a job. `pause` says how soon, and may change the job and
    /// [`State::delivered`].
    fn schedule_retry(
        &self,
        id: u64,
        pause: impl FnOnce(&mut Job, &mut u64) -> Duration,
    ) -> Result<()> {
        let state = &mut *self.lock();
        state.held -= 1;
        self.store.check()?;
        // After a close there is nothing to do: the job is in the file for the next receiver.
        let Some(job) = state.jobs.get_mut(id).filter(|_| state.receiver_lock.is_some()) else {
            return Ok(());
        };
        let due = Instant::now() + pause(job, &mut state.delivered);
        state.retries.push(Reverse((due, id)));
        self.has_retries_or_gaps.store(true, SeqCst);
        self.store.notify(WANTS_DATA);
        Ok(())
    }

    /// Takes a job out of the queue.
    #[inline]
    fn finish(&self, state: &mut State, id: u64) -> Result<()> {
        match state.jobs.remove(id) {
            Some(job) if state.receiver_lock.is_some() => {
                self.release(state, job.position, job.end())
            }
            Some(job) => self.finish_after_close(&job),
            None => Ok(()),
        }
    }

    /// Frees these bytes of the ring, whose job has been removed from `state.jobs`. The head passes
    /// them if no older job is unfinished, and otherwise they become a gap.
    #[inline]
    fn release(&self, state: &mut State, start: u64, end: u64) -> Result<()> {
        let head = state.jobs.head();
        if head > start {
            state.unfreed_bytes = state.unfreed_bytes.min(state.jobs.gap_bytes());
            return self.move_head(head);
        }
        self.leave_gap(state, start, end)
    }

    #[inline]
    fn move_head(&self, head: u64) -> Result<()> {
        self.store.set_head(head);
        self.store.notify(WANTS_ROOM);
        if self.store.syncs { self.store.flush_header() } else { Ok(()) }
    }

    #[inline(never)]
    fn leave_gap(&self, state: &mut State, start: u64, end: u64) -> Result<()> {
        self.store.set_header(start, Header::gap(start, end));
        self.has_retries_or_gaps.store(true, SeqCst);
        if state.moves.covers(start) {
            state.moves.update(&self.store, &state.jobs);
        }
        self.announce_gap(start)?;
        self.compact_if_worthwhile(state)
    }

    fn announce_gap(&self, position: u64) -> Result<()> {
        // A gap gives no room, but a sender in `drain` may be waiting for this job.
        self.store.notify(WANTS_ROOM);
        if self.store.syncs { self.store.flush(position, 1) } else { Ok(()) }
    }

    /// Finishes a job whose message has outlived its receiver. Another receiver may own the head by
    /// now, in any process, so the job is turned into a gap, which that receiver will skip.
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
        // The gap is at the head. If there is no receiver to advance that, senders would wait for
        // the room in vain, so this thread becomes the receiver for a moment.
        if let Ok(Some(_lock)) = Lease::take(&store.file, 0) {
            let (head, tail) = store.head_and_tail()?;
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
    fn compact_if_worthwhile(&self, state: &mut State) -> Result<()> {
        let gaps = state.jobs.gap_bytes();
        let new_gaps = gaps.saturating_sub(state.unfreed_bytes);
        let is_wanted = new_gaps > 0 && gaps >= state.jobs.unfinished_bytes / 8 && self.was_full();
        if !is_wanted && new_gaps < self.store.capacity / 4 {
            return Ok(());
        }
        self.store.flag(WAS_FULL).store(0, Relaxed);
        let end = state.jobs.end;
        self.raise_delivered(state, end);
        state.jobs.remove_done(|job| self.was_finished_elsewhere(job));
        state.moves.announce(&self.store, &state.jobs);
        compact(&self.store, state.jobs.as_mut_slice(), end)?;
        state.unfreed_bytes = state.jobs.gap_bytes();
        self.move_head(state.jobs.head())
    }

    /// For a receiver that has nothing to deliver: makes room for a sender that has found none, or
    /// tells it that only jobs that keep failing are in its way.
    pub fn make_room(&self) -> Result<()> {
        if !self.was_full() {
            return Ok(());
        }
        let mut state = self.lock_checked()?;
        self.compact_if_worthwhile(&mut state)?;
        let keeps_failing =
            state.jobs.oldest().is_some_and(|job| job.deliveries >= DELIVERIES_UNTIL_STALLED);
        if !keeps_failing || state.held > 0 {
            return Ok(());
        }
        // Senders compare this sum with that of the head and the tail. Both only grow, so it stops
        // counting as soon as either moves.
        let stalled_at = state.jobs.head() + state.jobs.end;
        if self.store.word(STALLED).swap(stalled_at, SeqCst) != stalled_at {
            self.store.notify(WANTS_ROOM);
        }
        Ok(())
    }
}

impl JobQueue for JobTracker {
    fn ack(&self, id: u64) -> Result<()> {
        let mut state = self.lock();
        state.held -= 1;
        self.store.check()?;
        self.finish(&mut state, id)
    }

    fn nack(&self, id: u64) -> Result<()> {
        self.schedule_retry(id, |job, _| {
            let doublings = job.deliveries.saturating_sub(1);
            FIRST_PAUSE.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST_PAUSE)
        })
    }

    fn put_back(&self, id: u64) -> Result<()> {
        self.schedule_retry(id, |job, delivered| {
            // Undoes what `record_delivery` stored.
            job.deliveries -= 1;
            if job.deliveries > 0 {
                self.store.replace_header(job.position, job.header, job.counted_header());
            } else if *delivered == job.end() {
                *delivered = job.position;
                self.store.store_position(DELIVERED, job.position);
            }
            Duration::ZERO
        })
    }
}
