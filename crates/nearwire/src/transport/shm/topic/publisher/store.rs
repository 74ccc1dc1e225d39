//! A publisher's messages in its pool, and the counts of who still needs each chunk.
//!
//! A large message has a chunk to itself. Small ones are appended to a *block*, a chunk that many
//! share, so that each costs only its copy.

use nearwire_sys::clock::Tick;
use slab::Slab;

use super::item::{Body, Item, Place};
use crate::address::options::Options;
use crate::error::Result;
use crate::memory::copy::copy;
use crate::memory::layout::{LEASES, LINE, LONGEST_SMALL};
use crate::memory::pool::{Chunk, IDLE_SECONDS, Pool};
use crate::memory::{prefetch, touch};
use crate::transport::shm::topic::broadcast_ring::to_bytes;

pub const BLOCK: usize = 8 * LONGEST_SMALL;
/// How far past its end an append prefetches. Subscribers still have those lines in their caches
/// from the block's last use, and they are slow to get back.
const PREFETCH_AHEAD: usize = 32 * LINE;

/// Keeps a chunk in the store until it is [released](Store::release).
#[derive(Debug)]
#[must_use]
pub struct Hold(usize);

impl Hold {
    /// Stands in where any value will do. It must not be released.
    pub const NONE: Self = Self(usize::MAX);

    pub fn is_of(&self, place: Place) -> bool {
        self.0 == place.chunk
    }
}

/// A message with a hold on its chunk, if it has one.
#[derive(Debug)]
#[must_use]
pub struct Kept {
    pub item: Item,
    hold: Option<Hold>,
}

struct Block {
    hold: Hold,
    /// The place of its first byte, and of the last message in it.
    start: Place,
    last: Place,
    used: usize,
    /// What `used` was when it was last seen to have changed, and that time.
    seen: (usize, Tick),
}

pub struct Store {
    pub pool: Pool,
    /// Each with its number of holds.
    chunks: Slab<(Chunk, usize)>,
    /// The block that small messages go to.
    block: Option<Block>,
}

impl Store {
    pub fn new(options: &Options) -> Result<Self> {
        let mut pool = Pool::open(options)?;
        let chunks = pool.reserved_chunk().map_or_else(Slab::new, |chunk| {
            let most_chunks = (chunk.segment_info().len / LONGEST_SMALL).min(64 * LEASES);
            touch::slab(most_chunks, (chunk, 0))
        });
        Ok(Self { pool, chunks, block: None })
    }

    fn insert(&mut self, chunk: Chunk) -> (Place, Hold) {
        let (segment, offset) = (chunk.segment_info(), chunk.offset());
        let chunk = self.chunks.insert((chunk, 1));
        (Place { chunk, segment, offset }, Hold(chunk))
    }

    /// Takes a chunk that starts with a large message.
    pub fn insert_large(&mut self, tag: u8, len: usize, chunk: Chunk) -> Kept {
        let (place, hold) = self.insert(chunk);
        Kept { item: Item { tag, len, body: Body::Pooled(place) }, hold: Some(hold) }
    }

    #[inline]
    pub fn hold(&mut self, place: Place) -> Hold {
        self.chunks[place.chunk].1 += 1;
        Hold(place.chunk)
    }

    #[inline]
    pub fn release(&mut self, Hold(key): Hold) {
        let (_, holds) = &mut self.chunks[key];
        *holds -= 1;
        if *holds == 0 {
            self.chunks.remove(key);
        }
    }

    pub fn keep(&mut self, item: Item) -> Kept {
        Kept { item, hold: item.place().map(|place| self.hold(place)) }
    }

    pub fn discard(&mut self, kept: Kept) {
        kept.hold.into_iter().for_each(|hold| self.release(hold));
    }

    pub fn with_bytes(&self, item: &Item, read: impl FnOnce(&[u8])) {
        match item.body {
            Body::Inline(words) => read(&to_bytes(words)[..item.len]),
            Body::Pooled(place) => {
                let (chunk, _) = &self.chunks[place.chunk];
                read(&chunk.bytes()[place.offset - chunk.offset()..][..item.len]);
            }
        }
    }

    /// Copies a small message into the block. `None` if there is none, or it is too full.
    #[inline(always)]
    pub fn append(&mut self, payload: &[u8]) -> Option<Place> {
        let block = self.block.as_mut()?;
        let rest = self.chunks[block.start.chunk].0.bytes_mut().get_mut(block.used..)?;
        copy(rest.get_mut(..payload.len())?, payload);
        block.last.offset = block.start.offset + block.used;
        block.used += payload.len().next_multiple_of(LINE);
        Some(block.last)
    }

    /// The place that [`append`](Self::append) gave last, until the block is ended.
    pub fn last_appended(&self) -> Option<Place> {
        self.block.as_ref().map(|block| block.last)
    }

    /// Call after publishing an append of `len` bytes. It prefetches as many, further on.
    #[inline(always)]
    pub fn prefetch(&self, len: usize) {
        let Some(block) = &self.block else { return };
        let ahead = self.chunks[block.start.chunk].0.bytes().get(block.used..).unwrap_or_default();
        let lines = ahead.iter().skip(PREFETCH_AHEAD.saturating_sub(len)).take(len).step_by(LINE);
        lines.for_each(|byte| prefetch::to_write(byte));
    }

    /// Makes a chunk of [`BLOCK`] bytes the block. The last one must have been ended.
    pub fn start_block(&mut self, chunk: Chunk) {
        let (start, hold) = self.insert(chunk);
        self.block = Some(Block { hold, start, last: start, used: 0, seen: (0, Tick::now()) });
    }

    /// Ends the block. `pin` can take holds on it, for the messages that are still wanted.
    pub fn end_block(&mut self, pin: impl FnOnce(&mut Self, Place)) {
        if let Some(block) = self.block.take() {
            // A subscriber that has stopped would otherwise keep a whole block for each rare message.
            if block.used < BLOCK / 2 {
                self.chunks[block.start.chunk].0.shrink(block.used);
            }
            pin(self, block.start);
            self.release(block.hold);
        }
    }

    /// Whether nothing has been appended for some seconds. It must be asked now and then.
    pub fn is_block_idle(&mut self, now: Tick) -> bool {
        let Some(block) = &mut self.block else { return false };
        if block.seen.0 != block.used {
            block.seen = (block.used, now);
        }
        now.seconds_since(block.seen.1) > IDLE_SECONDS
    }
}
