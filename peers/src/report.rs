//! The table of each case's figures, and the table of the goals.

use anyhow::{Result, bail};
use nearwire_bench::results::run::{Group, Series};
use nearwire_bench::results::{stats, subject::family};
use nearwire_bench::table;

use crate::cases::{Case, Goal};

pub fn figures(group: &Group) -> Result<String> {
    let titles = ["", "mean", "median", "p99", "messages/s", "CPU/message", "time against first"];
    let mut rows = vec![titles.map(String::from).to_vec()];
    for series in &group.series {
        if let Some(failure) = series.failure.as_ref().or(series.skipped.as_ref()) {
            bail!("{} failed: {failure}", series.job.subject);
        }
        let time = |figure| series.median(figure).map(table::time);
        let (name, rate) = (series.job.subject.clone(), series.median("ns").map(table::rate));
        let ratio =
            stats::median(series.ratios(&group.series[0], "ns")).map(|it| format!("{it:.2}"));
        let row =
            [Some(name), time("ns"), time("p50_ns"), time("p99_ns"), rate, time("cpu_ns"), ratio];
        rows.push(row.map(|cell| cell.unwrap_or("-".into())).to_vec());
    }
    Ok(table::layout(&rows, 1))
}

pub fn goals(cases: &[Case]) -> String {
    let titles = ["Nearwire's work", "against", "goal", "median", "middle half", ""];
    let mut rows = vec![titles.map(String::from).to_vec()];
    for Case { group, goals, .. } in cases {
        rows.extend(goals.iter().filter_map(|(peer, goal)| verdict(group, peer, *goal)));
    }
    table::layout(&rows, 3)
}

fn verdict(group: &Group, peer: &str, goal: Goal) -> Option<Vec<String>> {
    let (ours, others) = group.series.split_first()?;
    let time = |series: &Series| series.median("ns").unwrap_or(f64::INFINITY);
    let settings = others.iter().filter(|series| family(&series.job.subject) == peer);
    let best = settings.min_by(|a, b| time(a).total_cmp(&time(b)))?;
    let speed = stats::spread(best.ratios(ours, "ns"))?;
    let slowness = stats::spread(ours.ratios(best, "ns"))?;
    let (wanted, measured, is_met) = match goal {
        Goal::Faster(times) => (format!("speed ≥ {times}"), speed, speed.median >= times),
        Goal::AtMost(times) => (format!("time ≤ {times}"), slowness, slowness.median <= times),
    };
    Some(vec![
        group.title.clone(),
        best.job.subject.clone(),
        wanted,
        format!("{:.2}", measured.median),
        format!("{:.2} to {:.2}", measured.low, measured.high),
        if is_met { "met" } else { "MISSED" }.into(),
    ])
}
