//! A whole report, and how a terminal shows it.

use itertools::chain;

use super::section::Section;
use super::table::{Table, wrap};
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

    /// The report in 100 columns. With `details`, it has every table.
    pub fn to_text(&self, details: bool) -> String {
        let mut parts = vec![wrap(&self.title(), "")];
        if details {
            let mut facts = Table { title: "The machine".into(), left: 2, ..Table::default() };
            for (name, value) in &self.run.machine.facts {
                facts.push(name, [value.clone()]);
            }
            parts.push(facts.to_text());
        }
        let is_shown = |table: &&Table| details || !table.is_detail;
        for section in &self.sections {
            parts.push(wrap(&format!("== {}", section.name), ""));
            parts.extend(section.introduction.iter().map(|text| wrap(text, "")));
            for table in &section.tables {
                let more = || table.more.iter().filter(is_shown);
                if is_shown(&table) || more().next().is_some() {
                    parts.extend(chain([table], more()).map(Table::to_text));
                }
            }
        }
        parts.push(wrap(READING, ""));
        // The advice comes last, so that it is still on the screen.
        for (title, lines) in self.lists().iter().rev() {
            let items: String = lines.iter().map(|line| wrap(line, "- ")).collect();
            parts.push(format!("{title}\n{items}"));
        }
        parts.join("\n")
    }
}
