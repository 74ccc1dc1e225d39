//! What changed between two runs.

use super::table::{Table, or_dash, wrap};
use crate::results::run::{Run, Series};
use crate::results::stats;
use crate::table;

const UNPAIRED: &str = "Rounds of different runs are not pairs, so whatever changed in the machine between them shows as a change too. \"core moved\" marks a row whose core-to-core round trip differed by half or more.";

/// Two runs side by side.
#[derive(Default)]
pub struct Comparison {
    /// For a terminal.
    pub text: String,
    /// How many rows both runs have.
    pub compared: usize,
    /// The rows that are surely slower by more than the tolerance, or that have begun to fail.
    pub regressions: usize,
    /// The rows with too few rounds to tell, or with none.
    pub unsure: usize,
}

impl Comparison {
    /// Compares `after` with `before`. `tolerance` is the share by which a row may be slower.
    pub fn new(before: &Run, after: &Run, tolerance: f64) -> Self {
        let (mut found, mut text) = (Self::default(), String::new());
        for group in &after.groups {
            let header = ["", "before", "after", "change", "95% interval", ""];
            let mut table = Table::new(&group.title, header);
            for new in &group.series {
                let title = new.subject.title();
                let is_same =
                    |old: &&Series| old.job.is_like(&new.job) && old.subject.title() == title;
                if let Some(old) = before.series().find(is_same) {
                    table.push(title, found.compare(old, new, tolerance));
                }
            }
            if table.rows.len() > 1 {
                text += &(table.to_text() + "\n");
            }
        }
        let Self { compared, regressions, unsure, .. } = found;
        let [only_before, only_after] =
            [before, after].map(|run| run.series().count().saturating_sub(compared));
        let mut notes = vec![format!(
            "Of {compared} rows, {regressions} are slower by more than {} or have begun to fail, and {unsure} have too few rounds to tell. {only_before} are only in the first run, and {only_after} only in the second.",
            table::percent(tolerance),
        )];
        let duration = |run: &Run| run.groups.first().map(|group| group.job().duration);
        if before.machine.cpus != after.machine.cpus || duration(before) != duration(after) {
            notes.push("The runs differ in their CPUs, or in how long a round is.".into());
        }
        let (old, new) = (&before.machine.summary, &after.machine.summary);
        if old != new {
            notes.push(format!("The machines differ: {old} and {new}."));
        }
        notes.push(UNPAIRED.into());
        text.extend(notes.iter().map(|note| wrap(note, "")));
        Self { text, ..found }
    }

    /// Counts one row, and gives its cells.
    fn compare(&mut self, old: &Series, new: &Series, tolerance: f64) -> [String; 5] {
        let ratio = stats::unpaired_ratio(&new.figures("ns"), &old.figures("ns"));
        let (old_ns, new_ns) = (old.median("ns"), new.median("ns"));
        let verdict = match ratio {
            _ if new.failure.is_some() && old.failure.is_none() => "FAILS",
            _ if old_ns.is_none() || new_ns.is_none() => "not measured",
            None => "too few rounds",
            Some(ratio) if ratio.low > 1.0 + tolerance => "SLOWER",
            Some(ratio) if ratio.is_tie() => "tie",
            Some(ratio) if ratio.median < 1.0 => "faster",
            Some(_) => "slower",
        };
        self.compared += 1;
        self.regressions += usize::from(matches!(verdict, "FAILS" | "SLOWER"));
        self.unsure += usize::from(matches!(verdict, "too few rounds" | "not measured"));
        let cores = old.median("core_ns").zip(new.median("core_ns"));
        let moved = cores.is_some_and(|(old, new)| old.max(new) >= 1.5 * old.min(new));
        let ratio_of_medians = new_ns.zip(old_ns).map(|(new, old)| new / old);
        [
            or_dash(old_ns.map(table::time)),
            or_dash(new_ns.map(table::time)),
            or_dash(ratio.map(|ratio| ratio.median).or(ratio_of_medians).map(change)),
            or_dash(ratio.map(|ratio| format!("{} to {}", change(ratio.low), change(ratio.high)))),
            format!("{verdict}{}", if moved { ", core moved" } else { "" }),
        ]
    }
}

/// A ratio as a signed percentage.
fn change(ratio: f64) -> String {
    format!("{}{}", if ratio < 1.0 { "" } else { "+" }, table::percent(ratio - 1.0))
}
