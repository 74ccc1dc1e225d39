//! Every round as a row of CSV.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::results::Run;

pub fn render(run: &Run) -> Result<Vec<u8>> {
    let all = || run.groups.iter().flat_map(|group| &group.series);
    let numbers: BTreeSet<_> = all().flat_map(|series| series.job.numbers.keys()).collect();
    let figures: BTreeSet<_> =
        all().flat_map(|series| &series.rounds).flat_map(|round| round.keys()).collect();
    let mut csv = ::csv::Writer::from_writer(Vec::new());
    let titles = ["experiment", "variant", "subject", "wait", "size", "round"].into_iter();
    csv.write_record(
        titles.chain(numbers.iter().chain(&figures).map(|name| name.as_str())).map(text),
    )?;
    for series in all() {
        let job = &series.job;
        for (index, round) in series.rounds.iter().enumerate() {
            let words =
                [&job.experiment, &job.variant, &series.subject.title(), &series.subject.wait]
                    .map(|word| text(word));
            let numbers = numbers.iter().map(|&name| job.numbers.get(name).map(u64::to_string));
            let figures = figures.iter().map(|&name| round.get(name).map(f64::to_string));
            let places = [job.size, index + 1].map(|number| number.to_string());
            csv.write_record(
                words
                    .into_iter()
                    .chain(places)
                    .chain(numbers.chain(figures).map(Option::unwrap_or_default)),
            )?;
        }
    }
    Ok(csv.into_inner()?)
}

/// Keeps a spreadsheet from taking a word for a formula.
fn text(word: &str) -> String {
    let risky = word.starts_with(['=', '+', '-', '@', '\t', '\r']);
    format!("{}{word}", if risky { "'" } else { "" })
}
