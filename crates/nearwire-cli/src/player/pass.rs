//! Goes through a recording once, in the order of time, and notes what is wrong with it.

use std::sync::mpsc::{self, SyncSender};

use anyhow::{Result, ensure};
use mcap::records::MessageHeader;
use nearwire_wire::units::counted;

use crate::progress::Progress;
use crate::recording::contents::Contents;
use crate::recording::format::{Content, Event, Losses};
use crate::recording::order::{Blocks, Loaded, Merge};
use crate::stop;

/// The blocks that are read and unpacked before they are due.
const READ_AHEAD: usize = 4;
/// The damaged chunks that are reported one by one.
const MOST_REPORTS: u64 = 10;

pub enum Item<'a> {
    Message { tag: u8, payload: &'a [u8] },
    Event(Event),
}

/// What a pass has found to be missing.
#[derive(Default)]
pub struct Faults {
    pub losses: Losses,
    damaged_chunks: u64,
    /// All that were read, events too.
    messages: u64,
    /// Messages whose channel the file does not define.
    without_channel: u64,
    /// Messages that came after a later one.
    out_of_order: u64,
}

impl Faults {
    /// Fails with all that the recording lacks, if it lacks anything.
    pub fn check(&self, contents: &Contents) -> Result<()> {
        let mut faults = Vec::new();
        if self.losses.gaps > 0 {
            faults.push(format!("the recorder missed {}", self.losses.describe_gaps()));
        }
        let not_found = contents.stated_messages.saturating_sub(self.messages);
        for (count, noun, what) in [
            (self.losses.lost_peers, "peer", "had failed during the recording"),
            (self.damaged_chunks, "chunk", "could not be read"),
            (not_found, "message", "that its summary counts could not be found"),
            (self.without_channel, "message", "had no channel, and had to be skipped"),
            (self.out_of_order, "message", "could not be put in the order of time"),
        ] {
            faults.extend((count > 0).then(|| format!("{} {what}", counted(count, noun))));
        }
        faults.extend(contents.ending.fault());
        ensure!(faults.is_empty(), faults.join("; "));
        Ok(())
    }
}

/// What a visitor gets with each item.
pub struct Place<'a> {
    pub header: &'a MessageHeader,
    /// The share of the file that has been read.
    pub share: f64,
    pub progress: &'a mut Progress,
}

pub fn pass(
    contents: &Contents,
    progress: &mut Progress,
    mut visit: impl FnMut(Item<'_>, Place<'_>) -> Result<()>,
) -> Result<Faults> {
    std::thread::scope(|scope| {
        let (sender, blocks) = mpsc::sync_channel(READ_AHEAD);
        let read = move || read_all(contents, &sender);
        let start = || std::thread::Builder::new().spawn_scoped(scope, read);
        let reader = nearwire_sys::signals::blocked(start)?;

        let (mut merge, mut faults) = (Merge::default(), Faults::default());
        let (mut bytes_read, mut latest) = (0, 0);
        for block in blocks {
            stop::check()?;
            bytes_read += block.len;
            let share = bytes_read as f64 / contents.block_bytes as f64;
            let added = merge.add(block, |header, payload| {
                faults.messages += 1;
                faults.out_of_order += u64::from(header.log_time < latest);
                latest = latest.max(header.log_time);
                let item = match contents.channels.get(&header.channel_id).map(|it| it.content) {
                    Some(Content::Messages { tag }) => Item::Message { tag, payload },
                    Some(Content::Events) => {
                        let Some(event) = Event::from_json(payload) else { return Ok(()) };
                        faults.losses.add(event);
                        Item::Event(event)
                    }
                    None => {
                        faults.without_channel += 1;
                        return Ok(());
                    }
                };
                visit(item, Place { header, share, progress })
            });
            if let Err(damage) = added? {
                faults.damaged_chunks += 1;
                if faults.damaged_chunks <= MOST_REPORTS {
                    progress.report(format_args!("{damage:#}"));
                }
            }
        }
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok(faults)
    })
}

fn read_all(contents: &Contents, sender: &SyncSender<Loaded>) -> Result<()> {
    let mut blocks = Blocks::new(contents)?;
    while let Some(block) = blocks.load_next()?
        && sender.send(block).is_ok()
    {}
    Ok(())
}
