//! Reads the records in one block.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, anyhow, ensure};
use mcap::McapError;
use mcap::records::{self, Record, op};
use mcap::sans_io::{LinearReadEvent, LinearReader, LinearReaderOptions};
use nearwire_wire::units::{format_count, format_size};

use super::batch::Batch;
use super::format::LONGEST_BLOCK;
use super::walk::{Block, PREFIX, number};
use crate::topic_name::printable;

/// The longest channel record.
pub const LONGEST_CHANNEL: u64 = 1 << 20;

/// A block's messages, by time. It gives none of a chunk whose checksum is wrong.
pub fn messages(file: &File, block: Block) -> Result<Batch> {
    let mut batch = Batch::default();
    each_record(file, block, |opcode, body| {
        if opcode == op::MESSAGE
            && let Record::Message { header, data } =
                mcap::parse_record(opcode, body).map_err(explain)?
        {
            batch.push(header, &data);
        }
        Ok(())
    })?;
    batch.sort_by_time();
    Ok(batch)
}

/// Calls `visit` with each opcode and body. A wrong checksum shows only after the last.
pub fn each_record(
    file: &File,
    block: Block,
    mut visit: impl FnMut(u8, &[u8]) -> Result<()>,
) -> Result<()> {
    let longest = block.len.max(block.unpacked_len);
    ensure!(
        longest <= LONGEST_BLOCK as u64,
        "its {} bytes are over the limit of {}",
        format_count(longest),
        format_size(LONGEST_BLOCK)
    );
    let options = LinearReaderOptions::default()
        .with_skip_start_magic(true)
        .with_skip_end_magic(true)
        .with_validate_chunk_crcs(true)
        .with_record_length_limit(longest as usize);
    let mut reader = LinearReader::new_with_options(options);
    let bytes = reader.insert(block.len as usize);
    file.read_exact_at(bytes, block.offset)?;
    if block.is_chunk {
        // The reader is not given the padding, so that no record can reach into it.
        bytes[1..PREFIX as usize].copy_from_slice(&(block.len - PREFIX).to_le_bytes());
    }
    reader.notify_read(block.len as usize);
    while let Some(event) = reader.next_event() {
        match event.map_err(explain)? {
            LinearReadEvent::ReadRequest(_) => reader.notify_read(0),
            LinearReadEvent::Record { opcode, data } => visit(opcode, data)?,
        }
    }
    Ok(())
}

/// `None` if the record is damaged.
pub fn channel(body: &[u8]) -> Option<records::Channel> {
    // The parser allocates what a string's length says before it reads the string.
    let (_topic, rest) = split_field(body.get(4..)?)?;
    let (_encoding, rest) = split_field(rest)?;
    let (mut metadata, _) = split_field(rest)?;
    let mut fields = 0_usize;
    while !metadata.is_empty() {
        (metadata, fields) = (split_field(metadata)?.1, fields + 1);
    }
    if !fields.is_multiple_of(2) || body.len() as u64 > LONGEST_CHANNEL {
        return None;
    }
    match mcap::parse_record(op::CHANNEL, body) {
        Ok(Record::Channel(channel)) => Some(channel),
        _ => None,
    }
}

/// The bytes that follow a length of 4 bytes, and the rest.
fn split_field(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_at_checked(4)?;
    rest.split_at_checked(number(len) as usize)
}

fn explain(error: McapError) -> anyhow::Error {
    match error {
        McapError::BadChunkCrc { .. } => anyhow!("its checksum is wrong"),
        McapError::UnexpectedEof | McapError::UnexpectedEoc | McapError::RecordTooLarge { .. } => {
            anyhow!("a record reaches past its end")
        }
        McapError::UnsupportedCompression(name) => {
            anyhow!("its compression {} is neither zstd nor lz4", printable(&name))
        }
        error => anyhow!("{}", printable(&error.to_string())),
    }
}
