//! One round of one subject: what to do, and what came of it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::latency::Latency;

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
    /// Where a subject is that is running already. It may hold credentials, and is not saved.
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

/// The figures of one round, by name. `ns` is the time that subjects are compared by.
pub type Figures = BTreeMap<String, f64>;

/// What a round measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// Its figures.
    pub figures: Figures,
    /// The times of single messages, if it took any.
    pub latency: Latency,
}

impl Sample {
    /// Adds a figure.
    pub fn with(mut self, name: &str, value: f64) -> Self {
        self.figures.insert(name.into(), value);
        self
    }

    /// Adds the times of single messages, and their percentiles as figures.
    pub fn with_latency(mut self, latency: Latency) -> Self {
        for (name, quantile) in
            [("p50_ns", 0.5), ("p99_ns", 0.99), ("p999_ns", 0.999), ("max_ns", 1.0)]
        {
            self.figures.extend(latency.quantile(quantile).map(|ns| (name.into(), ns)));
        }
        Self { latency, ..self }
    }
}

/// What a worker prints.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done(Sample),
    /// This machine's limits do not allow the job, for this reason.
    Skipped(String),
}
