//! Reads runs that were saved in format version 1.

use anyhow::Result;
use serde::Deserialize;

use crate::machine::Machine;
use crate::results::{Group, Run, Series};
use crate::subject::Subject;
use crate::{Figures, Job};

#[derive(Deserialize)]
struct Survey {
    machine: String,
    cpus: [usize; 2],
    skipped: Vec<String>,
    series: Vec<OldSeries>,
}

#[derive(Deserialize)]
struct OldSeries {
    job: Job,
    outcomes: Vec<Figures>,
    failure: Option<String>,
}

pub fn migrate(bytes: &[u8]) -> Result<Run> {
    let Survey { machine, cpus, skipped, series } = serde_json::from_slice(bytes)?;
    let mut run = Run::new(Machine { summary: machine, cpus, ..Machine::default() });
    run.notes = skipped
        .iter()
        .map(|subject| format!("{subject} was left out of streams, and of sizes past its limit."))
        .collect();
    for OldSeries { job, outcomes, failure } in series {
        let round = |figures: Figures| {
            // A stream had 0 for its percentiles.
            let taken = figures.into_iter().filter(|&(_, value)| value != 0.0);
            taken.map(|(name, value)| (name.replace("mean_ns", "ns"), value)).collect()
        };
        let rounds = outcomes.into_iter().map(round).collect();
        let series = Series {
            subject: Subject::named(&job.subject),
            job,
            rounds,
            failure,
            ..Series::default()
        };
        match run.groups.iter_mut().find(|group| group.job().is_like(&series.job)) {
            Some(group) => group.series.push(series),
            None => run.groups.push(Group {
                title: crate::experiments::title(&series.job),
                series: vec![series],
                remark: None,
            }),
        }
    }
    Ok(run)
}
