//! What a run measured, and how its subjects compare.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::job::{Figures, Job};
use super::latency::Latency;
use super::stats::{self, Spread};
use super::subject::Subject;
use crate::machine::facts::Machine;

/// The format of a saved run. Every earlier one must still load.
pub(super) const VERSION: u64 = 2;

/// Everything that one `nearwire bench` measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    version: u64,
    pub(crate) machine: Machine,
    pub(crate) groups: Vec<Group>,
    /// What was left out, and why.
    pub notes: Vec<String>,
    /// Whether it was stopped before its end.
    pub interrupted: bool,
    /// Whether it is the short form, whose groups get less time.
    #[serde(skip)]
    pub(crate) is_short: bool,
}

/// Subjects that did the same work in alternating rounds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Group {
    /// The work, in words.
    pub title: String,
    /// One for each subject.
    pub series: Vec<Series>,
    /// Why it has the number of rounds that it has, if that is not simply as asked.
    pub remark: Option<String>,
}

/// All rounds of one subject.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Series {
    /// What was run.
    pub job: Job,
    /// How its row is shown.
    pub subject: Subject,
    /// The raw figures of each round, in order. Empty after a failure.
    pub rounds: Vec<Figures>,
    /// The times of single messages in all rounds.
    pub latency: Latency,
    /// For each system call, its count and its nanoseconds for one message.
    pub syscalls: Option<BTreeMap<String, [f64; 2]>>,
    /// Why the subject was given up.
    pub failure: Option<String>,
    /// Why this machine's limits do not allow it.
    pub skipped: Option<String>,
}

impl Series {
    /// A series of this job that has no rounds yet.
    pub fn of(job: Job) -> Self {
        Self { subject: Subject::named(&job.subject), job, ..Self::default() }
    }

    /// False once it has failed or been skipped.
    pub(crate) fn is_running(&self) -> bool {
        self.failure.is_none() && self.skipped.is_none()
    }

    /// One figure of every round that has it.
    pub fn figures(&self, name: &str) -> Vec<f64> {
        self.rounds.iter().filter_map(|round| round.get(name).copied()).collect()
    }

    /// The messages a second in every round.
    pub fn rates(&self) -> Vec<f64> {
        self.figures("ns").iter().map(|ns| 1e9 / ns).collect()
    }

    /// The median of one figure over the rounds.
    pub fn median(&self, name: &str) -> Option<f64> {
        stats::median(self.figures(name))
    }

    /// A count over all rounds, for one message.
    pub fn per_message(&self, name: &str) -> Option<f64> {
        Some(stats::mean(&self.figures(name))? / stats::mean(&self.figures("messages"))?)
    }

    /// One of its figures over the same figure of another subject, round by round.
    pub fn ratios(&self, other: &Self, name: &str) -> Vec<f64> {
        stats::ratios(&self.figures(name), &other.figures(name))
    }

    /// The 95% confidence interval of its time over another's, if there are rounds enough.
    pub fn interval_against(&self, other: &Self) -> Option<Spread> {
        stats::verdict(&self.ratios(other, "ns"))
    }
}

impl Group {
    /// `series` must not be empty.
    pub fn new(title: String, series: Vec<Series>) -> Self {
        Self { title, series, remark: None }
    }

    /// The job of its first subject. The others do the same work.
    pub fn job(&self) -> &Job {
        &self.series[0].job
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Series> {
        self.series.iter().find(|series| series.subject.name == name)
    }

    /// [`Series::ratios`] for two subjects by name. There are none if either is missing.
    pub fn ratios(&self, [above, below]: [&str; 2], figure: &str) -> Vec<f64> {
        let both = self.find(above).zip(self.find(below));
        both.map_or_else(Vec::new, |(above, below)| above.ratios(below, figure))
    }

    /// How many rounds each subject that did not fail has.
    pub fn rounds(&self) -> usize {
        self.series.iter().map(|series| series.rounds.len()).max().unwrap_or(0)
    }

    /// The subjects that have figures, fastest first. Each round is first scaled by its own median,
    /// so that a change in the machine between two rounds does not decide the order.
    pub fn ranked(&self) -> Vec<&Series> {
        let times = self.series.iter().map(|series| series.figures("ns")).collect_vec();
        let of_round = |round| times.iter().filter_map(move |times| times.get(round).copied());
        let medians = (0..self.rounds()).map(of_round).filter_map(stats::median).collect_vec();
        let scores = times.iter().map(|times| stats::median(stats::ratios(times, &medians)));
        let scored = scores.zip(&self.series).filter_map(|(score, series)| Some((score?, series)));
        scored.sorted_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, series)| series).collect()
    }

    /// The fastest subject that a real program could use, or else the fastest of all.
    pub fn best(&self) -> Option<&Series> {
        self.ranked().into_iter().find_or_first(|series| !series.subject.is_lower_bound)
    }

    /// The widest margin of any ratio against the best, or with one subject, of its time.
    pub fn margin(&self) -> Option<f64> {
        let (best, ranked) = (self.best()?, self.ranked());
        if let [only] = ranked[..] {
            return stats::interval(&only.figures("ns")).map(|interval| interval.margin());
        }
        let mut intervals = ranked.iter().map(|series| series.interval_against(best));
        intervals.try_fold(0.0, |widest, interval| Some(interval?.margin().max(widest)))
    }
}

impl Run {
    pub(crate) fn new(machine: Machine) -> Self {
        Self { version: VERSION, machine, ..Self::default() }
    }

    pub(crate) fn series(&self) -> impl Iterator<Item = &Series> {
        self.groups.iter().flat_map(|group| &group.series)
    }

    /// One line for each subject that failed.
    pub fn failures(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for Group { title, series, .. } in &self.groups {
            for Series { subject, failure, .. } in series {
                let line = |why| format!("{title}: {} failed: {why}", subject.title());
                lines.extend(failure.as_ref().map(line));
            }
        }
        lines
    }
}
