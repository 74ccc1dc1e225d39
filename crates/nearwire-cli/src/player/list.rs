//! The table of a recording's topics.

use std::collections::BTreeMap;

use anyhow::Result;
use nearwire_bench::table;
use nearwire_wire::units::format_count;

use super::pass::{Faults, Item, pass};
use crate::progress::Progress;
use crate::recording::contents::Contents;
use crate::recording::format::Losses;
use crate::topic_name::printable;

#[derive(Clone, Default)]
struct Totals {
    messages: u64,
    bytes: u64,
    /// The earliest and the latest log time.
    span: Option<(u64, u64)>,
    losses: Losses,
}

impl Totals {
    fn cells(&self) -> [String; 7] {
        let Self { messages, bytes, span, losses } = *self;
        let nanoseconds = span.map_or(0, |(first, last)| last - first) as f64;
        let if_timed = |cell| if nanoseconds > 0.0 { cell } else { "-".into() };
        let more = if losses.has_unknown { "+" } else { "" };
        [
            format_count(messages),
            table::bytes(bytes as f64),
            if_timed(table::time(nanoseconds)),
            if_timed(table::rate(nanoseconds / (messages as f64 - 1.0))),
            format_count(losses.gaps),
            format_count(losses.missed) + more,
            format_count(losses.lost_peers),
        ]
    }
}

pub fn list(contents: &Contents, progress: &mut Progress) -> Result<(String, Faults)> {
    let mut rows = BTreeMap::new();
    let mut row_of_channel = BTreeMap::new();
    for (id, channel) in &contents.channels {
        let next = rows.len();
        row_of_channel.insert(id, *rows.entry(&channel.topic).or_insert(next));
    }
    let mut totals = vec![Totals::default(); rows.len()];
    let faults = pass(contents, progress, |item, place| {
        place.progress.show(|| format!("reading: {:.0}%", place.share * 100.0));
        let totals = &mut totals[row_of_channel[&place.header.channel_id]];
        match item {
            Item::Event(event) => totals.losses.add(event),
            Item::Message { payload, .. } => {
                let time = place.header.log_time;
                let (first, last) = totals.span.unwrap_or((time, time));
                totals.span = Some((first.min(time), last.max(time)));
                totals.messages += 1;
                totals.bytes += payload.len() as u64;
            }
        }
        Ok(())
    })?;

    let titles =
        ["TOPIC", "MESSAGES", "SIZE", "TIME", "MESSAGES/S", "GAPS", "MISSED", "LOST PEERS"];
    let mut cells = vec![titles.map(String::from).into()];
    for (topic, row) in rows {
        cells.push([printable(topic)].into_iter().chain(totals[row].cells()).collect());
    }
    Ok((table::layout(&cells, 1), faults))
}
