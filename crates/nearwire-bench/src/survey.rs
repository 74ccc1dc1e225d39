//! The benchmark behind `nearwire bench`: every scheme at several sizes.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nearwire::{Address, Capabilities, Scheme};
use nearwire_wire::units::format_size;
use serde::Serialize;

use crate::rounds::{Series, alternate};
use crate::{Experiment, Job, Outcome, machine, table};

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(40);

/// What to measure. An empty list stands for its default.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// By default, all.
    pub experiments: Vec<Experiment>,
    /// Unnamed addresses such as `shm?wait=sleep`. By default, every scheme.
    pub subjects: Vec<String>,
    /// In bytes. By default, four sizes from 32 B to 1 MiB.
    pub sizes: Vec<usize>,
}

/// The results of a [`Plan`].
#[derive(Clone, Debug, Serialize)]
pub struct Survey {
    version: u32,
    machine: String,
    cpus: [usize; 2],
    /// Subjects that were left out of what they cannot do.
    skipped: Vec<String>,
    series: Vec<Series>,
}

impl Plan {
    /// Runs the plan.
    pub fn run(&self) -> Result<Survey> {
        let schemes = Scheme::ALL.iter().map(|scheme| scheme.capabilities().name.to_owned());
        let subjects = or_default(&self.subjects, schemes);
        let experiments =
            or_default(&self.experiments, Experiment::ALL.map(|(_, experiment)| experiment));
        let cpus = machine::two_cpus()?;
        let (mut jobs, mut skipped) = (Vec::new(), Vec::new());
        for size in or_default(&self.sizes, [32, 1032, 64 << 10, 1 << 20]) {
            for subject in &subjects {
                let (subject, can) = fit(subject, size)?;
                for &experiment in &experiments {
                    if can.reliable
                        || (experiment == Experiment::PingPong && size <= can.max_message)
                    {
                        jobs.push(Job {
                            subject: subject.clone(),
                            experiment,
                            size,
                            cpus,
                            duration: ROUND,
                        });
                    } else if !skipped.contains(&subject) {
                        skipped.push(subject.clone());
                    }
                }
            }
        }
        Ok(Survey {
            version: 1,
            machine: machine::describe(),
            cpus,
            skipped,
            series: alternate(jobs, ROUNDS),
        })
    }
}

/// Adds `?chunk` to a subject whose records are shorter than `size`.
fn fit(subject: &str, size: usize) -> Result<(String, Capabilities)> {
    let address = Address::parse(subject)?;
    let can = address.scheme().capabilities();
    let chunks = can.options.contains(&"chunk")
        && nearwire::channel(&address).is_ok_and(|(tx, _)| tx.max_message() < size);
    Ok((
        if chunks {
            format!("{subject}{}chunk", if subject.contains('?') { '&' } else { '?' })
        } else {
            subject.into()
        },
        can,
    ))
}

/// The chosen values without repeats, or with none, the default.
fn or_default<T: Clone + PartialEq>(chosen: &[T], default: impl IntoIterator<Item = T>) -> Vec<T> {
    let firsts =
        chosen.iter().enumerate().filter(|&(index, value)| !chosen[..index].contains(value));
    if chosen.is_empty() {
        default.into_iter().collect()
    } else {
        firsts.map(|(_, value)| value.clone()).collect()
    }
}

impl Survey {
    /// The results as a table, with a note on how they were taken.
    pub fn table(&self) -> String {
        let titles =
            ["size", "scheme", "round trip", "p99", "CPU/trip", "messages/s", "CPU/message"];
        let mut rows = vec![titles.map(String::from).to_vec()];
        let mut last_size = None;
        for row in self
            .series
            .chunk_by(|a, b| (a.job.size, &a.job.subject) == (b.job.size, &b.job.subject))
        {
            let Job { size, subject, .. } = &row[0].job;
            let cell = |experiment, figure: fn(&Outcome) -> f64, format: fn(f64) -> String| {
                let series = row.iter().find(|series| series.job.experiment == experiment);
                series.map_or("-".into(), |series| {
                    series.median(figure).map_or("failed".into(), format)
                })
            };
            if last_size.replace(size).is_some_and(|last| last != size) {
                rows.push(Vec::new());
            }
            rows.push(vec![
                format_size(*size),
                subject.clone(),
                cell(Experiment::PingPong, |outcome| outcome.p50_ns, table::time),
                cell(Experiment::PingPong, |outcome| outcome.p99_ns, table::time),
                cell(Experiment::PingPong, |outcome| outcome.cpu_ns, table::time),
                cell(Experiment::Stream, |outcome| 1e9 / outcome.mean_ns, table::count),
                cell(Experiment::Stream, |outcome| outcome.cpu_ns, table::time),
            ]);
        }
        let [first, second] = self.cpus;
        let note = |subject| {
            format!(
                "{subject} is left out of streams, which it would lose, and of sizes past its limit.\n"
            )
        };
        let skipped: String = self.skipped.iter().map(note).collect();
        format!(
            "{}, CPUs {first} and {second}\n\n{}\n\
             Two pinned processes copy each payload in and out; figures are medians of {ROUNDS} rounds.\n\
             \"round trip\" is the median time there and back, and \"messages/s\" is one way.\n\
             CPU time counts both processes. By default shm and file spin while busy; the others sleep.\n{skipped}",
            self.machine,
            table::layout(&rows, 2),
        )
    }

    /// One line for each job that failed.
    pub fn failures(&self) -> Vec<String> {
        let line = |Series { job, failure, .. }: &Series| {
            Some(format!(
                "{} at {} failed: {}",
                job.subject,
                format_size(job.size),
                failure.as_ref()?
            ))
        };
        let mut lines: Vec<_> = self.series.iter().filter_map(line).collect();
        lines.dedup();
        lines
    }

    /// Writes every round's figures to `run.json` in `directory`.
    pub fn save(&self, directory: &Path) -> Result<()> {
        let path = directory.join("run.json");
        std::fs::write(&path, serde_json::to_vec_pretty(self)?)
            .with_context(|| format!("cannot write {path:?}"))
    }
}
