//! Opens a recording, and walks through it once to learn its channels and how it ends.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mcap::MAGIC;
use mcap::records::{self, op};
use nearwire_wire::units::{format_count, format_size};
use rustix::fs::{Mode, OFlags};

use super::decode::{self, LONGEST_CHANNEL};
use super::format::{Channel, LIBRARY, MOST_TOPIC_BYTES};
use super::walk::{Block, Item, PREFIX, Walker};

/// The most [`Contents::runs`]. The last takes in all that follows it.
const MOST_RUNS: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Finished,
    /// Its writer did not finish it.
    Cut,
    /// Nothing can be read from this offset on.
    Damaged(u64),
}

impl Ending {
    /// What is wrong, if anything.
    pub fn fault(self) -> Option<String> {
        match self {
            Self::Finished => None,
            Self::Cut => Some("the file was cut, so its last messages may be missing".into()),
            Self::Damaged(offset) => Some(format!(
                "the file is damaged at byte {}, and what follows cannot be read",
                format_count(offset)
            )),
        }
    }
}

pub struct Contents {
    pub(super) file: File,
    /// Where the last whole block ends.
    pub(super) end: u64,
    /// The length of all blocks together.
    pub block_bytes: u64,
    pub ending: Ending,
    /// How many messages its summary says that it has, or 0.
    pub stated_messages: u64,
    pub channels: BTreeMap<u16, Channel>,
    topic_bytes: usize,
    /// Such a file has every message in a chunk, and each channel outside the chunks too.
    pub(super) is_nearwires: bool,
    /// The offset at which each run starts. Within a run, no block starts earlier in time than the
    /// one before it, so a file that was written in order has one.
    pub(super) runs: Vec<u64>,
}

impl Contents {
    /// `on_step` is given the share of a walk that is done, and can end it with an error.
    pub fn read(path: &Path, mut on_step: impl FnMut(f64) -> Result<()>) -> Result<Self> {
        // Without `NONBLOCK`, opening a FIFO would wait for its writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = rustix::fs::open(path, flags, Mode::empty()).map_err(std::io::Error::from);
        let file = File::from(file.context("cannot open it")?);
        let found = file.metadata()?;
        ensure!(found.is_file(), "it is not a regular file");
        ensure!(found.len() > 0, "the file is empty");
        let mut start = vec![0; found.len().min(MAGIC.len() as u64) as usize];
        file.read_exact_at(&mut start, 0)?;
        ensure!(MAGIC.starts_with(&start), "it is not an MCAP file");

        let mut walker = Walker::new(&file, found.len());
        let mut contents = Self {
            file: file.try_clone()?,
            end: 0,
            block_bytes: 0,
            ending: Ending::Cut,
            stated_messages: 0,
            channels: BTreeMap::new(),
            topic_bytes: 0,
            is_nearwires: is_nearwires(&mut walker)?,
            runs: Vec::new(),
        };
        if !contents.walk(&mut walker, found.len(), &mut on_step)? {
            contents.find_channels_in_chunks(&mut walker, &mut on_step)?;
        }
        Ok(contents)
    }

    /// True if it has seen every channel.
    fn walk(
        &mut self,
        walker: &mut Walker<'_>,
        len: u64,
        on_step: &mut impl FnMut(f64) -> Result<()>,
    ) -> Result<bool> {
        let has_end_mark = len >= 2 * MAGIC.len() as u64
            && walker.bytes_at::<8>(len - MAGIC.len() as u64)?.is_some_and(|end| end == MAGIC);
        let (mut offset, mut last_start_time) = (MAGIC.len() as u64, None);
        let (mut is_in_summary, mut has_summary_channel) = (false, false);
        // Outside chunks there are no checksums, so damage shows only as records that disagree.
        let mut is_in_doubt = false;
        self.ending = loop {
            on_step(offset as f64 / len as f64)?;
            let (item, next) = walker.item_at(offset)?;
            match item {
                Item::Block(block) => {
                    let goes_back = last_start_time.is_none_or(|last| block.start_time < last);
                    if goes_back && self.runs.len() < MOST_RUNS {
                        self.runs.push(offset);
                    }
                    (last_start_time, self.end) = (Some(block.start_time), next);
                    self.block_bytes += block.len;
                }
                Item::Record { opcode: op::CHANNEL, len } if len <= LONGEST_CHANNEL => {
                    let mut body = vec![0; len as usize];
                    self.file.read_exact_at(&mut body, offset + PREFIX)?;
                    is_in_doubt |= match decode::channel(&body) {
                        Some(channel) => !self.add(channel)?,
                        None => true,
                    };
                    has_summary_channel |= is_in_summary;
                }
                Item::Record { opcode: op::STATISTICS, len: 8.. } => {
                    let count = walker.bytes_at(offset + PREFIX)?;
                    self.stated_messages = count.map_or(0, u64::from_le_bytes);
                }
                Item::Record { opcode: op::DATA_END, .. } => is_in_summary = true,
                Item::Record { opcode: op::FOOTER, .. } if next + MAGIC.len() as u64 >= len => {
                    break if has_end_mark { Ending::Finished } else { Ending::Cut };
                }
                Item::Record { opcode: op::FOOTER, .. } => break Ending::Damaged(next),
                Item::Record { .. } => {}
                Item::Cut if !has_end_mark => break Ending::Cut,
                Item::Cut | Item::Damaged => break Ending::Damaged(offset),
            }
            offset = next;
        };
        let has_whole_summary = has_summary_channel && self.ending == Ending::Finished;
        let has_all = has_whole_summary || (self.is_nearwires && !self.channels.is_empty());
        Ok(has_all && !is_in_doubt)
    }

    fn find_channels_in_chunks(
        &mut self,
        walker: &mut Walker<'_>,
        on_step: &mut impl FnMut(f64) -> Result<()>,
    ) -> Result<()> {
        let mut offset = MAGIC.len() as u64;
        while let Some((block, next)) = next_block(walker, offset, self.end)? {
            on_step(offset as f64 / self.end as f64)?;
            if block.is_chunk {
                self.add_from_chunk(block)?;
            }
            offset = next;
        }
        Ok(())
    }

    fn add_from_chunk(&mut self, block: Block) -> Result<()> {
        let mut found = BTreeMap::new();
        let read = decode::each_record(&self.file, block, |opcode, body| {
            if opcode == op::CHANNEL
                && let Some(&id) = body.first_chunk::<2>()
            {
                found.insert(id, body.to_vec());
            }
            Ok(())
        });
        // A damaged chunk is reported when its messages are due.
        if read.is_ok() {
            for channel in found.values().filter_map(|body| decode::channel(body)) {
                self.add(channel)?;
            }
        }
        Ok(())
    }

    /// False if it has replaced a different channel with the same id.
    fn add(&mut self, record: records::Channel) -> Result<bool> {
        let (id, channel) = (record.id, Channel::from_record(record)?);
        self.topic_bytes += channel.topic.len();
        let old = self.channels.insert(id, channel);
        self.topic_bytes -= old.as_ref().map_or(0, |old| old.topic.len());
        ensure!(
            self.topic_bytes <= MOST_TOPIC_BYTES,
            "the names of its topics are over the limit of {} in all",
            format_size(MOST_TOPIC_BYTES)
        );
        Ok(old.is_none_or(|old| old == self.channels[&id]))
    }
}

/// The first block from `offset` on and before `end`, and the offset of what follows it.
pub(super) fn next_block(
    walker: &mut Walker<'_>,
    mut offset: u64,
    end: u64,
) -> Result<Option<(Block, u64)>> {
    while offset < end {
        match walker.item_at(offset)? {
            (Item::Block(block), next) => return Ok(Some((block, next))),
            (Item::Record { .. }, next) => offset = next,
            (Item::Cut | Item::Damaged, _) => bail!("the file changed while it was read"),
        }
    }
    Ok(None)
}

/// Whether the header has no profile and Nearwire as its library.
fn is_nearwires(walker: &mut Walker<'_>) -> Result<bool> {
    const TWO_LENGTHS: u64 = 8;
    let library =
        walker.bytes_at::<{ LIBRARY.len() }>(MAGIC.len() as u64 + PREFIX + TWO_LENGTHS)?;
    Ok(library.is_some_and(|library| library == LIBRARY.as_bytes()))
}
