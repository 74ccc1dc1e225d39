//! What Nearwire keeps in MCAP's channels, and the limits of a recording.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use mcap::records;
use nearwire_wire::units::counted;
use serde_json::{Value, json};

use crate::topic_name::printable;

/// The start of the `library` in a file's header.
pub const LIBRARY: &str = "nearwire ";
const VERSION: &str = "1";
const VERSION_KEY: &str = "nearwire.version";
const TAG_KEY: &str = "nearwire.tag";
const EVENTS_KEY: &str = "nearwire.events_of";

pub const LONGEST_MESSAGE: usize = 1 << 30;
/// The longest chunk or record. It has room for the longest message behind others.
pub const LONGEST_BLOCK: usize = LONGEST_MESSAGE + (64 << 20);
/// The most bytes in the topics of all channels together.
pub const MOST_TOPIC_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Content {
    Messages { tag: u8 },
    Events,
}

/// A topic has a channel for each tag, and one for its [`Event`]s.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Channel {
    pub topic: String,
    pub content: Content,
}

impl Channel {
    pub fn to_record(&self, id: u16) -> records::Channel {
        let (topic, encoding, key, value) = match self.content {
            Content::Messages { tag } => {
                (self.topic.clone(), "application/octet-stream", TAG_KEY, tag.to_string())
            }
            Content::Events => {
                (format!("events:{}", self.topic), "json", EVENTS_KEY, self.topic.clone())
            }
        };
        let metadata = BTreeMap::from([(VERSION_KEY.into(), VERSION.into()), (key.into(), value)]);
        records::Channel { id, schema_id: 0, topic, message_encoding: encoding.into(), metadata }
    }

    /// A channel that another program wrote has messages with the tag 0.
    pub fn from_record(record: records::Channel) -> Result<Self> {
        let records::Channel { topic, mut metadata, .. } = record;
        if let Some(version) = metadata.get(VERSION_KEY) {
            ensure!(
                version == VERSION,
                "the recording has version {}, and this program reads version {VERSION}\n  \
                 upgrade Nearwire",
                printable(version)
            );
        }
        if let Some(topic) = metadata.remove(EVENTS_KEY) {
            return Ok(Self { topic, content: Content::Events });
        }
        let tag = metadata.get(TAG_KEY).map_or(Ok(0), |tag| tag.parse());
        let tag = tag.ok().with_context(|| {
            format!("the tag of {} is not a number from 0 to 255", printable(&topic))
        })?;
        Ok(Self { topic, content: Content::Messages { tag } })
    }
}

/// What went wrong on a topic while it was recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Messages are missing. It is not always known how many.
    Gap { missed: Option<u64> },
    /// A publisher died or aborted, or no NATS server could be reached.
    PeerLost,
}

impl Event {
    pub fn to_json(self) -> String {
        match self {
            Self::Gap { missed } => json!({"event": "gap", "missed": missed}),
            Self::PeerLost => json!({"event": "peer_lost"}),
        }
        .to_string()
    }

    /// `None` for an event that this release does not know.
    pub fn from_json(text: &[u8]) -> Option<Self> {
        const LONGEST: usize = 4096;
        let object: Value = serde_json::from_slice(text.get(..text.len().min(LONGEST))?).ok()?;
        match object.get("event")?.as_str()? {
            "gap" => Some(Self::Gap { missed: object["missed"].as_u64() }),
            "peer_lost" => Some(Self::PeerLost),
            _ => None,
        }
    }
}

/// A sum of events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    pub gaps: u64,
    pub missed: u64,
    /// Whether a gap is of unknown length, so that `missed` may be too low.
    pub has_unknown: bool,
    pub lost_peers: u64,
}

impl Losses {
    pub fn add(&mut self, event: Event) {
        match event {
            Event::Gap { missed } => {
                self.gaps += 1;
                self.missed = self.missed.saturating_add(missed.unwrap_or(0));
                self.has_unknown |= missed.is_none();
            }
            Event::PeerLost => self.lost_peers += 1,
        }
    }

    /// Such as `12 messages in 2 gaps`.
    pub fn describe_gaps(&self) -> String {
        let messages = match (self.missed, self.has_unknown) {
            (0, true) => "an unknown number of messages".into(),
            (missed, true) => format!("at least {}", counted(missed, "message")),
            (missed, false) => counted(missed, "message"),
        };
        format!("{messages} in {}", counted(self.gaps, "gap"))
    }
}
