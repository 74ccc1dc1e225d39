//! Turns a run into words, tables and plots, for a terminal or for files.

pub(crate) mod advice;
pub(crate) mod column;
mod compare;
mod csv;
mod html;
mod plot;
mod text;

use std::path::Path;

use anyhow::{Context, Result};

pub(crate) use self::column::column;
pub use self::compare::Comparison;
pub(crate) use self::plot::{Axis, Heat};

use self::column::Column;
use self::plot::{Curves, Line, Plot};
use crate::results::{Group, Run, Series};
use crate::{experiments, stats};

/// A run, explained.
pub struct Report {
    title: String,
    machine: crate::machine::Machine,
    notes: Vec<String>,
    blocks: Vec<Block>,
    advice: Vec<String>,
}

enum Block {
    Heading(String),
    Text(String),
    Table(Table),
    Plot(Plot),
}

pub(crate) struct Table {
    title: String,
    /// The first has the columns' titles.
    rows: Vec<Vec<String>>,
    /// How many columns are aligned left.
    left: usize,
    notes: Vec<String>,
    /// Whether a terminal shows it unasked.
    prominent: bool,
    /// Further tables about the same rows.
    more: Vec<Table>,
}

impl Table {
    pub fn new(title: &str, rows: Vec<Vec<String>>) -> Self {
        Self {
            title: title.into(),
            rows,
            left: 1,
            notes: Vec::new(),
            prominent: true,
            more: Vec::new(),
        }
    }
}

const READING: &str = "\"against best\" is a subject's time over the fastest one's: the median of their ratios in each round, with its 95% confidence interval in brackets. Where that holds 1, it is a tie. wait says whether a side spins, sleeps, or with auto, spins while that pays. CPU time counts both sides, unless its experiment says otherwise.";

impl Report {
    /// Has each experiment explain its groups.
    pub fn of(run: &Run) -> Self {
        let [first, second] = run.machine.cpus;
        let title = format!("{}, CPUs {first} and {second}", run.machine.summary);
        let mut report = Self {
            title,
            machine: run.machine.clone(),
            notes: run.notes.clone(),
            blocks: Vec::new(),
            advice: Vec::new(),
        };
        if run.interrupted {
            report
                .notes
                .push("The run was interrupted. These are the rounds that it had finished.".into());
        }
        let groups: Vec<_> = run.groups.iter().collect();
        for alike in groups.chunk_by(|a, b| a.job().experiment == b.job().experiment) {
            let name = &alike[0].job().experiment;
            report.blocks.push(Block::Heading(name.clone()));
            match experiments::find(name) {
                Some(experiment) => (experiment.explain)(alike, &mut report),
                None => alike.iter().for_each(|group| report.group(group, &[column::TIME], true)),
            }
        }
        report
    }

    /// For a terminal, in 100 columns. With `details`, it has every table.
    pub fn to_text(&self, details: bool) -> String {
        text::render(self, details)
    }

    /// Writes `report.html`, `rounds.csv` and an SVG file for each plot into `directory`.
    pub fn save(&self, run: &Run, directory: &Path) -> Result<()> {
        let mut drawings = Vec::new();
        for block in &self.blocks {
            if let Block::Plot(plot) = block {
                drawings
                    .push(plot.draw().with_context(|| format!("cannot draw {:?}", plot.title()))?);
                write(
                    directory,
                    &format!("{}.svg", slug(plot.title())),
                    drawings[drawings.len() - 1].as_bytes(),
                )?;
            }
        }
        write(directory, "rounds.csv", &csv::render(run)?)?;
        write(directory, "report.html", html::render(self, &drawings).as_bytes())
    }

    pub(crate) fn text(&mut self, text: &str) {
        self.blocks.push(Block::Text(text.into()));
    }

    pub(crate) fn advise(&mut self, sentence: String) {
        self.advice.push(sentence);
    }

    pub(crate) fn table(&mut self, table: Table) {
        self.blocks.push(Block::Table(table));
    }

    /// A row for each subject, fastest first.
    pub(crate) fn group(&mut self, group: &Group, columns: &[Column], prominent: bool) {
        self.table(Table { prominent, ..column::table(group, columns) });
    }

    /// A row for each group, with how many times as fast `ours` is as others. Each column has its
    /// title, the other subject, and the time that they are compared by.
    pub(crate) fn against(
        &mut self,
        groups: &[&Group],
        ours: &str,
        columns: &[(&str, &str, &str)],
    ) {
        let cell = |group: &Group, &(_, other, figure): &(&str, &str, &str)| {
            let times = |name| {
                Some(
                    group.series.iter().find(|series| series.subject.name == name)?.figures(figure),
                )
            };
            let ratios = stats::ratios(&times(other)?, &times(ours)?);
            match stats::verdict(&ratios) {
                Some(found) => {
                    Some(format!("{:.2} ({:.2}-{:.2})", found.median, found.low, found.high))
                }
                None => stats::median(ratios).map(|only| format!("{only:.2} (unsure)")),
            }
        };
        let mut rows = vec![
            [""].into_iter()
                .chain(columns.iter().map(|column| column.0))
                .map(String::from)
                .collect(),
        ];
        for group in groups {
            let cells: Vec<_> = columns.iter().map(|column| cell(group, column)).collect();
            if cells.iter().any(Option::is_some) {
                let cells = cells.into_iter().map(|cell| cell.unwrap_or("-".into()));
                rows.push([group.title.clone()].into_iter().chain(cells).collect());
            }
        }
        let others = match columns {
            [first, rest @ ..] if rest.iter().all(|column| column.1 == first.1) => first.1,
            _ => "the others",
        };
        if rows.len() > 1 {
            self.table(Table::new(&format!("How many times as fast {ours} is as {others}"), rows));
        }
    }

    pub(crate) fn heat(&mut self, heat: Heat) {
        self.table(heat.table());
        self.blocks.push(Block::Plot(Plot::Heat(heat)));
    }

    /// A line for each subject. `point` gives its place on the x axis, and a value for each round.
    pub(crate) fn curves(
        &mut self,
        title: &str,
        groups: &[&Group],
        axes: [&Axis; 2],
        point: impl Fn(&Series) -> Option<(f64, Vec<f64>)>,
    ) {
        let mut lines: Vec<Line> = Vec::new();
        for series in groups.iter().flat_map(|group| &group.series) {
            let Some((x, values)) = point(series) else { continue };
            let band =
                if values.len() < 6 { stats::spread(values) } else { stats::interval(&values) };
            let label = text::tame(&series.subject.curve());
            let index = lines.iter().position(|line| line.label == label).unwrap_or_else(|| {
                lines.push(Line { label, points: Vec::new() });
                lines.len() - 1
            });
            lines[index].points.extend(band.map(|band| (x, band)));
        }
        self.lines(title.into(), axes, lines);
    }

    /// How the times of single messages are spread, out into their tail.
    pub(crate) fn distribution(
        &mut self,
        group: &Group,
        what: &'static str,
        shown: impl Fn(&Series) -> bool,
    ) {
        let line = |series: &Series| {
            let point = |step: i32| {
                let rarity = 2.0 * 10f64.powf(f64::from(step) / 10.0);
                let ns = series.latency.quantile(1.0 - 1.0 / rarity)?;
                Some((rarity, stats::Spread { low: ns, median: ns, high: ns }))
            };
            Line {
                label: text::tame(&series.subject.curve()),
                points: (0..38).map_while(point).collect(),
            }
        };
        let lines = group.series.iter().filter(|series| shown(series)).map(line).collect();
        self.lines(
            format!("{}: distribution", text::tame(&group.title)),
            [&Axis::percentiles(), &Axis::times(what)],
            lines,
        );
    }

    fn lines(&mut self, title: String, axes: [&Axis; 2], mut lines: Vec<Line>) {
        let drawable = |value: f64| (1e-3..1e18).contains(&value);
        lines.iter_mut().for_each(|line| {
            line.points.retain(|&(x, y)| [x, y.low, y.high].into_iter().all(drawable))
        });
        lines.retain(|line| !line.points.is_empty());
        if !lines.is_empty() {
            self.blocks.push(Block::Plot(Plot::Curves(Curves {
                title,
                axes: axes.map(Axis::clone),
                lines,
            })));
        }
    }
}

impl Run {
    /// Writes `run.json` into `directory`.
    pub fn save(&self, directory: &Path) -> Result<()> {
        write(directory, "run.json", &serde_json::to_vec(self)?)
    }
}

/// Replaces a file whole, or leaves it as it was.
fn write(directory: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let (path, partial) = (directory.join(name), directory.join(format!(".{name}.partial")));
    let written = std::fs::write(&partial, bytes).and_then(|()| std::fs::rename(&partial, &path));
    written
        .inspect_err(|_| _ = std::fs::remove_file(&partial))
        .with_context(|| format!("cannot write {path:?}"))
}

/// A title as the name of a file or an anchor.
fn slug(title: &str) -> String {
    let lower = title.to_lowercase().replace(',', "");
    let words = lower.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").chars().take(120).collect()
}
