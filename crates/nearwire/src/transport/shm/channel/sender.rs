//! The sending end of a channel. A small message is copied into the ring. A large one or a loan
//! lies in the pool, and its record says where.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;

use nearwire_sys::barrier;
use nearwire_sys::clock::Tick;

use super::progress::{self, Source};
use super::record_writer::RecordWriter;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout::{self, FIRST_LINE, LEASES, SENDER, WANTS_PROGRESS, kind};
use crate::memory::pool::{Chunk, Pool};
use crate::memory::region::{Access, SharedMemory};
use crate::message::loan::Loan;
use crate::transport::Outgoing;
use crate::transport::shm::connection::link::Link;
use crate::transport::shm::pool::large_queue::LargeQueue;
use crate::transport::shm::pool::lent_chunks::LentChunks;
use crate::transport::shm::ring::cpu_hint::writer_shares_cpu;
use crate::wait::deadline::Deadline;
use crate::wait::wakeup::Wakeup;

/// The bytes of pooled messages that may wait for the receiver, unless `capacity` is more.
const QUEUED_BYTES: usize = 16 << 20;
/// The most pooled messages that may wait for it.
const QUEUED_MESSAGES: usize = LEASES / 2 - 1;
/// The lines that a pooled message may need: its own record, and one for a new segment.
pub const POOLED_LINES: usize = 2;

#[derive(Debug)]
pub struct RingSender {
    pub writer: RecordWriter,
    pub longest_in_ring: usize,
    /// The lines of the ring that records about freed segments must leave to messages.
    pub reserved_lines: usize,
    pool: Pool,
    lent: LentChunks<Chunk>,
    queued: LargeQueue<()>,
    /// How many copies into the pool have shown their [`progress`].
    announced: u64,
}

/// A large message in the pool.
pub struct Pooled {
    chunk: Chunk,
    len: usize,
    /// The [number](Source::number) of the copy that put it there, or 0.
    copy: u64,
}

impl Pooled {
    /// Takes the memory of a loan, if it has any in a pool.
    pub fn of(loan: &mut Loan) -> Option<Self> {
        let len = loan.len;
        loan.take_chunk().map(|chunk| Self { chunk, len, copy: 0 })
    }
}

impl RingSender {
    pub fn new(link: Link, pool: Pool, options: &Options) -> Self {
        let capacity = link.region.view().capacity();
        let mut sender = Self {
            longest_in_ring: layout::longest_in_ring(capacity),
            reserved_lines: 0,
            pool,
            lent: LentChunks::new(link.region.clone()),
            queued: LargeQueue::new(QUEUED_MESSAGES, QUEUED_BYTES.max(capacity)),
            announced: 0,
            writer: RecordWriter::new(link, options),
        };
        if let Some(chunk) = sender.pool.reserved_chunk() {
            sender.reserve(chunk, options);
        }
        sender
    }

    /// For `?reserve`: does all the work now that later sends would do once.
    fn reserve(&mut self, chunk: Chunk, options: &Options) {
        let segment = chunk.segment();
        self.lent.reserve(chunk);
        // The other half is for the message that is being written, and those that the receiver holds.
        self.queued = LargeQueue::new(QUEUED_MESSAGES, options.reserve / 2);
        self.queued.reserve();
        self.writer.receiver.link.region.touch();
        self.writer.waker.offer_event(&self.writer.receiver.link);
        // If this fails, the first large message tries again or gives the error.
        let _ = self.send_segment(segment, &mut Deadline::Now);
    }

    /// The hot path: queues a small message if there is room. Call [`confirm`](Self::confirm) next,
    /// unless [`is_checked`](Self::is_checked). That order keeps the checks out of the latency.
    #[inline(always)]
    pub fn push_at_once(&mut self, tag: u8, payload: &[u8]) -> bool {
        if self.writer.receiver.checked == Tick::STALE {
            return false;
        }
        // Both branches do the same. Apart, the one for a single line is compiled for that alone.
        if payload.len() <= FIRST_LINE {
            self.writer.push_message(kind::PLAIN, tag, payload)
        } else {
            self.push_long(tag, payload)
        }
    }

    #[inline(never)]
    fn push_long(&mut self, tag: u8, payload: &[u8]) -> bool {
        payload.len() <= self.longest_in_ring && self.writer.push_message(kind::PLAIN, tag, payload)
    }

    /// Whether the receiver was there during this tick, and has not closed since.
    #[inline(always)]
    pub fn is_checked(&self) -> bool {
        self.writer.receiver.is_checked()
    }

    /// Whether the connection has ended for good.
    pub fn has_failed(&self) -> bool {
        self.writer.receiver.has_failed()
    }

    /// Fails if the receiver is gone and did not take the last message.
    pub fn confirm(&mut self) -> Result<()> {
        match self.check() {
            Err(error) if self.has_failed() && self.writer.has_untaken() => Err(error),
            _ => Ok(()),
        }
    }

    /// Fails if the receiver is gone. Once a tick this asks the kernel, and frees idle memory.
    pub fn check(&mut self) -> Result<()> {
        if self.is_checked() {
            return Ok(());
        }
        self.writer.disarm();
        let now = Tick::now();
        self.writer.receiver.poll()?;
        self.writer.refresh()?;
        self.writer.fail_if_gone()?;
        // This tells the receiver which CPU the sender is on.
        writer_shares_cpu(&self.writer.receiver.link.region);
        self.reclaim()?;
        self.pool.free_idle_segments(now);
        self.pool.free_idle_pages(now);
        self.report_freed_segments(0);
        // Until the first message after a move, every send must take the slow path, which marks it.
        if self.writer.flags & kind::AFTER_MOVE == 0 {
            self.writer.receiver.checked = now;
        }
        Ok(())
    }

    /// Tells the receiver of segments that were freed, while that leaves `spare` lines free.
    fn report_freed_segments(&mut self, spare: usize) {
        let needed = self.reserved_lines + spare + 1;
        while self.writer.ring.room_for_lines_at(needed) <= self.writer.ring.taken()
            && let Some((id, _)) = self.pool.next_dropped()
        {
            self.writer.push_segment(kind::DROP_SEGMENT, id);
        }
    }

    fn reclaim(&mut self) -> Result<()> {
        self.lent.reclaim(drop).map_err(|error| self.writer.receiver.fail(error))
    }

    fn allocate(&mut self, len: usize) -> Result<Chunk> {
        self.reclaim()?;
        self.pool.allocate(len, Tick::now())
    }

    pub fn copy_to_pool(&mut self, payload: &[u8]) -> Result<Pooled> {
        let len = payload.len();
        let mut chunk = self.allocate(len)?;
        let region = &self.writer.receiver.link.region;
        if len < progress::SHORTEST || region.load(WANTS_PROGRESS, Relaxed) == 0 {
            chunk.bytes_mut()[..len].copy_from_slice(payload);
            return Ok(Pooled { chunk, len, copy: 0 });
        }
        self.announced += 1;
        let source =
            Source { number: self.announced, segment: chunk.segment(), offset: chunk.offset() };
        source.write(&region.view(), len, |piece| {
            chunk.bytes_mut()[piece.clone()].copy_from_slice(&payload[piece]);
        });
        Ok(Pooled { chunk, len, copy: source.number })
    }

    /// The segment of a loan, if it lies in this sender's pool. Any other loan has to be copied.
    pub fn segment_of(&self, loan: &Loan) -> Option<usize> {
        loan.chunk().filter(|chunk| self.pool.owns(chunk)).map(Chunk::segment)
    }

    /// The length of the last large message that may still be in the ring, or 0.
    fn last_len(&self) -> usize {
        self.queued.entries.back().map_or(0, |last| last.len)
    }

    /// Waits until a pooled message of `len` bytes may be queued.
    fn wait_for_queue(&mut self, len: usize, deadline: &mut Deadline) -> Result<()> {
        self.queued.forget_before(self.writer.ring.taken());
        let ring_room = self.writer.ring.room_for_lines_at(POOLED_LINES);
        let queue_room = self.queued.room_at(len);
        let queued = &self.queued.entries;
        let quarter_taken = if queue_room > 0 { queued[queued.len() / 4].end } else { 0 };
        let room = ring_room.max(queue_room);
        self.writer.wait_for_room(room, quarter_taken, self.last_len(), deadline)
    }

    /// Gives the receiver a segment, unless it has it.
    fn send_segment(&mut self, segment: usize, deadline: &mut Deadline) -> Result<()> {
        let Some(file) = self.pool.share_file(segment) else { return Ok(()) };
        self.writer.send_fds(&[file], deadline)?;
        self.pool.close_file(segment);
        self.report_freed_segments(POOLED_LINES);
        self.writer.push_segment(kind::ADD_SEGMENT, segment);
        Ok(())
    }

    /// The ring must have [`POOLED_LINES`] free, so `deadline` is only for the socket.
    pub fn push_pooled(
        &mut self,
        tag: u8,
        Pooled { chunk, len, copy }: Pooled,
        fds: &[BorrowedFd<'_>],
        deadline: &mut Deadline,
    ) -> Result<()> {
        // The queue may be full of messages that were taken long ago, and must not grow for those.
        if self.queued.entries.len() == self.queued.entries.capacity() {
            self.writer.refresh()?;
        }
        let (segment, offset) = (chunk.segment(), chunk.offset());
        self.send_segment(segment, deadline)?;
        let kind = kind::POOLED | self.writer.prepare_message(fds, deadline)?;
        self.lent.make_room(drop).map_err(|error| self.writer.receiver.fail(error))?;
        let lease = self.lent.chunks.insert(chunk);
        let words =
            [segment as u64, offset as u64, len as u64, lease as u64, copy].map(u64::to_ne_bytes);
        assert!(self.writer.push_message(kind, tag, words.as_flattened()), "there is room");
        self.queued.forget_before(self.writer.ring.taken());
        self.queued.push(self.writer.last_message, len, ());
        Ok(())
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
            let room = self.writer.ring.room_at(payload.len());
            self.writer.wait_for_room(room, 0, self.last_len(), deadline)?;
            let kind = kind::PLAIN | self.writer.prepare_message(fds, deadline)?;
            assert!(self.writer.push_message(kind, tag, payload), "there is room");
            return Ok(());
        }
        self.wait_for_queue(payload.len(), deadline)?;
        let pooled = self.copy_to_pool(payload)?;
        self.push_pooled(tag, pooled, fds, deadline)
    }

    fn loan(&mut self, len: usize) -> Result<Loan> {
        self.check()?;
        Ok(Loan::shared(self.allocate(len)?, len))
    }

    fn send_loan(&mut self, loan: &mut Loan, mut deadline: Deadline) -> Result<()> {
        let (tag, len) = (loan.tag, loan.len);
        let Some(segment) = self.segment_of(loan) else {
            return self.send(tag, loan, &[], deadline);
        };
        // Whatever can run out of time comes before the chunk is taken, so that the loan survives
        // it.
        self.check()?;
        self.wait_for_queue(len, &mut deadline)?;
        self.send_segment(segment, &mut deadline)?;
        let Some(pooled) = Pooled::of(loan) else { return Ok(()) };
        self.push_pooled(tag, pooled, &[], &mut deadline)
    }

    fn arm(&mut self) -> Option<Wakeup<'_>> {
        self.writer.arm()
    }

    fn drain(&mut self, mut deadline: Deadline) -> Result<()> {
        let (end, last_len) = (self.writer.last_message, self.last_len());
        let is_drained = self.writer.wait_until(end, last_len, &mut deadline)?;
        if is_drained { Ok(()) } else { Err(Error::of(ErrorKind::TimedOut)) }
    }

    /// It fails if the receiver has gone with messages untaken, unless a call has said so.
    fn close(&mut self) -> Result<()> {
        if self.writer.receiver.has_reported_failure() {
            return Ok(());
        }
        // The poll comes before this side's hang-up, after which the receiver would always look
        // gone.
        let _ = self.writer.receiver.poll();
        self.writer.receiver.link.close(SENDER);
        match self.writer.fail_if_gone() {
            Err(error) if self.writer.has_untaken() => Err(error),
            _ => Ok(()),
        }
    }

    /// Leaves without the mark of a clean close.
    fn abort(&mut self) {
        self.writer.receiver.link.control.hang_up();
    }

    fn depart(&mut self) -> Result<()> {
        // A chunk that is not lent to the receiver is in a loan.
        if self.pool.chunks() > self.lent.chunks.len() {
            let error = Error::new(ErrorKind::InUse, "this end has loans");
            return Err(error.remedy("send or drop them first"));
        }
        self.writer.receiver.link.control.announce_move(false, self.writer.ring.position())
    }

    fn arrive(&mut self) -> Result<()> {
        self.writer.waker.flag.moved(barrier::enrol());
        self.writer.flags |= kind::AFTER_MOVE;
        self.lent.chunks.iter_mut().for_each(|(_, chunk)| chunk.moved());
        let receiver = &mut self.writer.receiver;
        receiver.checked = Tick::STALE;
        receiver.link.control.watch_process(None)?;
        receiver.link.control.announce_move(true, self.writer.ring.position())
    }
}
