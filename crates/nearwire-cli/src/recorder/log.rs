//! Gives each message and event its channel and its time, and collects them in batches.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use mcap::records::MessageHeader;
use nearwire::Message;
use nearwire_bench::table;
use nearwire_sys::clock::monotonic;
use nearwire_wire::units::{counted, format_count, format_size};

use super::disk::Disk;
use crate::progress::Progress;
use crate::recording::batch::Batch;
use crate::recording::format::{Channel, Content, Event, Losses, MOST_TOPIC_BYTES};
use crate::topic_name::printable;

/// A batch goes to the disk at this age, however little it holds.
const OLDEST_BATCH: Duration = Duration::from_millis(250);
/// Gaps are printed at most this often.
const REPORT_EVERY: Duration = Duration::from_secs(1);
/// MCAP numbers channels with 16 bits, and 0 is left out.
const MOST_CHANNELS: u16 = u16::MAX;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TopicId(usize);

struct Topic {
    name: String,
    channels: Vec<(Content, u16)>,
    has_missed_start: bool,
}

pub struct Log {
    pub progress: Progress,
    pub messages: u64,
    pub losses: Losses,
    bytes: u64,
    disk: Disk,
    batch: Batch,
    /// When the batch was first seen to hold something.
    batch_since: Option<Instant>,
    new_channels: Vec<(u16, Channel)>,
    topics: Vec<Topic>,
    topic_ids: HashMap<String, TopicId>,
    channel_count: u16,
    topic_bytes: usize,
    /// The date less the monotonic clock, at the start. So setting the date moves no log time.
    clock_offset: u64,
    unreported: BTreeMap<TopicId, Losses>,
    last_report: Option<Instant>,
}

impl Log {
    pub fn new(disk: Disk) -> Self {
        Self {
            progress: Progress::new(),
            messages: 0,
            losses: Losses::default(),
            bytes: 0,
            disk,
            batch: Batch::default(),
            batch_since: None,
            new_channels: Vec::new(),
            topics: Vec::new(),
            topic_ids: HashMap::new(),
            channel_count: 0,
            topic_bytes: 0,
            clock_offset: nanoseconds(SystemTime::now()).wrapping_sub(monotonic()),
            unreported: BTreeMap::new(),
            last_report: None,
        }
    }

    pub fn topic(&mut self, name: &str) -> TopicId {
        if let Some(&id) = self.topic_ids.get(name) {
            return id;
        }
        let id = TopicId(self.topics.len());
        self.topics.push(Topic {
            name: name.into(),
            channels: Vec::new(),
            has_missed_start: false,
        });
        self.topic_ids.insert(name.into(), id);
        id
    }

    pub fn message(&mut self, topic: TopicId, message: &Message) -> Result<()> {
        let mut header = self.header(topic, Content::Messages { tag: message.tag() })?;
        header.sequence = message.sequence().unwrap_or(0) as u32;
        header.publish_time = message.time().map_or(header.log_time, nanoseconds);
        self.messages += 1;
        self.bytes += message.len() as u64;
        self.push(header, message)
    }

    pub fn gap(&mut self, topic: TopicId, missed: u64) -> Result<()> {
        if missed == 0 { Ok(()) } else { self.event(topic, Event::Gap { missed: Some(missed) }) }
    }

    /// Notes, once, that a topic may have had messages before it was joined, which nobody counted.
    pub fn missed_start(&mut self, topic: TopicId) -> Result<()> {
        let is_noted = std::mem::replace(&mut self.topics[topic.0].has_missed_start, true);
        if is_noted { Ok(()) } else { self.event(topic, Event::Gap { missed: None }) }
    }

    pub fn peer_lost(&mut self, topic: TopicId, error: impl Display) -> Result<()> {
        self.progress.report(error);
        self.event(topic, Event::PeerLost)
    }

    /// Does what is due with time. It must be called several times in [`OLDEST_BATCH`].
    pub fn tick(&mut self, now: Instant, start: Instant) -> Result<()> {
        if !self.batch.is_empty() && now - *self.batch_since.get_or_insert(now) >= OLDEST_BATCH {
            self.flush()?;
        }
        if self.last_report.is_none_or(|last| now - last >= REPORT_EVERY) {
            self.report_gaps();
        }
        let Self { messages, bytes, losses, .. } = *self;
        self.progress.show(|| {
            let (totals, seconds) = (totals(messages, bytes), (now - start).as_secs());
            format!("recording for {seconds} s: {totals}, {}", counted(losses.gaps, "gap"))
        });
        self.disk.check()
    }

    /// Finishes the file, unless writing it has failed already.
    pub fn finish(&mut self) -> Result<()> {
        self.report_gaps();
        if self.disk.has_failed() {
            return Ok(());
        }
        self.flush()?;
        self.disk.finish(|left| {
            self.progress
                .show(|| format!("finishing the file: {} left", table::bytes(left as f64)));
        })?;
        self.progress.conclude(format_args!("recorded {}", totals(self.messages, self.bytes)));
        Ok(())
    }

    fn event(&mut self, topic: TopicId, event: Event) -> Result<()> {
        self.losses.add(event);
        if event != Event::PeerLost {
            self.unreported.entry(topic).or_default().add(event);
        }
        let header = self.header(topic, Content::Events)?;
        self.push(header, event.to_json().as_bytes())
    }

    fn header(&mut self, topic: TopicId, content: Content) -> Result<MessageHeader> {
        let log_time = monotonic().wrapping_add(self.clock_offset);
        let known = self.topics[topic.0].channels.iter().find(|(other, _)| *other == content);
        let channel_id = match known {
            Some(&(_, id)) => id,
            None => self.add_channel(topic, content)?,
        };
        Ok(MessageHeader { channel_id, sequence: 0, log_time, publish_time: log_time })
    }

    fn add_channel(&mut self, topic: TopicId, content: Content) -> Result<u16> {
        let topic = &mut self.topics[topic.0];
        ensure!(
            self.channel_count < MOST_CHANNELS
                && self.topic_bytes + topic.name.len() <= MOST_TOPIC_BYTES,
            "a recording is limited to {} pairs of a topic and a tag, with {} of names\n  \
             record fewer topics in one file",
            format_count(MOST_CHANNELS.into()),
            format_size(MOST_TOPIC_BYTES)
        );
        self.channel_count += 1;
        self.topic_bytes += topic.name.len();
        topic.channels.push((content, self.channel_count));
        self.new_channels
            .push((self.channel_count, Channel { topic: topic.name.clone(), content }));
        Ok(self.channel_count)
    }

    fn push(&mut self, header: MessageHeader, payload: &[u8]) -> Result<()> {
        self.batch.push(header, payload);
        if self.batch.is_full() { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.batch_since = None;
        self.disk.write(std::mem::take(&mut self.new_channels), &mut self.batch)
    }

    fn report_gaps(&mut self) {
        while let Some((topic, losses)) = self.unreported.pop_first() {
            self.last_report = Some(Instant::now());
            let topic = printable(&self.topics[topic.0].name);
            self.progress.report(format_args!("{topic}: missed {}", losses.describe_gaps()));
        }
    }
}

fn totals(messages: u64, bytes: u64) -> String {
    format!("{}, {}", counted(messages, "message"), table::bytes(bytes as f64))
}

fn nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}
