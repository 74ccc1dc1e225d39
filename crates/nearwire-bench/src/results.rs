//! What a run measured, as it is saved.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::job::{Figures, Job};
use crate::latency::Latency;
use crate::machine::Machine;
use crate::stats::{self, Spread};
use crate::subject::Subject;

/// The format of a saved run. Every earlier one must still load.
const VERSION: u64 = 2;
/// Larger files are refused. A whole `bench all` takes about 10 MB.
const LARGEST_FILE: u64 = 1 << 30;

/// Everything that one `nearwire bench` measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    version: u64,
    /// Where it ran.
    pub machine: Machine,
    /// What was compared.
    pub groups: Vec<Group>,
    /// What was left out, and why.
    pub notes: Vec<String>,
    /// Whether it was stopped before its end.
    pub interrupted: bool,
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
    /// One figure of every round that has it.
    pub fn figures(&self, name: &str) -> Vec<f64> {
        self.rounds.iter().filter_map(|round| round.get(name).copied()).collect()
    }

    /// The median of one figure over the rounds.
    pub fn median(&self, name: &str) -> Option<f64> {
        stats::median(self.figures(name))
    }

    /// A count over all rounds, for one message.
    pub fn per_message(&self, name: &str) -> Option<f64> {
        Some(stats::mean(&self.figures(name))? / stats::mean(&self.figures("messages"))?)
    }

    /// Its time against another's, round by round.
    pub fn against(&self, other: &Self) -> Vec<f64> {
        stats::ratios(&self.figures("ns"), &other.figures("ns"))
    }

    /// The 95% confidence interval of [`against`](Self::against), if there are rounds enough.
    pub fn interval_against(&self, other: &Self) -> Option<Spread> {
        stats::verdict(&self.against(other))
    }
}

impl Group {
    /// The job of its first subject, which stands for them all.
    pub fn job(&self) -> &Job {
        &self.series[0].job
    }

    /// How many rounds each subject that did not fail has.
    pub fn rounds(&self) -> usize {
        self.series.iter().map(|series| series.rounds.len()).max().unwrap_or(0)
    }

    /// The subjects that have figures, fastest first.
    ///
    /// Each round is first scaled by its own median, so that a change in the machine between two
    /// rounds does not decide the order.
    pub fn ranked(&self) -> Vec<&Series> {
        let times: Vec<_> = self.series.iter().map(|series| series.figures("ns")).collect();
        let typical =
            |round| stats::median(times.iter().filter_map(|times| times.get(round).copied()));
        let typical: Vec<_> = (0..self.rounds()).filter_map(typical).collect();
        let scores = times.iter().map(|times| stats::median(stats::ratios(times, &typical)));
        let mut ranked: Vec<_> =
            scores.zip(&self.series).filter_map(|(score, series)| Some((score?, series))).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ranked.into_iter().map(|(_, series)| series).collect()
    }

    /// The fastest subject that is more than a floor.
    pub fn best(&self) -> Option<&Series> {
        let ranked = self.ranked();
        ranked.iter().find(|series| !series.subject.floor).or(ranked.first()).copied()
    }

    /// The widest margin of any ratio against the best, or with one subject, of its time.
    pub fn margin(&self) -> Option<f64> {
        let (best, ranked) = (self.best()?, self.ranked());
        if let [only] = ranked[..] {
            return stats::interval(&only.figures("ns")).map(|interval| interval.margin());
        }
        let mut margins =
            ranked.iter().map(|series| series.interval_against(best).map(|ratio| ratio.margin()));
        margins.try_fold(0.0, |widest, margin| Some(margin?.max(widest)))
    }
}

impl Run {
    pub(crate) fn new(machine: Machine) -> Self {
        Self {
            version: VERSION,
            machine,
            groups: Vec::new(),
            notes: Vec::new(),
            interrupted: false,
        }
    }

    /// Reads a saved run: its `run.json`, or the directory that holds it.
    pub fn load(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join("run.json") } else { path.into() };
        let read = || {
            let mut bytes = Vec::new();
            std::io::Read::read_to_end(
                &mut std::io::Read::take(std::fs::File::open(&path)?, LARGEST_FILE),
                &mut bytes,
            )?;
            Self::parse(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes))
        };
        read().with_context(|| format!("cannot read a saved run from {path:?}"))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let mut run: Self = match serde_json::from_slice::<Versioned>(bytes)?.version {
            1 => crate::legacy::migrate(bytes)?,
            VERSION => serde_json::from_slice(bytes)?,
            other => bail!("it has format version {other}, and this release reads up to {VERSION}"),
        };
        run.groups.retain(|group| !group.series.is_empty());
        Ok(run)
    }

    /// One line for each subject that failed.
    pub fn failures(&self) -> Vec<String> {
        let lines = self.groups.iter().flat_map(|group| {
            group.series.iter().filter_map(|series| {
                Some(format!(
                    "{}: {} failed: {}",
                    group.title,
                    series.subject.title(),
                    series.failure.as_ref()?
                ))
            })
        });
        lines.collect()
    }
}
