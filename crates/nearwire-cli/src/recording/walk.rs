//! Steps through the outer records of a file, and finds its blocks without reading them.
//!
//! Every length is checked against the file before it is used, and what replay has no use for, such
//! as an attachment, is stepped over.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use mcap::records::op;

use super::batch;

/// The opcode and the length that start each record.
pub const PREFIX: u64 = 9;
/// The bytes of a chunk's body that come before the name of its compression.
const CHUNK_START: usize = 32;
/// The bytes of a message's body that come before its payload.
const MESSAGE_HEADER: usize = 22;
const WINDOW: usize = 4096;

/// A chunk, or up to about 1 MiB of messages in a row outside any chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block {
    /// The earliest log time in it. It comes first, so that blocks sort by it.
    pub start_time: u64,
    pub offset: u64,
    /// Its length in the file, without a chunk's padding.
    pub len: u64,
    pub unpacked_len: u64,
    pub is_chunk: bool,
}

pub enum Item {
    Block(Block),
    /// Any other record, with the length of its body.
    Record {
        opcode: u8,
        len: u64,
    },
    /// The record reaches past the end of the file.
    Cut,
    /// What lies here is no record.
    Damaged,
}

pub struct Walker<'a> {
    pub file: &'a File,
    len: u64,
    /// A copy of the file from `window_start` on, which saves a system call for each small record.
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> Walker<'a> {
    /// It takes the file to end after `len` bytes.
    pub fn new(file: &'a File, len: u64) -> Self {
        Self { file, len, window: Vec::new(), window_start: 0 }
    }

    /// What lies at `offset`, and the offset of what follows it.
    pub fn item_at(&mut self, offset: u64) -> io::Result<(Item, u64)> {
        let Some((opcode, len)) = self.record_at(offset)? else { return Ok((Item::Cut, offset)) };
        let item = match opcode {
            0 => Item::Damaged,
            op::CHUNK => self.chunk_at(offset, len)?.map_or(Item::Damaged, Item::Block),
            op::MESSAGE => return self.messages_at(offset),
            _ => Item::Record { opcode, len },
        };
        Ok((item, offset + PREFIX + len))
    }

    /// `None` if the file ends before them.
    pub fn bytes_at<const N: usize>(&mut self, offset: u64) -> io::Result<Option<[u8; N]>> {
        let left = self.len.saturating_sub(offset);
        if left < N as u64 {
            return Ok(None);
        }
        let window_end = self.window_start + self.window.len() as u64;
        if offset < self.window_start || offset + N as u64 > window_end {
            self.window.resize(left.min(WINDOW as u64) as usize, 0);
            self.window_start = offset;
            self.file.read_exact_at(&mut self.window, offset)?;
        }
        Ok(self.window[(offset - self.window_start) as usize..].first_chunk().copied())
    }

    /// The opcode and the body's length, if the whole record is in the file.
    fn record_at(&mut self, offset: u64) -> io::Result<Option<(u8, u64)>> {
        let Some([opcode, len @ ..]) = self.bytes_at::<9>(offset)? else { return Ok(None) };
        let len = u64::from_le_bytes(len);
        Ok((len <= self.len - offset - PREFIX).then_some((opcode, len)))
    }

    fn chunk_at(&mut self, offset: u64, len: u64) -> io::Result<Option<Block>> {
        let body = offset + PREFIX;
        let Some(start) = self.bytes_at::<CHUNK_START>(body)? else { return Ok(None) };
        let (start_time, unpacked_len) = (number(&start[..8]), number(&start[16..24]));
        let packed_len_at = CHUNK_START as u64 + number(&start[28..]);
        let Some(packed_len) = self.bytes_at::<8>(body + packed_len_at)? else { return Ok(None) };
        let used = number(&packed_len).saturating_add(packed_len_at + 8);
        let block =
            || Block { start_time, offset, len: PREFIX + used, unpacked_len, is_chunk: true };
        Ok((used <= len).then(block))
    }

    fn messages_at(&mut self, offset: u64) -> io::Result<(Item, u64)> {
        let (mut end, mut start_time) = (offset, u64::MAX);
        while end - offset < batch::FULL as u64
            && let Some((op::MESSAGE, len)) = self.record_at(end)?
            && len >= MESSAGE_HEADER as u64
            && let Some(header) = self.bytes_at::<MESSAGE_HEADER>(end + PREFIX)?
        {
            start_time = start_time.min(number(&header[6..14]));
            end += PREFIX + len;
        }
        let len = end - offset;
        let block = Block { start_time, offset, len, unpacked_len: len, is_chunk: false };
        Ok((if len == 0 { Item::Damaged } else { Item::Block(block) }, end))
    }
}

/// A little-endian number of up to 8 bytes.
pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}
