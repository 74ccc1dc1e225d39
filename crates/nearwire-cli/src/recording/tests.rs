//! Files that are written, then cut or damaged at seeded places, and read again.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};

use anyhow::Result;
use mcap::records::MessageHeader;
use mcap::{Compression, WriteOptions};

use super::batch::Batch;
use super::contents::{Contents, Ending};
use super::format::{Channel, Content};
use super::order::{Blocks, Merge};
use super::writer::Writer;

const COMPRESSIONS: [Option<Compression>; 3] =
    [None, Some(Compression::Lz4), Some(Compression::Zstd)];
const CHUNKS: u64 = 4;
const IN_A_CHUNK: u64 = 5;

/// A log time and a payload.
type Message = (u64, Vec<u8>);

fn message(time: u64) -> Message {
    (time, time.to_string().repeat(time as usize % 7).into())
}

fn header(log_time: u64) -> MessageHeader {
    MessageHeader { channel_id: 1, sequence: 0, log_time, publish_time: log_time }
}

fn own_file(compression: Option<Compression>) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), tempfile::tempfile().unwrap(), compression).unwrap();
    let channel = Channel { topic: "shm://a".into(), content: Content::Messages { tag: 3 } };
    writer.add_channel(1, &channel).unwrap();
    for chunk in 0..CHUNKS {
        let mut batch = Batch::default();
        for (time, payload) in (chunk * IN_A_CHUNK..).take(IN_A_CHUNK as usize).map(message) {
            batch.push(header(time), &payload);
        }
        writer.write(&batch).unwrap();
    }
    writer.finish().unwrap()
}

fn foreign_file(options: WriteOptions, messages: &[Message]) -> Vec<u8> {
    let mut writer = options.compression_threads(0).create(Cursor::new(Vec::new())).unwrap();
    let schema = writer.add_schema("Pose", "jsonschema", b"{}").unwrap();
    writer.add_channel(schema, "/pose", "json", &BTreeMap::new()).unwrap();
    for (time, payload) in messages {
        writer.write_to_known_channel(&header(*time), payload).unwrap();
    }
    writer.finish().unwrap();
    writer.into_inner().into_inner()
}

/// The messages, the ending, and the number of faults: damaged chunks, or else a short count.
fn read(bytes: &[u8]) -> Result<(Vec<Message>, Ending, usize)> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(bytes)?;
    let contents = Contents::read(file.path(), |_| Ok(()))?;
    let (mut blocks, mut merge) = (Blocks::new(&contents)?, Merge::default());
    let (mut messages, mut damaged) = (Vec::new(), 0);
    while let Some(block) = blocks.load_next()? {
        let added = merge.add(block, |header, payload| {
            messages.push((header.log_time, payload.to_vec()));
            Ok(())
        });
        damaged += usize::from(added?.is_err());
    }
    let is_short = (messages.len() as u64) < contents.stated_messages;
    Ok((messages, contents.ending, damaged.max(is_short.into())))
}

#[test]
fn a_file_that_is_cut_anywhere_gives_its_whole_chunks_and_says_so() {
    let all: Vec<_> = (0..CHUNKS * IN_A_CHUNK).map(message).collect();
    for file in COMPRESSIONS.map(own_file) {
        assert_eq!(read(&file).unwrap(), (all.clone(), Ending::Finished, 0));
        let indexes = mcap::Summary::read(&file).unwrap().unwrap().chunk_indexes;
        for len in (1..file.len()).rev().step_by(3) {
            let whole =
                indexes.iter().filter(|it| it.chunk_start_offset + it.chunk_length <= len as u64);
            let expected = all[..whole.count() * IN_A_CHUNK as usize].to_vec();
            assert_eq!(read(&file[..len]).unwrap(), (expected, Ending::Cut, 0), "{len}");
        }
    }
}

#[test]
fn damage_never_panics_and_never_changes_or_drops_a_message_in_silence() {
    let all: Vec<_> = (0..CHUNKS * IN_A_CHUNK).map(message).collect();
    let own = COMPRESSIONS.map(|compression| (own_file(compression), true));
    let foreign = [
        WriteOptions::new().use_chunks(false),
        WriteOptions::new().chunk_size(Some(99)).emit_summary_records(false),
        WriteOptions::new()
            .compression(None)
            .calculate_chunk_crcs(false)
            .emit_summary_records(false),
    ];
    let foreign = foreign.map(|options| (foreign_file(options, &all), false));
    let mut random = fastrand::Rng::with_seed(1);
    for (file, has_checksums) in own.iter().chain(&foreign) {
        for round in 0..600 {
            let mut file = file.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..file.len());
                let byte = [0, 0xff, file[at] ^ 1, random.u8(..)][random.usize(..4)];
                let end = file.len().min(at + [1, 1, 8][random.usize(..3)]);
                file[at..end].fill(byte);
            }
            let (Ok((messages, ending, damaged)), true) = (read(&file), has_checksums) else {
                continue;
            };
            assert!(messages.iter().all(|message| all.contains(message)), "{round}");
            let is_told = ending != Ending::Finished || damaged > 0;
            assert!(is_told || messages.len() == all.len(), "{round}");
        }
    }
}

#[test]
fn messages_come_by_time_and_those_of_one_time_in_the_order_of_the_file() {
    let mut random = fastrand::Rng::with_seed(2);
    let written: Vec<_> =
        (0..500_u32).map(|n| (random.u64(..60), n.to_le_bytes().into())).collect();
    let mut sorted = written.clone();
    sorted.sort_by_key(|&(time, _)| time);
    for options in
        [WriteOptions::new().chunk_size(Some(200)), WriteOptions::new().use_chunks(false)]
    {
        let file = foreign_file(options, &written);
        assert_eq!(read(&file).unwrap(), (sorted.clone(), Ending::Finished, 0));
    }
}

#[test]
fn a_chunk_that_claims_to_be_huge_is_refused_before_it_is_unpacked() {
    let mut file = own_file(Some(Compression::Zstd));
    let first = mcap::Summary::read(&file).unwrap().unwrap().chunk_indexes[0].chunk_start_offset;
    file[first as usize + 25..][..8].copy_from_slice(&(1_u64 << 40).to_le_bytes());
    let (messages, ending, damaged) = read(&file).unwrap();
    assert_eq!((messages[0].0, ending, damaged), (IN_A_CHUNK, Ending::Finished, 1));
}
