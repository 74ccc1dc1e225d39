//! Writes a recording from start to end, without ever going back in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Cursor, Seek, Write};

use anyhow::Result;
use binrw::BinWrite;
use mcap::records::{self, DataEnd, Footer, Header, Statistics, SummaryOffset, op};
use mcap::{Compression, MAGIC};

use super::batch::Batch;
use super::encode::Encoder;
use super::format::{Channel, LIBRARY};

pub struct Writer<W> {
    out: Counting<W>,
    encoder: Encoder,
    channels: BTreeMap<u16, records::Channel>,
    statistics: Statistics,
    /// The chunks' indexes wait here for the summary, so that they take no memory.
    chunk_indexes: File,
}

impl<W: Write> Writer<W> {
    /// `scratch` is an empty file.
    pub fn new(out: W, scratch: File, compression: Option<Compression>) -> Result<Self> {
        let mut out = Counting { inner: out, position: 0 };
        let library = format!("{LIBRARY}{}", env!("CARGO_PKG_VERSION"));
        let header = record(op::HEADER, &Header { profile: String::new(), library })?;
        out.write_all(&[MAGIC, &header].concat())?;
        Ok(Self {
            out,
            encoder: Encoder::new(compression),
            channels: BTreeMap::new(),
            statistics: Statistics::default(),
            chunk_indexes: scratch,
        })
    }

    /// Writes it outside any chunk, where a reader of a cut file finds it without unpacking all.
    pub fn add_channel(&mut self, id: u16, channel: &Channel) -> Result<()> {
        let channel = channel.to_record(id);
        self.out.write_all(&record(op::CHANNEL, &channel)?)?;
        self.channels.insert(id, channel);
        Ok(())
    }

    /// Writes a whole chunk. Its channels must have been added.
    pub fn write(&mut self, batch: &Batch) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let chunk = self.encoder.encode(batch, &self.channels, self.out.position)?;
        self.out.write_all(chunk.bytes)?;
        self.chunk_indexes.write_all(&record(op::CHUNK_INDEX, &chunk.index)?)?;

        let total = &mut self.statistics;
        if total.chunk_count == 0 || chunk.index.message_start_time < total.message_start_time {
            total.message_start_time = chunk.index.message_start_time;
        }
        total.message_end_time = total.message_end_time.max(chunk.index.message_end_time);
        total.chunk_count = total.chunk_count.saturating_add(1);
        for (id, count) in chunk.counts {
            total.message_count += count;
            *total.channel_message_counts.entry(id).or_default() += count;
        }
        Ok(())
    }

    /// Writes the summary and the footer. Only chunks have checksums, and 0 says so in the others.
    pub fn finish(self) -> Result<W> {
        let Self { mut out, channels, mut statistics, mut chunk_indexes, .. } = self;
        out.write_all(&record(op::DATA_END, &DataEnd::default())?)?;

        let summary_start = out.position;
        for channel in channels.values() {
            out.write_all(&record(op::CHANNEL, channel)?)?;
        }
        let statistics_start = out.position;
        statistics.channel_count = channels.len() as u32;
        out.write_all(&record(op::STATISTICS, &statistics)?)?;
        let indexes_start = out.position;
        chunk_indexes.rewind()?;
        io::copy(&mut chunk_indexes, &mut out)?;

        let summary_offset_start = out.position;
        for (group_opcode, group_start, end) in [
            (op::CHANNEL, summary_start, statistics_start),
            (op::STATISTICS, statistics_start, indexes_start),
            (op::CHUNK_INDEX, indexes_start, summary_offset_start),
        ] {
            let group =
                SummaryOffset { group_opcode, group_start, group_length: end - group_start };
            if group.group_length > 0 {
                out.write_all(&record(op::SUMMARY_OFFSET, &group)?)?;
            }
        }
        let footer = Footer { summary_start, summary_offset_start, summary_crc: 0 };
        out.write_all(&[&record(op::FOOTER, &footer)?, MAGIC].concat())?;
        Ok(out.inner)
    }
}

/// A record's opcode, length and body.
fn record(opcode: u8, body: &impl for<'a> BinWrite<Args<'a> = ()>) -> Result<Vec<u8>> {
    let mut bytes = Cursor::new(Vec::new());
    body.write_le(&mut bytes)?;
    let bytes = bytes.into_inner();
    Ok([&[opcode][..], &(bytes.len() as u64).to_le_bytes(), &bytes].concat())
}

/// Knows its position also in a pipe.
struct Counting<W> {
    inner: W,
    position: u64,
}

impl<W: Write> Write for Counting<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|&len| self.position += len as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
