//! Reads runs that were saved in format version 1, which had only `pingpong` and `stream`.

use anyhow::Result;
use nearwire_wire::units::format_size;
use serde::Deserialize;

use super::job::{Figures, Job};
use super::run::{Group, Run, Series};
use crate::machine::facts::Machine;

#[derive(Deserialize)]
struct SavedRun {
    machine: String,
    cpus: [usize; 2],
    skipped: Vec<String>,
    series: Vec<SavedSeries>,
}

#[derive(Deserialize)]
struct SavedSeries {
    job: Job,
    outcomes: Vec<Figures>,
    failure: Option<String>,
}

pub fn parse(text: &str) -> Result<Run> {
    let SavedRun { machine, cpus, skipped, series } = serde_json::from_str(text)?;
    let mut run = Run::new(Machine { summary: machine, cpus, ..Machine::default() });
    for subject in skipped {
        run.notes.push(format!("{subject} was left out of streams, and of sizes past its limit."));
    }
    for SavedSeries { job, outcomes, failure } in series {
        let work = if job.experiment == "pingpong" { "Round trip" } else { "Stream" };
        let title = format!("{work}, {}", format_size(job.size));
        let rounds = outcomes.into_iter().map(convert).collect();
        let series = Series { rounds, failure, ..Series::of(job) };
        match run.groups.iter_mut().find(|group| group.job().is_like(&series.job)) {
            Some(group) => group.series.push(series),
            None => run.groups.push(Group::new(title, vec![series])),
        }
    }
    Ok(run)
}

/// Format 1 calls `ns` `mean_ns`, and has 0 for the percentiles that a stream does not measure.
fn convert(round: Figures) -> Figures {
    let measured = round.into_iter().filter(|&(_, value)| value != 0.0);
    measured.map(|(name, value)| (name.replace("mean_ns", "ns"), value)).collect()
}
