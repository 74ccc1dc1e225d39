//! What changed between two runs.

use super::{Table, text};
use crate::results::{Run, Series};
use crate::{stats, table};

/// Two runs side by side.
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
    /// Holds `after` against `before`. `tolerance` is the share by which a row may be slower.
    pub fn new(before: &Run, after: &Run, tolerance: f64) -> Self {
        let mut whole = Self { text: String::new(), compared: 0, regressions: 0, unsure: 0 };
        let all = |run: &'_ Run| run.groups.iter().flat_map(|group| &group.series).count();
        for group in &after.groups {
            let mut rows = vec![
                ["", "before", "after", "change", "95% interval", ""].map(String::from).to_vec(),
            ];
            for new in &group.series {
                let same = |old: &&Series| {
                    old.job.is_like(&new.job) && old.subject.title() == new.subject.title()
                };
                let old = before.groups.iter().flat_map(|group| &group.series).find(same);
                rows.extend(old.map(|old| whole.row(old, new, tolerance)));
            }
            if rows.len() > 1 {
                whole.text += &(text::show(&Table::new(&group.title, rows)) + "\n");
            }
        }
        let Self { compared, regressions, unsure, .. } = whole;
        let mut notes = vec![format!(
            "Of {compared} rows, {regressions} are slower by more than {} or have begun to fail, and {unsure} have too few rounds to tell. {} are only in the first run, and {} only in the second.",
            table::percent(tolerance),
            all(before).saturating_sub(compared),
            all(after) - compared,
        )];
        let setup =
            |run: &Run| (run.machine.cpus, run.groups.first().map(|group| group.job().duration));
        if setup(before) != setup(after) {
            notes.push("The runs differ in their CPUs, or in how long a round is.".into());
        }
        if before.machine.summary != after.machine.summary {
            notes.push(format!(
                "The machines differ: {} and {}.",
                before.machine.summary, after.machine.summary
            ));
        }
        notes.push("Rounds of different runs are not pairs, so whatever changed in the machine between them shows as a change too. \"core moved\" marks a row whose core-to-core round trip differed by half or more.".into());
        whole.text.extend(notes.iter().map(|note| text::wrap(note, "")));
        whole
    }

    fn row(&mut self, old: &Series, new: &Series, tolerance: f64) -> Vec<String> {
        let ratio = stats::unpaired_ratio(&new.figures("ns"), &old.figures("ns"));
        let times = [old, new].map(|series| series.median("ns"));
        let verdict = match ratio {
            _ if new.failure.is_some() && old.failure.is_none() => "FAILS",
            _ if times.contains(&None) => "not measured",
            None => "too few rounds",
            Some(ratio) if ratio.low > 1.0 + tolerance => "SLOWER",
            Some(ratio) if ratio.is_tie() => "tie",
            Some(ratio) => {
                if ratio.median < 1.0 {
                    "faster"
                } else {
                    "slower"
                }
            }
        };
        self.compared += 1;
        self.regressions += usize::from(matches!(verdict, "FAILS" | "SLOWER"));
        self.unsure += usize::from(matches!(verdict, "too few rounds" | "not measured"));
        let cores = old.median("core_ns").zip(new.median("core_ns"));
        let moved = cores.is_some_and(|(old, new)| old.max(new) >= 1.5 * old.min(new));
        let change = |ratio: f64| {
            format!("{}{}", if ratio < 1.0 { "" } else { "+" }, table::percent(ratio - 1.0))
        };
        let [before, after] = times.map(|ns| ns.map_or("-".into(), table::time));
        vec![
            new.subject.title(),
            before,
            after,
            ratio
                .map(|ratio| ratio.median)
                .or(times[1].zip(times[0]).map(|(new, old)| new / old))
                .map_or("-".into(), change),
            ratio.map_or("-".into(), |ratio| {
                format!("{} to {}", change(ratio.low), change(ratio.high))
            }),
            format!("{verdict}{}", if moved { ", core moved" } else { "" }),
        ]
    }
}
