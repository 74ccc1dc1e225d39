//! The sender's memory for loans and large messages: segments, carved into chunks.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nearwire_sys::clock::Tick;
use nearwire_sys::fork::Origin;
use nearwire_sys::mapping::Mapping;
use nearwire_wire::units::format_size;
use slab::Slab;

use super::backing;
use super::free_list::FreeList;
use super::layout::{LEASES, LINE, SEGMENTS};
use crate::address::options::{Memory, Options};
use crate::error::{Error, ErrorKind, Result};

/// Each new segment doubles the pool, between these sizes, unless one message needs more.
const GROWTH: Range<usize> = 256 << 10..16 << 20;
/// Free memory is given back after this many seconds without use.
pub const IDLE_SECONDS: u64 = 2;
/// A free range in a segment that is in use is given back only if it is this long.
const SHORTEST_HOLE: usize = 64 << 10;

#[derive(Debug)]
struct Segment {
    /// Its key in the pool, which a later segment may get again. Channels name a segment by this.
    id: usize,
    /// A number that no later segment gets. Topics name a segment by this, because a subscriber
    /// can still find a slot that points into a segment that was freed.
    serial: u32,
    mapping: Mapping,
    // Loans are dropped on any thread.
    free_list: Mutex<FreeList>,
}

impl Segment {
    fn free_list(&self) -> MutexGuard<'_, FreeList> {
        self.free_list.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A [`Segment`]'s id, serial and length.
#[derive(Clone, Copy, Debug)]
pub struct SegmentInfo {
    pub id: usize,
    pub serial: u32,
    pub len: usize,
}

/// A range of a segment that nothing else uses.
#[derive(Debug)]
pub struct Chunk {
    segment: Arc<Segment>,
    range: Range<usize>,
    /// The address of the range. Having it here saves a cache miss.
    start: *mut u8,
    origin: Origin,
}

// SAFETY: `start` points into the segment's mapping, which belongs to no thread.
unsafe impl Send for Chunk {}
// SAFETY: the bytes are written only through `&mut self`.
unsafe impl Sync for Chunk {}

impl Chunk {
    pub fn segment(&self) -> usize {
        self.segment.id
    }

    pub fn segment_info(&self) -> SegmentInfo {
        let Segment { id, serial, ref mapping, .. } = *self.segment;
        SegmentInfo { id, serial, len: mapping.len() }
    }

    pub fn offset(&self) -> usize {
        self.range.start
    }

    /// False in a forked child, where the memory is still the parent's.
    pub fn is_here(&self) -> bool {
        self.origin.is_here()
    }

    /// Gives back what lies past `len` bytes.
    pub fn shrink(&mut self, len: usize) {
        let end = self.range.start + len.max(1).next_multiple_of(LINE);
        if end < self.range.end {
            self.segment.free_list().give_back(end..self.range.end);
            self.range.end = end;
        }
    }

    /// Makes this process the chunk's owner, after its end has moved here as a token.
    pub fn moved(&mut self) {
        self.origin = Origin::here();
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped for as long as `self` lives, and only `bytes_mut` writes it.
        unsafe { std::slice::from_raw_parts(self.start, self.range.len()) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: no other chunk overlaps this one, and the receiver has given the range back.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.range.len()) }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // In a forked child the lock may be held by a thread that did not come along.
        if self.origin.is_here() {
            self.segment.free_list().give_back(self.range.clone());
        }
    }
}

/// How much of a segment has been needed lately. Chunks are taken from its start, so what lies
/// beyond the furthest recent one is idle.
#[derive(Debug)]
struct Demand {
    /// The end of the furthest recent chunk, and when it was taken.
    peak: usize,
    peaked: Tick,
    /// The end of the furthest chunk since then.
    since_peak: usize,
    /// When any chunk was last taken.
    used: Tick,
    /// From here on, free ranges may have no pages behind them.
    holes_from: usize,
}

impl Demand {
    #[inline]
    fn note(&mut self, end: usize, now: Tick) {
        self.used = now;
        if end >= self.peak {
            (self.peak, self.peaked, self.since_peak) = (end, now, 0);
        } else {
            self.since_peak = self.since_peak.max(end);
        }
    }

    /// Forgets a peak that is old. True if there was one.
    fn lower_peak(&mut self, now: Tick) -> bool {
        let is_old = now.seconds_since(self.peaked) > IDLE_SECONDS;
        if is_old {
            (self.peak, self.peaked, self.since_peak) = (self.since_peak, now, 0);
        }
        is_old
    }
}

#[derive(Debug)]
enum Entry {
    /// `file` is kept while a peer may still need it. `is_sent` says that a peer may have it.
    Live { segment: Arc<Segment>, file: Option<OwnedFd>, is_sent: bool, demand: Demand },
    /// Freed here. Its id stays taken until peers can be told.
    Dropped { serial: u32 },
}

#[derive(Debug)]
pub struct Pool {
    memory: Memory,
    limit: usize,
    segments: Slab<Entry>,
    last_serial: u32,
    /// The id of the segment that is never given back.
    reserved: Option<usize>,
}

impl Pool {
    fn new(options: &Options) -> Self {
        // Enough for what the receiver may hold, what may be queued, and the message being written.
        let limit =
            options.max_message.max(1 << 30).saturating_mul(8).saturating_add(options.reserve);
        Self {
            memory: options.memory,
            limit,
            segments: Slab::new(),
            last_serial: 0,
            reserved: None,
        }
    }

    /// A pool that has the segment that `?reserve` asks for, if any, with its page faults taken.
    pub fn open(options: &Options) -> Result<Self> {
        let mut pool = Self::new(options);
        if options.reserve > 0 {
            let chunk = pool.allocate(options.reserve, Tick::now())?;
            chunk.segment.mapping.touch(usize::MAX);
            // There is at most one free range between two chunks, and each leased chunk can make one.
            chunk.segment.free_list().reserve(2 * LEASES);
            pool.reserved = Some(chunk.segment());
        }
        Ok(pool)
    }

    /// The pool for a peer that has connected already. It is served even if there is no memory to
    /// reserve for it, since turning it away could lose its messages.
    pub fn for_admitted_peer(options: &Options) -> Self {
        Self::open(options).unwrap_or_else(|_| Self::new(options))
    }

    /// Some chunk of a new pool's reserved segment, if it has one.
    pub fn reserved_chunk(&mut self) -> Option<Chunk> {
        self.reserved.and_then(|_| self.reuse(1, Tick::now()))
    }

    /// A chunk of at least `len` bytes, aligned to a cache line.
    pub fn allocate(&mut self, len: usize, now: Tick) -> Result<Chunk> {
        loop {
            if let Some(chunk) = self.reuse(len, now) {
                return Ok(chunk);
            }
            self.grow(len.max(1).next_multiple_of(LINE), now)?;
        }
    }

    /// Like [`allocate`](Self::allocate), if the pool need not grow.
    pub fn reuse(&mut self, len: usize, now: Tick) -> Option<Chunk> {
        self.segments.iter_mut().find_map(|(_, entry)| {
            let Entry::Live { segment, demand, .. } = entry else { return None };
            let range = segment.free_list().take(len.max(1).next_multiple_of(LINE))?;
            let start = segment.mapping.at(range.start, range.len());
            let chunk =
                Chunk { segment: Arc::clone(segment), range, start, origin: Origin::here() };
            if chunk.range.end > demand.holes_from {
                segment.mapping.populate(demand.holes_from..chunk.range.end).ok()?;
                demand.holes_from = chunk.range.end;
            }
            demand.note(chunk.range.end, now);
            Some(chunk)
        })
    }

    #[cold]
    fn grow(&mut self, size: usize, now: Tick) -> Result<()> {
        // No segment had room, so those that are empty are too small for today's messages.
        self.drop_empty(|_| true);
        let total: usize = self.live().map(|segment| segment.mapping.len()).sum();
        // Rounding up by an eighth at most lets messages that vary a little share one segment.
        let needed = size.next_multiple_of((size.next_power_of_two() / 16).max(64 << 10));
        let len = needed.max(total.clamp(GROWTH.start, GROWTH.end));
        if len > self.limit.saturating_sub(total) || self.segments.len() == SEGMENTS {
            let limit = format_size(self.limit);
            let cause = format!("the pool is at its limit of {limit} or {SEGMENTS} segments");
            return Err(Error::new(ErrorKind::Exhausted, cause).remedy("send or drop some loans"));
        }
        let create = |len| backing::create_segment(self.memory, len);
        let (file, mapping) = match create(len) {
            Err(_) if needed < len => create(needed),
            created => created,
        }?;
        let free_list = Mutex::new(FreeList::new(mapping.len()));
        self.last_serial = self.last_serial.wrapping_add(1);
        let (id, serial) = (self.segments.vacant_key(), self.last_serial);
        let holes_from = mapping.len();
        let demand = Demand { peak: 0, peaked: now, since_peak: 0, used: now, holes_from };
        let segment = Arc::new(Segment { id, serial, mapping, free_list });
        self.segments.insert(Entry::Live { segment, file: Some(file), is_sent: false, demand });
        Ok(())
    }

    fn live(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.segments.iter().filter_map(|(_, entry)| match entry {
            Entry::Live { segment, .. } => Some(segment),
            Entry::Dropped { .. } => None,
        })
    }

    pub fn owns(&self, chunk: &Chunk) -> bool {
        matches!(self.segments.get(chunk.segment()),
            Some(Entry::Live { segment, .. }) if Arc::ptr_eq(segment, &chunk.segment))
            && chunk.is_here()
    }

    /// Closes the file of a segment that the only receiver now has.
    pub fn close_file(&mut self, id: usize) {
        if let Some(Entry::Live { file, .. }) = self.segments.get_mut(id) {
            *file = None;
        }
    }

    /// The file of a segment, to send to a peer, unless it was closed.
    pub fn share_file(&mut self, id: usize) -> Option<BorrowedFd<'_>> {
        let Entry::Live { file, is_sent, .. } = self.segments.get_mut(id)? else { return None };
        *is_sent = true;
        file.as_ref().map(AsFd::as_fd)
    }

    /// Frees the segments that have been empty for a while.
    pub fn free_idle_segments(&mut self, now: Tick) {
        self.drop_empty(|used| now.seconds_since(used) > IDLE_SECONDS);
    }

    /// Gives back the pages that have been free for a while, also in segments that are in use.
    pub fn free_idle_pages(&mut self, now: Tick) {
        for (_, entry) in self.segments.iter_mut().filter(|&(id, _)| Some(id) != self.reserved) {
            let Entry::Live { segment, demand, .. } = entry else { continue };
            // Before Linux 5.14 `populate` always fails, so freed pages could not be reserved
            // again.
            if !demand.lower_peak(now) || segment.mapping.populate(0..0).is_err() {
                continue;
            }
            let free_list = segment.free_list();
            for hole in free_list.free_from(demand.peak).filter(|free| free.len() >= SHORTEST_HOLE)
            {
                demand.holes_from = demand.holes_from.min(hole.start);
                // SAFETY: the range is free, so no chunk lies in it.
                unsafe { segment.mapping.free_shared(hole) };
            }
        }
    }

    fn drop_empty(&mut self, due: impl Fn(Tick) -> bool) {
        self.segments.retain(|id, entry| match entry {
            _ if Some(id) == self.reserved => true,
            Entry::Live { segment, is_sent, demand, .. }
                if due(demand.used) && segment.free_list().is_unused() =>
            {
                // A stopped peer's mapping would otherwise keep the pages.
                // SAFETY: the segment has no chunk.
                unsafe { segment.mapping.free_shared(0..segment.mapping.len()) };
                // The entry is kept only if a peer has to be told.
                let is_sent = *is_sent;
                *entry = Entry::Dropped { serial: segment.serial };
                is_sent
            }
            _ => true,
        });
    }

    /// The id and the serial of a segment that was freed. The id may be used again from now on, so
    /// the caller must tell the peers at once.
    pub fn next_dropped(&mut self) -> Option<(usize, u32)> {
        let (id, serial) = self.segments.iter().find_map(|(id, entry)| match entry {
            Entry::Dropped { serial } => Some((id, *serial)),
            Entry::Live { .. } => None,
        })?;
        self.segments.remove(id);
        Some((id, serial))
    }

    /// How many chunks exist. Each holds one reference to its segment, and so does the pool.
    pub fn chunks(&self) -> usize {
        self.live().map(|segment| Arc::strong_count(segment) - 1).sum()
    }
}
