//! The table of each case's figures, and the table of the goals.

use anyhow::{Result, bail};
use nearwire_bench::experiments::steady::RECEIVER_SHARE;
use nearwire_bench::results::run::{Group, Series};
use nearwire_bench::results::{stats, subject::family};
use nearwire_bench::table;

use crate::cases::{Case, Goal};

/// A title, and how to fill a subject's cell.
type Column = (&'static str, fn(&Series) -> Option<String>);

// Percentiles are of the messages of all rounds together.
const MEDIAN: Column = ("median", |it| it.latency.quantile(0.5).map(table::time));
const P99: Column = ("p99", |it| it.latency.quantile(0.99).map(table::time));

const AT_FULL_SPEED: &[Column] = &[
    ("mean", |it| it.median("ns").map(table::time)),
    MEDIAN,
    P99,
    ("messages/s", |it| it.median("ns").map(table::rate)),
    ("CPU/message", |it| it.median("cpu_ns").map(table::time)),
];
const AT_A_RATE: &[Column] =
    &[MEDIAN, P99, ("receiver's CPU", |it| it.median(RECEIVER_SHARE).map(table::percent))];

pub fn figures(group: &Group) -> Result<String> {
    let columns = if group.job().number("rate") > 0 { AT_A_RATE } else { AT_FULL_SPEED };
    let mut titles = vec![String::new()];
    titles.extend(columns.iter().map(|(title, _)| title.to_string()));
    titles.push("time against first".into());
    let mut rows = vec![titles];
    for series in &group.series {
        if let Some(failure) = series.failure.as_ref().or(series.skipped.as_ref()) {
            bail!("{} failed: {failure}", series.job.subject);
        }
        let ratio = stats::median(series.ratios(&group.series[0], "ns"));
        let mut row = vec![Some(series.job.subject.clone())];
        row.extend(columns.iter().map(|(_, cell)| cell(series)));
        row.push(ratio.map(|ratio| format!("{ratio:.2}")));
        rows.push(row.into_iter().map(|cell| cell.unwrap_or("-".into())).collect());
    }
    Ok(table::layout(&rows, 1))
}

pub fn goals(cases: &[Case]) -> String {
    let titles = ["Work", "Nearwire's", "against", "goal", "median", "middle half", ""];
    let mut rows = vec![titles.map(String::from).to_vec()];
    for Case { group, goals, .. } in cases {
        rows.extend(goals.iter().filter_map(|(ours, goal)| verdict(group, *ours, goal)));
    }
    table::layout(&rows, 4)
}

pub fn met_or_missed(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

/// The peer in its fastest settings.
fn fastest<'a>(group: &'a Group, peer: &str) -> Option<&'a Series> {
    let time = |series: &Series| series.median("ns").unwrap_or(f64::INFINITY);
    let settings = group.series[1..].iter().filter(|series| family(&series.job.subject) == peer);
    settings.min_by(|a, b| time(a).total_cmp(&time(b)))
}

fn verdict(group: &Group, ours: usize, goal: &Goal) -> Option<Vec<String>> {
    let ours = &group.series[ours];
    let (against, wanted, measured, is_met) = match goal {
        Goal::Faster(peer, times) => {
            let peer = fastest(group, peer)?;
            let speed = stats::spread(peer.ratios(ours, "ns"))?;
            (peer.job.subject.as_str(), format!("speed ≥ {times}"), speed, speed.median >= *times)
        }
        Goal::AtMost(peer, times) => {
            let peer = fastest(group, peer)?;
            let time = stats::spread(ours.ratios(peer, "ns"))?;
            (peer.job.subject.as_str(), format!("time ≤ {times}"), time, time.median <= *times)
        }
        Goal::LaterBy(peer, micros) => {
            let peer = fastest(group, peer)?;
            let (ours, theirs) = (ours.figures("ns"), peer.figures("ns"));
            let more = stats::spread(ours.iter().zip(theirs).map(|(a, b)| (a - b) / 1000.0))?;
            (peer.job.subject.as_str(), format!("µs more ≤ {micros}"), more, more.median <= *micros)
        }
        Goal::ReceiverUnder(share) => {
            let most = share * 100.0;
            let used = stats::spread(ours.figures(RECEIVER_SHARE).iter().map(|it| it * 100.0))?;
            ("", format!("% of a CPU < {most}"), used, used.median < most)
        }
    };
    Some(vec![
        group.title.clone(),
        ours.job.subject.clone(),
        against.into(),
        wanted,
        format!("{:.2}", measured.median),
        format!("{:.2} to {:.2}", measured.low, measured.high),
        met_or_missed(is_met).into(),
    ])
}
