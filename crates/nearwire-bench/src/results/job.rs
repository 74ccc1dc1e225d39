//! One round of one subject: what to do, and what came of it.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::latency::Latency;

/// The first argument of a worker process. The second is its job, for [`Job::parse`].
pub const WORKER: &str = "bench-worker";

/// One round of one subject.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The experiment's name.
    pub experiment: String,
    /// Which form of it, if it has several.
    #[serde(default)]
    pub variant: String,
    /// What is measured, such as an unnamed address.
    pub subject: String,
    /// Where the subject's server listens. It may hold credentials, so it is cleared before saving.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub address: String,
    /// The bytes in each message, at least 4.
    pub size: usize,
    /// The experiment's other settings, such as `slots`.
    #[serde(default)]
    pub numbers: BTreeMap<String, u64>,
    /// The CPUs of the process that leads and of the one that follows.
    pub cpus: [usize; 2],
    /// How long to measure, unless the work is a fixed count. Warming up adds a quarter.
    pub duration: Duration,
}

impl Job {
    /// Reads a worker's argument.
    pub fn parse(argument: &str) -> Result<Self> {
        serde_json::from_str(argument).context("the worker's job is not valid")
    }

    /// The command that starts this program again as a worker with this job.
    pub fn command(&self) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([WORKER, &serde_json::to_string(self)?]);
        Ok(command)
    }

    /// A number among its subject's options, such as the 16 of `iceoryx2?queue=16`.
    pub fn option(&self, name: &str) -> Option<usize> {
        let mut options = super::subject::options(&self.subject).split('&');
        options.find_map(|option| option.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
    }

    /// One of the `numbers`, or 0.
    pub fn number(&self, name: &str) -> u64 {
        self.numbers.get(name).copied().unwrap_or(0)
    }

    /// The same job with one of its `numbers` set.
    pub fn with(mut self, name: &str, number: u64) -> Self {
        self.numbers.insert(name.into(), number);
        self
    }

    /// Whether two jobs ask the same of their subjects.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.experiment, &self.variant, self.size, &self.numbers)
            == (&other.experiment, &other.variant, other.size, &other.numbers)
    }
}

/// The variant of a job that only starts its subject's shared server, and leaves it running. Its
/// figures are the server's `port` and `pid`, which later jobs get as the address `PORT PID`.
pub const START_SERVER: &str = "start server";

/// The figures of one round, by name. `ns` is the time that subjects are compared by.
pub type Figures = BTreeMap<String, f64>;

/// What a round measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub(crate) figures: Figures,
    /// The times of single messages, if it took any.
    pub latency: Latency,
}

impl Sample {
    /// A round in which `messages` took `ns` each.
    pub(crate) fn new(ns: f64, messages: u64) -> Self {
        Self::default().with("ns", ns).with("messages", messages as f64)
    }

    /// Adds a figure, unless its value is `None`.
    pub fn with(mut self, name: &str, value: impl Into<Option<f64>>) -> Self {
        self.figures.extend(value.into().map(|value| (name.into(), value)));
        self
    }

    /// Adds the times of single messages, and their percentiles as figures.
    pub(crate) fn with_latency(mut self, latency: Latency) -> Self {
        for (name, share) in
            [("p50_ns", 0.5), ("p99_ns", 0.99), ("p999_ns", 0.999), ("max_ns", 1.0)]
        {
            self = self.with(name, latency.quantile(share));
        }
        Self { latency, ..self }
    }
}

/// What a worker prints.
#[derive(Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// The job ran.
    Done(Sample),
    /// This machine's limits do not allow the job, for this reason.
    Skipped(String),
}
