//! Turns a batch into one chunk.
//!
//! An `mcap::Writer` keeps the index of every chunk until it finishes, so one for the whole file
//! would grow without end. Each chunk therefore gets a writer of its own, which makes a small MCAP
//! file in memory, and the chunk is taken from that. It repeats the channels that it uses, and so
//! can be read without any other part of the file.

use std::collections::BTreeMap;
use std::io::Cursor;

use anyhow::{Context, Result};
use mcap::records::{Channel, ChunkIndex};
use mcap::{Compression, WriteOptions};

use super::batch::Batch;

pub struct Encoder {
    options: WriteOptions,
    buffer: Vec<u8>,
}

pub struct Chunk<'a> {
    /// The chunk's record, and its message indexes.
    pub bytes: &'a [u8],
    pub index: ChunkIndex,
    /// The number of its messages on each channel.
    pub counts: BTreeMap<u16, u64>,
}

impl Encoder {
    pub fn new(compression: Option<Compression>) -> Self {
        let options = WriteOptions::new()
            .compression(compression)
            .compression_level(1)
            .compression_threads(0)
            .chunk_size(None)
            .emit_summary_records(false)
            .calculate_data_section_crc(false);
        Self { options, buffer: Vec::new() }
    }

    /// `offset` is where in the file the chunk will lie. The batch must not be empty.
    pub fn encode(
        &mut self,
        batch: &Batch,
        channels: &BTreeMap<u16, Channel>,
        offset: u64,
    ) -> Result<Chunk<'_>> {
        self.buffer.clear();
        let mut writer = self.options.clone().create(Cursor::new(&mut self.buffer))?;
        let mut is_added = vec![false; channels.keys().last().map_or(0, |&id| usize::from(id) + 1)];
        for (header, payload) in batch.iter() {
            let id = header.channel_id;
            if !std::mem::replace(&mut is_added[usize::from(id)], true) {
                let Channel { topic, message_encoding, metadata, .. } = &channels[&id];
                writer.add_channel_with_id(id, 0, topic, message_encoding, metadata)?;
            }
            writer.write_to_known_channel(header, payload)?;
        }
        let mut summary = writer.finish()?;
        drop(writer);

        let mut index = summary.chunk_indexes.pop().context("the MCAP writer made no chunk")?;
        let start = std::mem::replace(&mut index.chunk_start_offset, offset);
        for message_index in index.message_index_offsets.values_mut() {
            *message_index = *message_index - start + offset;
        }
        let end = start + index.chunk_length + index.message_index_length;
        let counts = summary.stats.unwrap_or_default().channel_message_counts;
        Ok(Chunk { bytes: &self.buffer[start as usize..end as usize], index, counts })
    }
}
