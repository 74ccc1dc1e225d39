//! The sending end of a ring.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nearwire_sys::barrier;
use nearwire_sys::clock::Tick;

use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{self, FIRST_LINE, RECEIVER, SENDER, TICKETS, kind, packet};
use crate::memory::pool::{Chunk, Pool};
use crate::memory::region::{Access, Region, Shared};
use crate::message::loan::Loan;
use crate::transport::Outgoing;
use crate::transport::shm::connection::link::{Link, share_cpu};
use crate::transport::shm::pool::lent_chunks::LentChunks;
use crate::transport::shm::ring::buffer::Writer;
use crate::transport::shm::ring::wake_flag::{Recheck, WakeFlag};
use crate::wait::deadline::Deadline;
use crate::wait::spin::{BATCH_WAIT, WaitPolicy};
use crate::wait::wakeup::Wakeup;

/// The bytes of pooled messages that may wait for the receiver, unless `capacity` is more. Two
/// messages may always wait, whatever their size.
const QUEUED_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub struct RingSender {
    ring: Writer<Region>,
    wake_flag: WakeFlag<Region>,
    longest_in_ring: usize,
    /// When the receiver was last known to be there.
    checked: Tick,
    link: Link,
    pool: Pool,
    tickets: LentChunks<Chunk>,
    /// The end position and length of each pooled message that may still be in the ring.
    queued: VecDeque<(u64, usize)>,
    queued_bytes: usize,
    /// The end position of the last message. Records about segments may follow it.
    last_message: u64,
    /// The lines that only answers may use. See [`answer`](Self::answer).
    reserved: usize,
    /// The position that the last wait was for.
    wanted: u64,
    armed: bool,
    wait_policy: WaitPolicy,
    recheck: Recheck,
    failure: Option<Error>,
    /// Whether the failure was found by [`arm`](Self::arm), and no call has given it since.
    is_failure_untold: bool,
}

impl RingSender {
    pub fn new(link: Link, options: &Options) -> Self {
        Self {
            ring: Writer::new(link.region.clone()),
            wake_flag: link.wake_flag(SENDER, RECEIVER),
            longest_in_ring: layout::longest_in_ring(link.region.view().capacity()),
            checked: Tick::STALE,
            pool: Pool::new(options),
            tickets: LentChunks::new(link.region.clone()),
            link,
            queued: VecDeque::new(),
            queued_bytes: 0,
            last_message: 0,
            reserved: 0,
            wanted: 0,
            armed: false,
            wait_policy: WaitPolicy::new(options.wait),
            recheck: Recheck::default(),
            failure: None,
            is_failure_untold: false,
        }
    }

    /// The way back from a server to a client.
    pub fn for_answers(link: Link, options: &Options) -> Self {
        Self { reserved: layout::ANSWER_LINES, ..Self::new(link, options) }
    }

    /// The hot path: queues a small message if there is room. Call [`confirm`](Self::confirm) next,
    /// unless [`is_checked`](Self::is_checked). That order keeps the checks out of the latency.
    #[inline(always)]
    pub fn push_at_once(&mut self, tag: u8, payload: &[u8]) -> bool {
        if self.checked == Tick::STALE {
            return false;
        }
        // The same step twice, so that the one for a single line is compiled for that alone.
        if payload.len() <= FIRST_LINE {
            self.push_message(kind::PLAIN, tag, payload)
        } else {
            self.push_long(tag, payload)
        }
    }

    #[inline(never)]
    fn push_long(&mut self, tag: u8, payload: &[u8]) -> bool {
        payload.len() <= self.longest_in_ring && self.push_message(kind::PLAIN, tag, payload)
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Fails if the receiver is gone and did not take the last message.
    pub fn confirm(&mut self) -> Result<()> {
        match self.check() {
            Err(error) if self.failure.is_some() && self.ring.taken() < self.last_message => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Queues a message without waiting. A client limits its calls, so lines are left for this.
    #[inline]
    pub fn answer(&mut self, tag: u8, payload: &[u8]) -> Result<()> {
        self.check()?;
        // A record that does not fit the end of the ring wastes less than its own size there.
        let lines = 2 * layout::footprint(payload.len()) / layout::LINE + self.reserved;
        let inline = payload.len() <= FIRST_LINE
            || (payload.len() <= self.longest_in_ring && self.has_lines(lines)?);
        if !inline {
            let mut chunk = self.allocate(payload.len())?;
            chunk.bytes_mut()[..payload.len()].copy_from_slice(payload);
            return self.answer_chunk(tag, chunk, payload.len());
        }
        self.expect_lines(1)?;
        assert!(self.push_message(kind::PLAIN, tag, payload), "there is room");
        Ok(())
    }

    pub fn answer_loan(&mut self, tag: u8, mut loan: Loan) -> Result<()> {
        let len = loan.len;
        let own = loan.chunk().is_some_and(|chunk| self.pool.owns(chunk));
        match own.then(|| loan.take_chunk()).flatten() {
            Some(chunk) => self.answer_chunk(tag, chunk, len),
            None => self.answer(tag, &loan),
        }
    }

    fn answer_chunk(&mut self, tag: u8, chunk: Chunk, len: usize) -> Result<()> {
        self.check()?;
        self.expect_lines(2)?;
        self.forget_taken();
        self.push_chunk(tag, chunk, len, &[], &mut Deadline::Now).map_err(|error| {
            match error.is_wait() {
                true => Error::new(
                    ErrorKind::Exhausted,
                    "too many descriptors are in flight to the client",
                ),
                false => error,
            }
        })
    }

    fn has_lines(&mut self, count: usize) -> Result<bool> {
        let room = self.ring.room_for_lines_at(count);
        Ok(room <= self.ring.taken() || room <= self.refresh()?)
    }

    fn expect_lines(&mut self, count: usize) -> Result<()> {
        if self.has_lines(count)? {
            Ok(())
        } else {
            Err(self.fail(Error::corrupt("count of calls")))
        }
    }

    /// Whether the receiver was there during this tick, and has not closed since.
    #[inline(always)]
    pub fn is_checked(&self) -> bool {
        self.link.region.view().load(RECEIVER.closed, Relaxed) == 0 && self.checked == Tick::now()
    }

    /// Fails if the receiver is gone. A sender that never has to wait would otherwise go on
    /// filling the ring of a dead one, so once a tick this asks the kernel, and tidies the pool.
    pub fn check(&mut self) -> Result<()> {
        if self.is_checked() {
            return Ok(());
        }
        if std::mem::take(&mut self.armed) {
            self.wake_flag.lower();
        }
        let now = Tick::now();
        self.sleep(Some(Duration::ZERO))?;
        self.refresh()?;
        self.fail_if_gone()?;
        share_cpu(&self.link.region, SENDER, RECEIVER);
        self.tickets.reclaim().map_err(|error| self.fail(error))?;
        self.pool.trim(now);
        self.pool.free_idle_pages(now);
        self.report_dropped(0);
        self.checked = now;
        Ok(())
    }

    /// Tells the receiver of segments that were given back, while that leaves `spare` lines free.
    fn report_dropped(&mut self, spare: usize) {
        while self.ring.room_for_lines_at(self.reserved + spare + 1) <= self.ring.taken()
            && let Some((id, _)) = self.pool.next_dropped()
        {
            self.push_numbers(kind::DROP_SEGMENT, 0, [id]);
        }
    }

    fn fail_if_gone(&mut self) -> Result<()> {
        if let Some(failure) = &self.failure {
            self.is_failure_untold = false;
            return Err(failure.clone());
        }
        let closed = self.link.has_closed(RECEIVER).map_err(|error| self.fail(error))?;
        if !closed && !self.link.control.is_gone() {
            return Ok(());
        }
        let receiver = self.link.control.describe("receiver");
        let (kind, went) =
            if closed { (ErrorKind::Closed, "closed") } else { (ErrorKind::PeerLost, "died") };
        let unread =
            if self.refresh()? < self.last_message { " before it took every message" } else { "" };
        Err(self.fail(Error::new(kind, format!("{receiver} {went}{unread}"))))
    }

    /// Makes an error final, unless trying again could help.
    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::Full | ErrorKind::TimedOut) {
            self.link.control.hang_up();
            self.checked = Tick::STALE;
            return self.failure.get_or_insert(error).clone();
        }
        error
    }

    fn refresh(&mut self) -> Result<u64> {
        self.ring.refresh().map_err(|_| self.fail(Error::corrupt("position in the ring")))
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.link.control.sleep(timeout).map_err(|error| self.fail(error))
    }

    fn allocate(&mut self, len: usize) -> Result<Chunk> {
        self.tickets.reclaim().map_err(|error| self.fail(error))?;
        self.pool.allocate(len, Tick::now())
    }

    /// The receiver's position once a quarter of the ring is free.
    fn ring_batch(&self) -> u64 {
        self.ring.position().saturating_sub(self.link.region.view().capacity() as u64 / 4 * 3)
    }

    fn forget_taken(&mut self) {
        while let Some(&(end, len)) = self.queued.front()
            && end <= self.ring.taken()
        {
            self.queued.pop_front();
            self.queued_bytes -= len;
        }
    }

    /// Waits until a pooled message of `len` bytes may be queued, with a new segment before it.
    fn wait_for_queue(&mut self, len: usize, deadline: &mut Deadline) -> Result<()> {
        let capacity = self.link.region.view().capacity();
        self.forget_taken();
        let mut room = self.ring.room_for_lines_at(2);
        let mut batch = self.ring_batch();
        let (mut count, mut bytes) = (self.queued.len(), self.queued_bytes);
        for &(end, first) in &self.queued {
            if count < 2 || (count < TICKETS / 2 - 1 && bytes + len <= QUEUED_BYTES.max(capacity)) {
                break;
            }
            (count, bytes) = (count - 1, bytes - first);
            room = room.max(end);
            batch = batch.max(self.queued[self.queued.len() / 4].0);
        }
        self.wait_for_room(room, batch, deadline)
    }

    /// Waits until the receiver reaches `room`, and for a moment until it reaches `batch`.
    fn wait_for_room(&mut self, room: u64, batch: u64, deadline: &mut Deadline) -> Result<()> {
        if room <= self.ring.taken() {
            return Ok(());
        }
        let brief = deadline.within(BATCH_WAIT);
        if batch > room && !brief.is_zero() && self.refresh()? < room {
            self.wait_until(batch, &mut Deadline::In(brief))?;
        }
        if !self.wait_until(room, deadline)? {
            return Err(deadline.no_room());
        }
        // The room may be the last thing that the receiver made.
        self.fail_if_gone()
    }

    /// Waits until the receiver reaches `position`. False if the deadline passes first.
    fn wait_until(&mut self, position: u64, deadline: &mut Deadline) -> Result<bool> {
        self.wanted = position;
        loop {
            // Gone first and the position second, or a receiver's last step could be missed.
            let alive = self.fail_if_gone();
            if self.ring.taken() >= position || self.refresh()? >= position {
                return Ok(true);
            }
            alive?;
            if self.spin_until(position, deadline)? {
                return Ok(true);
            }
            let left = deadline.left();
            if left == Some(Duration::ZERO) {
                if self.checked != Tick::now() {
                    self.sleep(left)?;
                }
                if !self.link.control.is_gone() {
                    return Ok(false);
                }
            } else if self.wait_policy.sleeps() {
                let fence = self.wake_flag.raise(position);
                self.recheck.note(fence);
                let taken = fence.then::<Region, _>(|| self.refresh())?;
                let timeout = self.recheck.cap(left);
                let slept = if taken < position { self.sleep(timeout) } else { Ok(()) };
                self.wake_flag.lower();
                slept?;
            } else {
                self.sleep(Some(Duration::ZERO))?;
            }
        }
    }

    fn spin_until(&mut self, position: u64, deadline: &mut Deadline) -> Result<bool> {
        let last_len = self.queued.back().map_or(0, |&(_, len)| len);
        // The spin borrows all of `self`, so it works on a copy of the policy.
        let mut policy = self.wait_policy;
        let shares_cpu = |sender: &Self| share_cpu(&sender.link.region, SENDER, RECEIVER);
        let reached = policy.spin_for_room(self, last_len, deadline, shares_cpu, |sender| {
            sender.refresh().map(|taken| (taken >= position).then_some(())).transpose()
        });
        self.wait_policy = policy;
        Ok(reached.transpose()?.is_some())
    }

    /// Sends descriptors ahead of their record, and gives the bit that makes it ask for them.
    fn send_parcel(&mut self, fds: &[BorrowedFd<'_>], deadline: &mut Deadline) -> Result<u8> {
        if fds.is_empty() {
            return Ok(0);
        }
        if self.link.control.send(&[packet::PARCEL], fds, deadline)? {
            return Ok(kind::WITH_FDS);
        }
        self.sleep(Some(Duration::ZERO))?;
        self.fail_if_gone()?;
        Err(self.fail(Error::of(ErrorKind::PeerLost)))
    }

    /// Gives the receiver a segment, unless it has it.
    fn introduce(&mut self, segment: usize, deadline: &mut Deadline) -> Result<()> {
        if let Some(file) = self.pool.take_unsent_file(segment) {
            self.report_dropped(2);
            if let Err(error) = self.send_parcel(&[file.as_fd()], deadline) {
                self.pool.keep_unsent_file(segment, file);
                return Err(error);
            }
            self.push_numbers(kind::ADD_SEGMENT, 0, [segment]);
        }
        Ok(())
    }

    fn push_chunk(
        &mut self,
        tag: u8,
        chunk: Chunk,
        len: usize,
        fds: &[BorrowedFd<'_>],
        deadline: &mut Deadline,
    ) -> Result<()> {
        let (segment, offset) = (chunk.segment(), chunk.offset());
        self.introduce(segment, deadline)?;
        let kind = kind::POOLED | self.send_parcel(fds, deadline)?;
        let ticket = self.tickets.issue(chunk).map_err(|error| self.fail(error))?;
        self.push_numbers(kind, tag, [segment, offset, len, ticket]);
        self.last_message = self.ring.position();
        self.queued.push_back((self.last_message, len));
        self.queued_bytes += len;
        Ok(())
    }

    /// Publishes a record of numbers, for which there must be room.
    fn push_numbers<const N: usize>(&mut self, kind: u8, tag: u8, numbers: [usize; N]) {
        let words = numbers.map(|number| (number as u64).to_ne_bytes());
        let position = self.ring.push(kind, tag, words.as_flattened()).expect("there is room");
        self.wake(position);
    }

    /// Publishes a small message, if there is room.
    #[inline(always)]
    fn push_message(&mut self, kind: u8, tag: u8, payload: &[u8]) -> bool {
        let Some(position) = self.ring.push(kind, tag, payload) else { return false };
        self.last_message = position;
        self.wake(position);
        true
    }

    #[inline(always)]
    fn wake(&mut self, position: u64) {
        if self.wake_flag.must_wake(position) && !self.link.control.wake() {
            self.checked = Tick::STALE;
        }
    }
}

impl Outgoing for RingSender {
    fn send(
        &mut self,
        tag: u8,
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
        mut deadline: Deadline,
    ) -> Result<()> {
        self.check()?;
        let deadline = &mut deadline;
        if payload.len() <= self.longest_in_ring {
            let room = self.ring.room_at(payload.len());
            self.wait_for_room(room, self.ring_batch(), deadline)?;
            let kind = kind::PLAIN | self.send_parcel(fds, deadline)?;
            assert!(self.push_message(kind, tag, payload), "there is room");
            return Ok(());
        }
        self.wait_for_queue(payload.len(), deadline)?;
        let mut chunk = self.allocate(payload.len())?;
        chunk.bytes_mut()[..payload.len()].copy_from_slice(payload);
        self.push_chunk(tag, chunk, payload.len(), fds, deadline)
    }

    fn loan(&mut self, len: usize) -> Result<Loan> {
        self.check()?;
        Ok(Loan::shared(self.allocate(len)?, len))
    }

    fn send_loan(&mut self, loan: &mut Loan, mut deadline: Deadline) -> Result<()> {
        let (tag, len) = (loan.tag, loan.len);
        let Some(id) = loan.chunk().filter(|chunk| self.pool.owns(chunk)).map(Chunk::segment)
        else {
            return self.send(tag, loan, &[], deadline);
        };
        self.check()?;
        self.wait_for_queue(len, &mut deadline)?;
        self.introduce(id, &mut deadline)?;
        loan.take_chunk()
            .map_or(Ok(()), |chunk| self.push_chunk(tag, chunk, len, &[], &mut deadline))
    }

    fn arm(&mut self) -> Option<Wakeup<'_>> {
        let has_told = self.has_failed() && !self.is_failure_untold;
        if self.sleep(Some(Duration::ZERO)).and_then(|()| self.fail_if_gone()).is_err() {
            self.is_failure_untold = self.has_failed() && !has_told;
            return None;
        }
        // Then it was the socket that had no room, and that gives no notice.
        if self.wanted <= self.ring.taken() {
            return Some(Wakeup::timed(Wakeup::RETRY));
        }
        let fence = self.wake_flag.raise(self.wanted);
        self.recheck.note(fence);
        // The next send then takes the slow path, which lowers the flag.
        (self.armed, self.checked) = (true, Tick::STALE);
        let taken = fence.then::<Region, _>(|| self.refresh()).ok()?;
        (taken < self.wanted)
            .then(|| Wakeup::on(self.link.control.fds()).within(self.recheck.cap(None)))
    }

    fn drain(&mut self, mut deadline: Deadline) -> Result<()> {
        match self.wait_until(self.last_message, &mut deadline)? {
            true => Ok(()),
            false => Err(Error::of(ErrorKind::TimedOut)),
        }
    }

    /// It fails if the receiver has gone with messages untaken, unless a call has said so.
    fn close(&mut self) -> Result<()> {
        if self.has_failed() && !self.is_failure_untold {
            return Ok(());
        }
        // Asked before the hang-up below, after which the receiver would always look gone.
        let _ = self.sleep(Some(Duration::ZERO));
        self.link.close(SENDER);
        match self.fail_if_gone() {
            Err(error) if self.ring.taken() < self.last_message => Err(error),
            _ => Ok(()),
        }
    }

    /// Leaves without the mark of a clean close.
    fn abort(&mut self) {
        self.link.control.hang_up();
    }

    fn depart(&mut self) -> Result<()> {
        if self.pool.chunks() > self.tickets.len() {
            return Err(Error::new(ErrorKind::InUse, "this end has loans")
                .remedy("send or drop them first"));
        }
        self.link.control.announce_move(false)
    }

    fn arrive(&mut self) -> Result<()> {
        self.wake_flag.moved(barrier::enrol());
        self.tickets.iter_mut().for_each(Chunk::moved);
        self.checked = Tick::STALE;
        self.link.control.find_process(None)?;
        self.link.control.announce_move(true)
    }
}
