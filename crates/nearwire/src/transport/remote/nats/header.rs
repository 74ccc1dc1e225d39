//! The header that a publisher puts on each message:
//!
//! ```text
//! Nearwire: PUBLISHER NUMBER TAG [depth=N] [overflow=block|drop]
//! ```
//!
//! From the numbers a subscriber counts what it has missed, wherever that was lost. Words that it
//! does not know are skipped, so that more can be added.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;

use crate::address::options::{DEEPEST, Options};
use crate::message::peer::Source;

/// The header's name on a message.
pub const MESSAGE_HEADER: &str = "Nearwire";
/// Its name on the notice that a publisher has aborted, whose number follows the last message's.
pub const ABORT_HEADER: &str = "Nearwire-Abort";
/// Its name on each piece of a long message.
pub const PIECE_HEADER: &str = "Nearwire-Piece";
const LONGEST_ID: usize = 32;

/// What an end chose with `?depth` and `?overflow`, for a subscriber that falls behind.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct OverflowPolicy {
    pub depth: Option<usize>,
    pub block: Option<bool>,
}

impl OverflowPolicy {
    pub fn of(options: &Options) -> Self {
        Self { depth: options.depth, block: options.block }
    }

    pub fn is_chosen(self) -> bool {
        self != Self::default()
    }

    pub fn blocks(self) -> bool {
        self.block == Some(true)
    }

    /// Whether gaps were asked for, and so are no error.
    pub fn accepts_gaps(self) -> bool {
        self.is_chosen() && !self.blocks()
    }
}

pub struct TopicHeader<'a> {
    pub publisher: &'a str,
    pub number: u64,
    pub tag: u8,
    pub policy: OverflowPolicy,
}

impl<'a> TopicHeader<'a> {
    pub fn parse(value: &'a [u8]) -> Option<Self> {
        let mut words = str::from_utf8(value).ok()?.split(' ');
        let publisher = words.next().filter(|id| id.len() <= LONGEST_ID)?;
        let number = words.next()?.parse().ok()?;
        let tag = words.next()?.parse().ok()?;
        let mut policy = OverflowPolicy::default();
        for option in words.filter_map(|word| word.split_once('=')) {
            match option {
                ("depth", depth) => {
                    policy.depth = depth.parse().ok().filter(|depth| (1..=DEEPEST).contains(depth));
                }
                ("overflow", "block") => policy.block = Some(true),
                ("overflow", "drop") => policy.block = Some(false),
                _ => {}
            }
        }
        Some(Self { publisher, number, tag, policy })
    }

    /// The message's sender and its sequence.
    pub fn source(&self) -> (Source, u64) {
        let id = BuildHasherDefault::<DefaultHasher>::new().hash_one(self.publisher) | 1;
        (Source { id, ..Source::default() }, self.number)
    }

    /// All of a message's headers, with this one under `name`.
    pub fn encode(&self, name: &str) -> Vec<u8> {
        let Self { publisher, number, tag, policy } = self;
        let mut headers = Vec::with_capacity(112);
        let _ = write!(headers, "NATS/1.0\r\n{name}: {publisher} {number} {tag}");
        if let Some(depth) = policy.depth {
            let _ = write!(headers, " depth={depth}");
        }
        headers.extend_from_slice(match policy.block {
            Some(true) => b" overflow=block\r\n\r\n",
            Some(false) => b" overflow=drop\r\n\r\n",
            None => b"\r\n\r\n",
        });
        headers
    }
}
