//! Turns rounds into tables, and holds them against the goals.

use anyhow::{Result, bail};
use nearwire_bench::stats::{Spread, spread};
use nearwire_bench::{Group, Job, Series, Subject, table};

/// Jobs that alternate with each other. The first is Nearwire's.
pub struct Case {
    pub title: String,
    pub jobs: Vec<Job>,
    pub goals: Vec<Goal>,
}

impl Case {
    pub fn group(&self) -> Group {
        let series = |job: &Job| Series {
            job: job.clone(),
            subject: Subject::named(&job.subject),
            ..Series::default()
        };
        Group {
            title: self.title.clone(),
            series: self.jobs.iter().map(series).collect(),
            remark: None,
        }
    }
}

pub struct Goal {
    /// A subject's family. Of its settings, the one with the lowest median time counts.
    pub peer: String,
    pub bound: Bound,
}

pub enum Bound {
    /// At least this many times as fast as the peer.
    Faster(f64),
    /// At most this many times the peer's time.
    AtMost(f64),
}

/// A subject without its settings.
pub fn family(subject: &str) -> &str {
    subject.split_once('?').map_or(subject, |(family, _)| family)
}

fn ratio(a: &Series, b: &Series) -> Option<Spread> {
    spread(a.against(b))
}

pub fn figures(all: &[Series]) -> Result<String> {
    let titles = ["", "mean", "median", "p99", "messages/s", "CPU/message", "time against first"];
    let mut rows = vec![titles.map(String::from).to_vec()];
    for series in all {
        if let Some(failure) = series.failure.as_ref().or(series.skipped.as_ref()) {
            bail!("{} failed: {failure}", series.job.subject);
        }
        let time = |figure| series.median(figure).map_or("-".into(), table::time);
        rows.push(vec![
            series.job.subject.clone(),
            time("ns"),
            time("p50_ns"),
            time("p99_ns"),
            series.median("ns").map_or("-".into(), |ns| table::count(1e9 / ns)),
            time("cpu_ns"),
            ratio(series, &all[0]).map_or("-".into(), |ratio| format!("{:.2}", ratio.median)),
        ]);
    }
    Ok(table::layout(&rows, 1))
}

/// A row of [`summary`] for each of the case's goals.
pub fn verdicts(case: &Case, all: &[Series]) -> Vec<Vec<String>> {
    let verdict = |goal: &Goal| {
        let time = |series: &Series| series.median("ns").unwrap_or(f64::INFINITY);
        let settings = all[1..].iter().filter(|series| family(&series.job.subject) == goal.peer);
        let best = settings.min_by(|a, b| time(a).total_cmp(&time(b)))?;
        let (wanted, measured, met) = match goal.bound {
            Bound::Faster(times) => {
                let measured = ratio(best, &all[0])?;
                (format!("speed ≥ {times}"), measured, measured.median >= times)
            }
            Bound::AtMost(times) => {
                let measured = ratio(&all[0], best)?;
                (format!("time ≤ {times}"), measured, measured.median <= times)
            }
        };
        Some(vec![
            case.title.clone(),
            best.job.subject.clone(),
            wanted,
            format!("{:.2}", measured.median),
            format!("{:.2} to {:.2}", measured.low, measured.high),
            if met { "met" } else { "MISSED" }.into(),
        ])
    };
    case.goals.iter().filter_map(verdict).collect()
}

pub fn summary(mut verdicts: Vec<Vec<String>>) -> String {
    let titles = ["Nearwire's work", "against", "goal", "median", "middle half", ""];
    verdicts.insert(0, titles.map(String::from).to_vec());
    table::layout(&verdicts, 3)
}
