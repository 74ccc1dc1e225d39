//! The sender's memory for loans and large messages: segments, carved into chunks.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nearwire_wire::units::format_size;
use slab::Slab;

use super::backing;
use super::extents::Extents;
use super::layout::{LINE, RETURN_COUNT, RETURNS, SEGMENTS, TICKETS};
use super::region::{Access, Region, Shared};
use crate::options::Options;
use crate::sys::Tick;
use crate::sys::fork::Origin;
use crate::sys::mapping::Mapping;
use crate::{Error, ErrorKind, Memory, Result};

/// Each new segment doubles the pool, between these sizes, unless one message needs more.
const GROWTH: Range<usize> = 256 << 10..16 << 20;
/// An empty segment is given back after this many seconds without use.
const IDLE_SECONDS: u64 = 2;

#[derive(Debug)]
struct Segment {
    id: usize,
    mapping: Mapping,
    // Loans are dropped on any thread.
    extents: Mutex<Extents>,
}

impl Segment {
    fn extents(&self) -> MutexGuard<'_, Extents> {
        self.extents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A range of a segment that nothing else uses.
#[derive(Debug)]
pub struct Chunk {
    segment: Arc<Segment>,
    range: Range<usize>,
    origin: Origin,
}

impl Chunk {
    pub fn segment(&self) -> usize {
        self.segment.id
    }

    pub fn offset(&self) -> usize {
        self.range.start
    }

    /// False in a forked child, where the memory is still the parent's.
    pub fn is_here(&self) -> bool {
        self.origin.is_here()
    }

    pub fn bytes(&self) -> &[u8] {
        let start = self.segment.mapping.at(self.range.start, self.range.len());
        // SAFETY: the range is mapped for as long as `self` lives, and only `bytes_mut` writes it.
        unsafe { std::slice::from_raw_parts(start, self.range.len()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let start = self.segment.mapping.at(self.range.start, self.range.len());
        // SAFETY: no other chunk overlaps this one, and the receiver has given the range back.
        unsafe { std::slice::from_raw_parts_mut(start, self.range.len()) }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // In a forked child the lock may be held by a thread that did not come along.
        if self.origin.is_here() {
            self.segment.extents().give_back(self.range.clone());
        }
    }
}

#[derive(Debug)]
enum Entry {
    /// `file` is kept until the receiver has been sent it.
    Live { segment: Arc<Segment>, file: Option<OwnedFd>, used: Tick },
    /// Gone here, but the receiver has yet to be told, so the id is not free.
    Dropped,
}

#[derive(Debug)]
pub struct Pool {
    region: Region,
    memory: Memory,
    limit: usize,
    segments: Slab<Entry>,
    /// The chunks that the receiver may be reading, by ticket.
    sent: Slab<Chunk>,
    returned: u64,
}

impl Pool {
    pub fn new(region: Region, options: &Options) -> Self {
        // Enough for what the receiver may hold, what may be queued, and the message being written.
        let limit = options.max_message.max(1 << 30).saturating_mul(8);
        let (segments, sent) = (Slab::new(), Slab::new());
        Self { region, memory: options.memory, limit, segments, sent, returned: 0 }
    }

    /// A chunk of at least `len` bytes, aligned to a cache line.
    pub fn allocate(&mut self, len: usize, now: Tick) -> Result<Chunk> {
        let size = len.max(1).next_multiple_of(LINE);
        loop {
            for (_, entry) in &mut self.segments {
                if let Entry::Live { segment, used, .. } = entry
                    && let Some(range) = segment.extents().take(size)
                {
                    *used = now;
                    return Ok(Chunk {
                        segment: Arc::clone(segment),
                        range,
                        origin: Origin::here(),
                    });
                }
            }
            self.grow(size, now)?;
        }
    }

    #[cold]
    fn grow(&mut self, size: usize, now: Tick) -> Result<()> {
        // Whatever is empty has just proved too small.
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
        let (file, mapping) = match backing::create(self.memory, len) {
            Err(_) if needed < len => backing::create(self.memory, needed),
            created => created,
        }?;
        let extents = Mutex::new(Extents::new(mapping.len()));
        let segment = Arc::new(Segment { id: self.segments.vacant_key(), mapping, extents });
        self.segments.insert(Entry::Live { segment, file: Some(file), used: now });
        Ok(())
    }

    fn live(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.segments.iter().filter_map(|(_, entry)| match entry {
            Entry::Live { segment, .. } => Some(segment),
            Entry::Dropped => None,
        })
    }

    pub fn owns(&self, chunk: &Chunk) -> bool {
        matches!(self.segments.get(chunk.segment()),
            Some(Entry::Live { segment, .. }) if Arc::ptr_eq(segment, &chunk.segment))
    }

    /// The file of a segment that the receiver does not have yet.
    pub fn take_unsent_file(&mut self, id: usize) -> Option<OwnedFd> {
        match self.segments.get_mut(id)? {
            Entry::Live { file, .. } => file.take(),
            Entry::Dropped => None,
        }
    }

    /// Puts back a file that could not be sent.
    pub fn keep_unsent_file(&mut self, id: usize, unsent: OwnedFd) {
        if let Some(Entry::Live { file, .. }) = self.segments.get_mut(id) {
            *file = Some(unsent);
        }
    }

    /// Keeps a chunk from reuse until the receiver returns the ticket.
    pub fn issue_ticket(&mut self, chunk: Chunk) -> Result<usize> {
        if self.sent.len() == TICKETS {
            self.reclaim()?;
        }
        if self.sent.len() == TICKETS {
            return Err(Error::corrupt("count of returned messages"));
        }
        Ok(self.sent.insert(chunk))
    }

    /// Frees the chunks whose tickets came back.
    pub fn reclaim(&mut self) -> Result<()> {
        // Acquire: the tickets are written, and the receiver is done reading their chunks.
        let count = self.region.view().load(RETURN_COUNT, Acquire);
        while self.returned != count {
            let ticket =
                self.region.view().load(RETURNS + self.returned as usize % TICKETS * 8, Relaxed);
            let chunk =
                usize::try_from(ticket).ok().and_then(|ticket| self.sent.try_remove(ticket));
            drop(chunk.ok_or_else(|| Error::corrupt("list of returned messages"))?);
            self.returned += 1;
        }
        Ok(())
    }

    /// Gives back the segments that have stood empty for a while.
    pub fn trim(&mut self, now: Tick) {
        self.drop_empty(|used| now.seconds_since(used) > IDLE_SECONDS);
    }

    fn drop_empty(&mut self, due: impl Fn(Tick) -> bool) {
        self.segments.retain(|_, entry| match entry {
            Entry::Live { segment, file, used } if due(*used) && segment.extents().is_unused() => {
                let known_to_receiver = file.is_none();
                *entry = Entry::Dropped;
                known_to_receiver
            }
            _ => true,
        });
    }

    /// Frees the id of a segment that was given back. The receiver must be told next.
    pub fn next_dropped(&mut self) -> Option<usize> {
        let (id, _) = self.segments.iter().find(|(_, entry)| matches!(entry, Entry::Dropped))?;
        self.segments.remove(id);
        Some(id)
    }

    pub fn has_loans(&self) -> bool {
        self.live().map(|segment| Arc::strong_count(segment) - 1).sum::<usize>() > self.sent.len()
    }

    /// Carries the pool on in another process. It has no loans, so no lock is held.
    pub fn moved(&mut self) {
        self.sent.iter_mut().for_each(|(_, chunk)| chunk.origin = Origin::here());
    }
}
