//! Gives the messages of a file in the order of their log times, however it was written.
//!
//! [`Blocks`] reads the blocks by their earliest time. [`Merge`] holds those whose times overlap,
//! and gives out each message that is earlier than all blocks that are still to come.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use anyhow::{Context, Result, anyhow};
use mcap::records::MessageHeader;
use nearwire_wire::units::format_count;

use super::batch::Batch;
use super::contents::{Contents, next_block};
use super::decode;
use super::walk::{Block, Walker};

/// With more than this in overlapping blocks, messages are given out though earlier ones may follow.
const MOST_MERGED: usize = 256 << 20;

/// A log time, and the offset of a block. Messages with one time keep the order of the file.
type Place = (u64, u64);

pub struct Loaded {
    /// An error if this block is damaged. Others may still be good.
    pub batch: Result<Batch>,
    /// Its length in the file.
    pub len: u64,
    offset: u64,
    /// Where the next block starts, if there is one.
    next: Option<Place>,
}

pub struct Blocks<'a> {
    walker: Walker<'a>,
    has_only_chunks: bool,
    /// For each run: its next block, what follows that, and the run's end.
    runs: BinaryHeap<Reverse<(Block, u64, u64)>>,
}

impl<'a> Blocks<'a> {
    pub fn new(contents: &'a Contents) -> Result<Self> {
        let walker = Walker::new(&contents.file, contents.end);
        let mut blocks =
            Self { walker, has_only_chunks: contents.is_nearwires, runs: BinaryHeap::new() };
        let ends = contents.runs.iter().skip(1).chain([&contents.end]);
        for (&start, &end) in contents.runs.iter().zip(ends) {
            blocks.advance_run(start, end)?;
        }
        Ok(blocks)
    }

    pub fn load_next(&mut self) -> Result<Option<Loaded>> {
        let Some(Reverse((block, after, end))) = self.runs.pop() else { return Ok(None) };
        self.advance_run(after, end)?;
        let batch = if block.is_chunk || !self.has_only_chunks {
            decode::messages(self.walker.file, block)
        } else {
            Err(anyhow!("its type is damaged"))
        };
        let batch = batch
            .with_context(|| format!("skipped the chunk at byte {}", format_count(block.offset)));
        let next = self.runs.peek().map(|Reverse((next, ..))| (next.start_time, next.offset));
        Ok(Some(Loaded { batch, len: block.len, offset: block.offset, next }))
    }

    fn advance_run(&mut self, offset: u64, end: u64) -> Result<()> {
        let next = next_block(&mut self.walker, offset, end)?;
        self.runs.extend(next.map(|(block, after)| Reverse((block, after, end))));
        Ok(())
    }
}

/// The blocks that have messages left, each under the place of its next message, with its index.
#[derive(Default)]
pub struct Merge {
    open: BTreeMap<Place, (Batch, usize)>,
    memory: usize,
}

impl Merge {
    /// Adds the next block, and calls `emit` for each message that need not wait for a later one.
    /// The inner error is that of a damaged block.
    pub fn add(
        &mut self,
        loaded: Loaded,
        mut emit: impl FnMut(&MessageHeader, &[u8]) -> Result<()>,
    ) -> Result<Result<()>> {
        let opened = loaded.batch.map(|batch| self.keep(batch, 0, loaded.offset));
        let horizon = loaded.next.filter(|_| self.memory <= MOST_MERGED);
        while let Some(first) = self.open.first_entry()
            && horizon.is_none_or(|horizon| *first.key() < horizon)
        {
            let ((_, offset), (batch, mut index)) = first.remove_entry();
            self.memory -= batch.memory();
            let limit = self.open.keys().next().copied().into_iter().chain(horizon).min();
            while let Some((header, payload)) = batch.get(index)
                && limit.is_none_or(|limit| (header.log_time, offset) < limit)
            {
                emit(header, payload)?;
                index += 1;
            }
            self.keep(batch, index, offset);
        }
        Ok(opened)
    }

    /// Keeps a batch if it has messages left from `index` on.
    fn keep(&mut self, batch: Batch, index: usize, offset: u64) {
        if let Some(time) = batch.get(index).map(|(header, _)| header.log_time) {
            self.memory += batch.memory();
            self.open.insert((time, offset), (batch, index));
        }
    }
}
