//! A whole report, apart from how it is shown.

use super::section::Section;
use crate::results::run::Run;

/// How to read the tables.
pub const READING: &str = "\"against best\" is a subject's time over the fastest one's: the median of their ratios in each round, with its 95% confidence interval in brackets. Where that holds 1, it is a tie. wait says whether a side spins, sleeps, or with auto, spins while that pays. CPU time counts both sides, unless its experiment says otherwise.";
const INTERRUPTED: &str = "The run was interrupted. These are the rounds that it had finished.";

/// A run, explained.
pub struct Report<'a> {
    pub(crate) run: &'a Run,
    pub(crate) sections: Vec<Section>,
}

impl Report<'_> {
    pub(super) fn title(&self) -> String {
        let [first, second] = self.run.machine.cpus;
        format!("{}, CPUs {first} and {second}", self.run.machine.summary)
    }

    /// The lists of sentences that are not empty, each with its title. The most useful comes first.
    pub(super) fn lists(&self) -> Vec<(&str, Vec<String>)> {
        let advice = self.sections.iter().flat_map(|section| section.advice.clone()).collect();
        let mut left_out = self.run.notes.clone();
        left_out.extend(self.run.interrupted.then(|| INTERRUPTED.into()));
        let noise = self.run.machine.warnings.clone();
        let lists = [("Advice", advice), ("Noise", noise), ("Left out", left_out)];
        lists.into_iter().filter(|(_, lines)| !lines.is_empty()).collect()
    }
}
