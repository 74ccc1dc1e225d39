//! A sender to a queue file.
//!
//! Senders append one at a time, under a write lock: a word of the file with its holder's id. Each
//! sender also has a kernel lock on the byte that its id names, which shows that it is alive.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use nearwire_sys::lease::{self, Lease};
use nearwire_wire::queue::{
    self, Checksum, DONE_FROM, Header, MOVED, RECORD_HEADER, STALLED, WANTS_DATA, WANTS_ROOM,
    WAS_FULL, WRITER,
};

use super::store::{PIECE, Store, unusable};
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::Outgoing;
use crate::transport::abort_flag::AbortFlag;
use crate::wait::deadline::Deadline;
use crate::wait::retry::Backoff;
use crate::wait::spin::WaitPolicy;

/// How many attempts to take the write lock come between checks that its holder is alive.
const SPINS: u32 = 200;
/// Even a `try_send` waits this long for the write lock, since contention is not a full queue.
const LEAST_LOCK_WAIT: Duration = Duration::from_millis(50);

pub struct Writer {
    pub store: Store,
    id: SenderId,
    /// The head when last seen. If the queue holds jobs sent with `?sync`, the disk has it too.
    head: u64,
    /// The position before which this sender knows every record to be on the disk.
    flushed: u64,
    /// Where this sender's jobs were put, from the first that it does not know to be done.
    pending: Range<u64>,
    /// Whether a call has said that the file is gone.
    has_reported_loss: bool,
    /// Holds a piece of a payload on its way to the ring.
    buffer: Box<[u8]>,
    wait_policy: WaitPolicy,
}

struct SenderId {
    number: u64,
    _proof_of_life: Lease,
}

impl SenderId {
    fn new(store: &Store) -> Result<Self> {
        loop {
            // Byte 0 is the receiver's.
            let number = nearwire_sys::random() % lease::BYTES + 1;
            if let Some(lock) = Lease::take(&store.file, number)? {
                return Ok(Self { number, _proof_of_life: lock });
            }
            // No sender locks the byte past the last id, so a lock there covers the whole file.
            if lease::is_held(&store.file, lease::BYTES + 1)? {
                return Err(Error::new(ErrorKind::InUse, "another program has locked the file"));
            }
        }
    }
}

impl Writer {
    pub fn new(store: Store, options: &Options) -> Result<Self> {
        Ok(Self {
            id: SenderId::new(&store)?,
            store,
            head: 0,
            flushed: 0,
            pending: 0..0,
            has_reported_loss: false,
            buffer: vec![0; PIECE].into(),
            wait_policy: WaitPolicy::new(options.wait),
        })
    }

    /// A dead holder's lock is simply taken over. Its record is either whole and before the tail,
    /// or past the tail, where it is overwritten.
    fn take_write_lock(&self, deadline: &mut Deadline) -> Result<()> {
        let lock = self.store.word(WRITER);
        let mut backoff = Backoff::new();
        let mut least_wait = Deadline::In(LEAST_LOCK_WAIT);
        let mut expected = 0;
        for attempt in 1u32.. {
            let Err(holder) = lock.compare_exchange(expected, self.id.number, Acquire, Relaxed)
            else {
                break;
            };
            expected = 0;
            if !attempt.is_multiple_of(SPINS) {
                std::hint::spin_loop();
            } else if (1..=lease::BYTES).contains(&holder)
                && lease::is_held(&self.store.file, holder)?
            {
                let pause = backoff.next(deadline).or_else(|| backoff.next(&mut least_wait));
                std::thread::sleep(pause.ok_or_else(|| deadline.no_room())?);
                self.store.check()?;
            } else {
                expected = holder;
            }
        }
        Ok(())
    }

    /// Appends a record. If there is no room, it gives the position that the head must reach.
    fn append(&mut self, tag: u8, payload: &[u8]) -> Result<Option<u64>> {
        let (tail, durable_until) = (self.store.tail()?, self.store.durable_until());
        let end = tail + queue::footprint(payload.len());
        let needed_head = end.saturating_sub(self.store.capacity);
        if self.head < needed_head.max(durable_until) {
            self.follow_head(tail, needed_head, durable_until)?;
        }
        if self.head < needed_head {
            return Ok(Some(needed_head));
        }
        self.write_record(tail, tag, payload)?;
        let store = &self.store;
        // The kernel may write the tail to the disk at any moment. While a job that was sent with
        // `?sync` is in the queue, every sender sees to it that all the records get there first.
        if store.syncs || self.head < durable_until {
            let start = self.flushed.max(self.head);
            store.flush(start, end - start)?;
            self.flushed = end;
        }
        if store.syncs {
            store.raise_durable_until(end);
        }
        store.set_tail(end);
        store.notify(WANTS_DATA);
        let first = if self.pending.is_empty() { tail } else { self.pending.start };
        self.pending = first..end;
        Ok(None)
    }

    /// Updates `self.head`, which can cost a disk write. So it does that only if the head has passed
    /// `needed_head`, or has passed `durable_until`, after which a sender without `?sync` can stop
    /// waiting for the disk.
    fn follow_head(&mut self, tail: u64, needed_head: u64, durable_until: u64) -> Result<()> {
        let store = &self.store;
        let head = store.head()?;
        if head > tail || tail - head > store.capacity {
            return Err(unusable(queue::Error::Header));
        }
        let is_passed = |position| self.head < position && position <= head;
        if !is_passed(needed_head) && (store.syncs || !is_passed(durable_until)) {
            return Ok(());
        }
        // After a power loss, an older head on the disk would point at bytes that this sender is
        // about to overwrite.
        if store.syncs || self.head < durable_until {
            store.flush_header()?;
        }
        self.head = head;
        Ok(())
    }

    /// Another thread of a C or Python program may be changing `payload`. So each byte is read
    /// once, into a buffer, and both the checksum and the ring get it from there.
    fn write_record(&mut self, position: u64, tag: u8, payload: &[u8]) -> Result<()> {
        let len = payload.len() as u32;
        let mut sum = Checksum::new(position, len, tag);
        let mut next = position + RECORD_HEADER as u64;
        for piece in payload.chunks(PIECE) {
            let copy = &mut self.buffer[..piece.len()];
            copy.copy_from_slice(piece);
            // The compiler takes `payload` to be constant, and might otherwise read it twice.
            let copy = std::hint::black_box(copy);
            self.store.write(next, copy);
            sum.update(copy);
            next += piece.len() as u64;
            if piece.len() == PIECE {
                self.store.check()?;
            }
        }
        let mut start = [tag; RECORD_HEADER];
        start[..8].copy_from_slice(&Header { len, sum: sum.finish() }.to_bytes());
        self.store.write(position, &start);
        Ok(())
    }

    fn put(&mut self, tag: u8, payload: &[u8], deadline: &mut Deadline) -> Result<()> {
        loop {
            self.store.check()?;
            self.store.check_name()?;
            self.take_write_lock(deadline)?;
            let appended = self.append(tag, payload);
            // After a failed check, even unlocking could raise SIGBUS or damage another queue.
            if !self.store.has_failed() {
                self.store.word(WRITER).store(0, Release);
            }
            match appended? {
                None if self.store.syncs => return self.store.flush_header(),
                None => return Ok(()),
                Some(head) => self.wait_for_head(head, deadline)?,
            }
        }
    }

    fn wait_for_head(&mut self, needed: u64, deadline: &mut Deadline) -> Result<()> {
        let store = &self.store;
        let look = || {
            let head = store.head()?;
            if head >= needed {
                return Ok(Some(()));
            }
            store.check_name()?;
            ask_for_room(store, head).map(|()| None)
        };
        let reached = store.wait(WANTS_ROOM, &mut self.wait_policy, deadline, || None, look)?;
        reached.ok_or_else(|| deadline.no_room())
    }

    fn wait_until_done(&mut self, deadline: &mut Deadline) -> Result<()> {
        let (store, pending) = (&self.store, &mut self.pending);
        store.check_now()?;
        let look = || is_done(store, pending).map(|is_done| is_done.then_some(()));
        let done = store.wait(WANTS_ROOM, &mut self.wait_policy, deadline, || None, look)?;
        done.ok_or(Error::of(ErrorKind::TimedOut))
    }

    /// Remembers an error that says that the file is gone, so that a close does not repeat it.
    #[inline]
    fn note_loss(&mut self, result: Result<()>) -> Result<()> {
        result.inspect_err(|error| {
            self.has_reported_loss |=
                matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt);
        })
    }
}

/// Asks the receiver to compact the queue. It fails if the receiver has found that only jobs that
/// keep failing are in the way.
fn ask_for_room(store: &Store, head: u64) -> Result<()> {
    if store.flag(WAS_FULL).load(SeqCst) == 0 {
        store.flag(WAS_FULL).store(1, SeqCst);
        store.notify(WANTS_DATA);
    }
    // Head and tail only grow, so their sum is the same only while both are.
    let stalled = store.word(STALLED).load(SeqCst);
    if stalled == 0 || stalled != head + store.tail()? {
        return Ok(());
    }
    let cause = "the queue has no room, because of jobs that keep failing";
    let remedy = "mend the receiver, or have it put aside a job with many deliveries; then retry";
    Err(Error::new(ErrorKind::Exhausted, cause).remedy(remedy))
}

/// Drops what is done from the start of a sender's `pending` jobs, and says whether all are. It
/// fails if some are not, and the file has lost its name.
fn is_done(store: &Store, pending: &mut Range<u64>) -> Result<bool> {
    let moved = || store.load_position(MOVED).unwrap_or(0);
    // The receiver stores `DONE_FROM` before `MOVED`. Reading them in the other order never pairs
    // a new `MOVED` with an old `DONE_FROM`, which would count unfinished jobs as done.
    let done_until = moved();
    if store.load_position(DONE_FROM).is_some_and(|done_from| done_from <= pending.start) {
        pending.start = pending.start.max(done_until);
    }
    let (head, tail) = store.head_and_tail()?;
    let start = pending.start.max(head);
    let unfinished = store.skip_gaps(start, tail);
    // A job that has moved also leaves a gap, or is passed by the head. So those show that jobs are
    // done only if no job from `start` on can have moved.
    if moved() <= start {
        pending.start = unfinished;
    }
    if pending.is_empty() { Ok(true) } else { store.check_name().map(|()| false) }
}

impl Outgoing for Writer {
    fn limit(&self) -> Option<Limit> {
        let remedy = "split it, or start a new queue with a larger ?capacity";
        Some(Limit { bytes: queue::longest(self.store.capacity), remedy })
    }

    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        _: &[BorrowedFd<'_>],
        mut deadline: Deadline,
    ) -> Result<()> {
        let sent = self.put(tag, payload, &mut deadline);
        self.note_loss(sent)
    }

    fn drain(&mut self, mut deadline: Deadline) -> Result<()> {
        let drained = self.wait_until_done(&mut deadline);
        self.note_loss(drained)
    }

    fn close(&mut self) -> Result<()> {
        if self.has_reported_loss || self.pending.is_empty() {
            return Ok(());
        }
        self.store.check_now()?;
        is_done(&self.store, &mut self.pending).map(drop)
    }

    fn abort_flag(&self) -> Option<AbortFlag> {
        Some(AbortFlag::on(&self.store.file))
    }

    fn arrive(&mut self) -> Result<()> {
        self.id = SenderId::new(&self.store)?;
        Ok(())
    }
}
