//! Every round as a row of CSV.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::chain;

use crate::results::run::{Run, Series};

pub fn render(run: &Run) -> Result<Vec<u8>> {
    let numbers: BTreeSet<_> = run.series().flat_map(|series| series.job.numbers.keys()).collect();
    let rounds = run.series().flat_map(|series| &series.rounds);
    let figures: BTreeSet<_> = rounds.flat_map(|round| round.keys()).collect();
    let mut csv = ::csv::Writer::from_writer(Vec::new());
    let titles = ["experiment", "variant", "subject", "wait", "size", "round"].map(text);
    csv.write_record(chain(titles, chain(&numbers, &figures).map(|name| text(name))))?;
    for Series { job, subject, rounds, .. } in run.series() {
        for (round, ordinal) in rounds.iter().zip(1..) {
            let words =
                [&job.experiment, &job.variant, &subject.title(), &subject.wait].map(|it| text(it));
            let numbers = numbers.iter().map(|&name| job.numbers.get(name).map(u64::to_string));
            let figures = figures.iter().map(|&name| round.get(name).map(f64::to_string));
            let values = numbers.chain(figures).map(Option::unwrap_or_default);
            csv.write_record(chain!(words, [job.size, ordinal].map(|it| it.to_string()), values))?;
        }
    }
    Ok(csv.into_inner()?)
}

/// Keeps a spreadsheet from taking a word for a formula.
fn text(word: &str) -> String {
    let risky = word.starts_with(['=', '+', '-', '@', '\t', '\r']);
    format!("{}{word}", if risky { "'" } else { "" })
}
