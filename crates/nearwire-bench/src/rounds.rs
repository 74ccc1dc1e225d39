//! Runs jobs in alternating rounds.

use indicatif::{ProgressBar, ProgressStyle};
use nearwire_wire::units::format_size;
use serde::Serialize;

use crate::stats::spread;
use crate::{Job, Outcome};

/// All rounds of one job.
#[derive(Clone, Debug, Serialize)]
pub struct Series {
    /// What was run.
    pub job: Job,
    /// One outcome for each round, in order. Empty after a failure.
    pub outcomes: Vec<Outcome>,
    /// Why the job was given up.
    pub failure: Option<String>,
}

impl Series {
    /// One figure of every round.
    pub fn figures(&self, figure: impl Fn(&Outcome) -> f64) -> Vec<f64> {
        self.outcomes.iter().map(figure).collect()
    }

    /// The median of one figure over the rounds.
    pub fn median(&self, figure: impl Fn(&Outcome) -> f64) -> Option<f64> {
        spread(self.figures(figure)).map(|spread| spread.median)
    }
}

/// Runs every job once in each round, with a progress bar if standard error is a terminal. Every
/// other round runs backwards, so that no job always follows the same one. A job that fails is
/// dropped, and the others go on.
pub fn alternate(jobs: Vec<Job>, rounds: usize) -> Vec<Series> {
    let bar = ProgressBar::new((jobs.len() * rounds) as u64);
    if let Ok(style) = ProgressStyle::with_template("{bar:40} {percent:>3}%, {eta} left  {msg}") {
        bar.set_style(style);
    }
    let new = |job| Series { job, outcomes: Vec::new(), failure: None };
    let mut all: Vec<_> = jobs.into_iter().map(new).collect();
    for round in 0..rounds {
        for step in 0..all.len() {
            let index = if round % 2 == 0 { step } else { all.len() - 1 - step };
            let series = &mut all[index];
            bar.set_message(format!("{}, {}", series.job.subject, format_size(series.job.size)));
            match series.failure.is_none().then(|| series.job.run()) {
                Some(Ok(outcome)) => series.outcomes.push(outcome),
                Some(Err(error)) => {
                    series.outcomes.clear();
                    series.failure = Some(format!("{error:#}"));
                }
                None => {}
            }
            bar.inc(1);
        }
    }
    bar.finish_and_clear();
    all
}
