//! The addresses and patterns to record, of which each message is taken once.

use anyhow::{Result, anyhow};
use nearwire::embed::topic_address;
use nearwire::{Address, Scheme};
use nearwire_wire::nats::tokens;
use nearwire_wire::units::format_size;

use crate::error::Usage;
use crate::recording::format::LONGEST_MESSAGE;
use crate::topic_name::{Parts, matches};

/// How many messages may wait for a subscriber, unless its address says otherwise. A subscriber
/// that sets a depth does not inherit a publisher's `overflow=block`.
pub const DEPTH: u64 = 65_536;

#[derive(Clone, Default)]
pub struct Selection {
    /// Each has its `depth`.
    shm: Vec<String>,
    nats: Vec<String>,
}

impl Selection {
    pub fn parse(addresses: &[String]) -> Result<Self> {
        let mut selection = Self::default();
        for text in addresses {
            let address = Address::parse(text)?;
            let parts = Parts::of(address.as_ref());
            let is_shm = address.scheme() == Scheme::Shm;
            if is_shm && parts.name.contains('*') {
                let example = parts.renamed(&parts.name.replace('*', "x"));
                topic_address(&example).map_err(|error| {
                    let cause = error.to_string().replacen(&example, text, 1);
                    Usage(anyhow!(cause))
                })?;
            } else {
                topic_address(text)?;
            }
            if address.message_limit() > LONGEST_MESSAGE {
                let (address, limit) = (address.redacted(), format_size(LONGEST_MESSAGE));
                return Err(
                    Usage(anyhow!("{address}: a recorded message has {limit} at most")).into()
                );
            }
            let has_depth =
                parts.options.split('&').any(|it| it.to_lowercase().starts_with("depth="));
            let list = if is_shm { &mut selection.shm } else { &mut selection.nats };
            list.push(if has_depth { address } else { address.with("depth", DEPTH)? }.to_string());
        }
        Ok(selection)
    }

    /// The `shm` names that were given in full.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.shm.iter().map(|address| Parts::of(address).name).filter(|name| !name.contains('*'))
    }

    pub fn has_patterns(&self) -> bool {
        self.names().count() < self.shm.len()
    }

    /// The address to join an `shm` topic with, if it is wanted. The first that fits gives the options.
    pub fn address_of(&self, name: &str) -> Option<String> {
        let mut all = self.shm.iter().map(|address| Parts::of(address));
        all.find(|parts| matches(parts.name, name)).map(|parts| parts.renamed(name))
    }

    /// Each NATS address, with the subjects that are left to those before it.
    pub fn subscriptions(&self) -> impl Iterator<Item = (&str, Subjects)> {
        self.nats.iter().enumerate().filter_map(|(index, address)| {
            let own = Parts::of(address);
            let earlier = self.nats[..index].iter().map(|address| Parts::of(address));
            let earlier = earlier.filter(|earlier| earlier.start.eq_ignore_ascii_case(own.start));
            let taken = Subjects(earlier.map(|earlier| subject_of(earlier.name)).collect());
            (!taken.cover(&subject_of(own.name))).then_some((address.as_str(), taken))
        })
    }
}

fn subject_of(name: &str) -> String {
    percent_encoding::percent_decode_str(name).decode_utf8_lossy().into()
}

/// NATS subjects, with wildcards.
#[derive(Default)]
pub struct Subjects(Vec<String>);

impl Subjects {
    /// Whether one of them gets every message that `subject` gets.
    pub fn cover(&self, subject: &str) -> bool {
        self.0.iter().any(|pattern| {
            let mut rest = tokens(subject.as_bytes());
            for wanted in tokens(pattern.as_bytes()) {
                match (wanted, rest.next()) {
                    (b">", Some(_)) => return true,
                    (_, None | Some(b">")) => return false,
                    (b"*", _) => {}
                    (_, token) if token != Some(wanted) => return false,
                    _ => {}
                }
            }
            rest.next().is_none()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_is_covered_only_if_all_its_messages_are() {
        let covers = |pattern: &str, subject| Subjects(vec![pattern.into()]).cover(subject);
        for (pattern, subject) in [("a.b", "a.b"), ("a.*", "a.b"), ("a.>", "a.*.c"), (">", ">")] {
            assert!(covers(pattern, subject), "{pattern} {subject}");
        }
        for (pattern, subject) in [("a.b", "a.*"), ("a.*", "a.>"), ("a.>", "a"), ("a.*", "a.b.c")] {
            assert!(!covers(pattern, subject), "{pattern} {subject}");
        }
    }
}
