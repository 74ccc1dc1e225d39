//! The experiments. Each is one file that plans its jobs, does them, and explains its results. A
//! new one needs that file and its line in [`ALL`].

pub(crate) mod broker;
mod buffer;
mod bulk;
mod fanout;
mod http;
pub(crate) mod paced;
pub(crate) mod pingpong;
pub(crate) mod stream;

use std::time::Duration;

use anyhow::Result;

use crate::job::{Job, Sample};
use crate::plan::Plan;
use crate::report::Report;
use crate::results::Group;

/// Every experiment.
pub const ALL: &[&Experiment] = &[
    &pingpong::PINGPONG,
    &stream::STREAM,
    &bulk::BULK,
    &buffer::BUFFER,
    &paced::PACED,
    &fanout::FANOUT,
    &http::HTTP,
    &broker::BROKER,
];

/// One kind of work.
pub struct Experiment {
    /// What the command line calls it.
    pub name: &'static str,
    /// What it does, and which options it reads.
    pub summary: &'static str,
    /// Whether a run that names no experiment has it.
    pub(crate) by_default: bool,
    /// How long a group may take before its rounds are cut short, unless their number was given.
    pub(crate) group_time: Duration,
    /// How long past its duration a round may take before it counts as hung.
    pub(crate) timeout: Duration,
    pub(crate) plan: fn(&mut Plan<'_>),
    /// Puts a job's work in words.
    pub(crate) title: fn(&Job) -> String,
    /// Runs in the worker.
    pub(crate) work: fn(&Job) -> Result<Sample>,
    pub(crate) explain: fn(&[&Group], &mut Report),
}

impl PartialEq for Experiment {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl std::fmt::Debug for Experiment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

/// The experiment of this name.
pub fn find(name: &str) -> Option<&'static Experiment> {
    ALL.iter().copied().find(|experiment| experiment.name.eq_ignore_ascii_case(name))
}

pub(crate) fn title(job: &Job) -> String {
    find(&job.experiment)
        .map_or_else(|| job.experiment.clone(), |experiment| (experiment.title)(job))
}

/// What there is to run: each experiment with its subjects.
pub fn list() -> String {
    let entry = |&experiment: &&'static Experiment| {
        let planned =
            crate::Settings { experiments: vec![experiment], ..Default::default() }.plan();
        let mut names: Vec<String> = Vec::new();
        for series in planned.iter().flat_map(|run| &run.groups).flat_map(|group| &group.series) {
            let family = series.subject.name.split('?').next().unwrap_or_default();
            if !names.iter().any(|name| name == family) {
                names.push(family.into());
            }
        }
        let options = textwrap::Options::new(100).initial_indent("    ").subsequent_indent("    ");
        let text = format!("{}\nSubjects: {}", experiment.summary, names.join(", "));
        format!("{}\n{}\n", experiment.name, textwrap::fill(&text, options))
    };
    ALL.iter().map(entry).collect::<Vec<_>>().join("\n")
}
