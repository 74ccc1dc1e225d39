//! Which address each topic of a recording is published on.
//!
//! A file chooses no more than a plain `shm` name. Every scheme, server and option comes from the user.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
use nearwire::Address;
use nearwire::embed::topic_address;
use nearwire_wire::units::format_count;

use crate::recording::format::{Channel, Content};
use crate::topic_name::{Parts, matches, printable};

/// The most addresses, each of which gets a publisher.
const MOST_ADDRESSES: usize = 1024;
const SHM: &str = "shm://";

pub struct Remap {
    from: String,
    to: Address,
}

impl Remap {
    /// No error quotes `text`, which may hold credentials.
    pub fn parse(text: &str) -> Result<Self> {
        // FROM can have an `=` too, in a password or an option.
        let starts_address = |at: &usize| {
            let scheme = text[at + 1..].split_once("://").map(|(scheme, _)| scheme);
            scheme.is_some_and(|it| it.chars().all(|c| c.is_ascii_alphabetic()))
        };
        let split = text.match_indices('=').map(|(at, _)| at).find(starts_address);
        let at =
            split.context("--remap takes FROM=TO, where TO is an address such as shm://name")?;
        let (from, to) = (&text[..at], Address::parse(&text[at + 1..])?);
        let may_have_more = from.contains("://") && from.contains(['@', '?']);
        let from = if may_have_more { Parts::of(from).topic() } else { from.into() };
        let parts = Parts::of(to.as_ref());
        let stars = [from.as_str(), parts.name].map(|text| text.matches('*').count());
        ensure!(
            matches!(stars, [_, 0] | [1, 1]),
            "--remap to {}: a * there stands for what the only * in FROM has matched",
            to.redacted()
        );
        topic_address(&parts.renamed(&parts.name.replace('*', "x")))?;
        Ok(Self { from, to })
    }

    /// The address for a topic that fits `from`, and whether characters had to be replaced in it.
    fn apply(&self, topic: &str) -> (String, bool) {
        let parts = Parts::of(self.to.as_ref());
        let Some((start, end)) = self.from.split_once('*').filter(|_| parts.name.contains('*'))
        else {
            return (self.to.to_string(), false);
        };
        let matched = &topic[start.len()..topic.len() - end.len()];
        // On NATS an `@` would make all before it the credentials, and so choose the server.
        let plain = plain_name(matched, "._-/:+");
        (parts.renamed(&parts.name.replace('*', &plain)), plain != matched)
    }
}

#[derive(Default)]
pub struct Routes {
    pub addresses: Vec<Address>,
    /// For each channel of messages, its index in `addresses`.
    pub of_channel: BTreeMap<u16, usize>,
    /// The topics that had to be given another name, with that address.
    pub renamed: Vec<(String, String)>,
}

impl Routes {
    pub fn new(channels: &BTreeMap<u16, Channel>, remaps: &[Remap]) -> Result<Self> {
        let has_messages = |(_, channel): &(_, &Channel)| channel.content != Content::Events;
        let channels = || channels.iter().filter(has_messages);
        let topics: BTreeSet<_> = channels().map(|(_, channel)| channel.topic.as_str()).collect();
        for Remap { from, .. } in remaps {
            ensure!(
                topics.iter().any(|topic| fitting_name(from, topic).is_some()),
                "--remap: the file has no topic {}\n  --list shows its topics",
                printable(from)
            );
        }

        let mut routes = Self::default();
        // For each address: its index, its first topic, and whether that had to be renamed.
        let (mut known, mut index_of_topic) = (HashMap::new(), HashMap::new());
        for topic in topics {
            let (address, is_renamed) = address_of(topic, remaps)?;
            if is_renamed {
                routes.renamed.push((printable(topic), address.redacted()));
            }
            let next = (routes.addresses.len(), topic, is_renamed);
            let (index, other, is_other_renamed) =
                *known.entry(address.to_string()).or_insert(next);
            ensure!(
                other == topic || !(is_renamed || is_other_renamed),
                "the topics {} and {} would both become {}\n  give one a --remap",
                printable(other),
                printable(topic),
                address.redacted()
            );
            index_of_topic.insert(topic, index);
            if other == topic {
                routes.addresses.push(address);
            }
            ensure!(
                routes.addresses.len() <= MOST_ADDRESSES,
                "a replay is limited to {} topics\n  join some with --remap 'PATTERN*=shm://NAME'",
                format_count(MOST_ADDRESSES as u64)
            );
        }
        let index = |(&id, channel): (_, &Channel)| (id, index_of_topic[channel.topic.as_str()]);
        routes.of_channel = channels().map(index).collect();
        Ok(routes)
    }
}

/// The topic if `pattern` fits it, or else the address that it becomes, if `pattern` fits that.
fn fitting_name(pattern: &str, topic: &str) -> Option<String> {
    let address = (!topic.contains("://")).then(|| default_address(topic));
    [topic.into()].into_iter().chain(address).find(|name| matches(pattern, name))
}

fn default_address(topic: &str) -> String {
    format!("{SHM}{}", plain_name(topic, "._-/:@+"))
}

/// Also says whether characters had to be replaced.
fn address_of(topic: &str, remaps: &[Remap]) -> Result<(Address, bool)> {
    let remapped =
        remaps.iter().find_map(|remap| Some(remap.apply(&fitting_name(&remap.from, topic)?)));
    let advice = || format!("say where it goes with --remap '{}=shm://NAME'", pattern_for(topic));
    let (address, is_renamed) = match (remapped, topic.strip_prefix(SHM)) {
        (Some(remapped), _) => remapped,
        (None, Some(name)) if default_address(name) == topic => (topic.into(), false),
        (None, _) if topic.contains("://") => {
            bail!("the topic {} is no plain shm:// topic\n  {}", printable(topic), advice())
        }
        (None, _) => {
            let address = default_address(topic);
            let is_renamed = address[SHM.len()..] != *topic;
            (address, is_renamed)
        }
    };
    let address = topic_address(&address).ok().with_context(|| {
        format!(
            "the topic {} gives a name that is empty or too long\n  {}",
            printable(topic),
            advice()
        )
    })?;
    Ok((address, is_renamed))
}

/// A `FROM` that fits the topic, and is safe to paste into a shell.
fn pattern_for(topic: &str) -> String {
    let is_plain = |it: &char| it.is_alphanumeric() || "._-/:+,% ".contains(*it);
    let start: String = topic.chars().take_while(is_plain).take(200).collect();
    if start.len() < topic.len() { start + "*" } else { start }
}

/// Puts `_` in the place of all but letters, digits and `marks`.
fn plain_name(text: &str, marks: &str) -> String {
    text.replace(|it: char| !it.is_alphanumeric() && !marks.contains(it), "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(topics: &[&str], remaps: &[&str]) -> Result<Vec<String>> {
        let content = Content::Messages { tag: 0 };
        let channels = topics.iter().map(|&topic| Channel { topic: topic.into(), content });
        let remaps = remaps.iter().map(|text| Remap::parse(text)).collect::<Result<Vec<_>>>()?;
        let routes = Routes::new(&(1..).zip(channels).collect(), &remaps)?;
        Ok(routes.of_channel.values().map(|&index| routes.addresses[index].to_string()).collect())
    }

    #[test]
    fn a_file_chooses_only_plain_shm_names() {
        assert_eq!(
            route(&["shm://a", "/b/image raw", "c?retain=9", "pipe", "d\x1b"], &[]).unwrap(),
            ["shm://a", "shm:///b/image_raw", "shm://c_retain_9", "shm://pipe", "shm://d_"]
        );
        let long = "x".repeat(81);
        for topic in ["shm://a?stamp", "shm://a ", "SHM://a", "file:///a", "nats://a/b", "", &long]
        {
            let refusal = route(&[topic], &[]).unwrap_err().to_string();
            let advice = refusal.split_once("--remap ").unwrap().1.trim_matches('\'');
            assert_eq!(route(&[topic], &[advice]).unwrap(), ["shm://NAME"]);
        }
    }

    #[test]
    fn a_star_in_a_remap_passes_on_only_a_name() {
        let routed = route(&["a.b", "c@d/e?tls"], &["*=nats://to*ken@own/in.*?stamp"]).unwrap();
        assert_eq!(routed[0], "nats://to*ken@own/in.a.b?stamp");
        assert_eq!(routed[1], "nats://to*ken@own/in.c_d/e_tls?stamp");
    }

    #[test]
    fn topics_are_joined_only_on_request() {
        assert!(route(&["a b", "a_b"], &[]).unwrap_err().to_string().contains("both become"));
        assert_eq!(route(&["a b", "a_b"], &["a*=shm://c"]).unwrap(), ["shm://c"; 2]);
        assert_eq!(route(&["/a"], &["shm:///a=shm://b"]).unwrap(), ["shm://b"]);
    }
}
