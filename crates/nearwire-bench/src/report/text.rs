//! A report for a terminal.

use super::{Block, READING, Report, Table};
use crate::table;

const WIDTH: usize = 100;

pub fn render(report: &Report, details: bool) -> String {
    let mut parts = vec![wrap(&report.title, "")];
    let facts = report.machine.facts.iter().map(|(name, value)| vec![name.clone(), value.clone()]);
    if details {
        parts.push(show(&Table { left: 2, ..Table::new("The machine", facts.collect()) }));
    }
    for block in &report.blocks {
        match block {
            Block::Heading(name) => parts.push(wrap(&format!("== {name}"), "")),
            Block::Text(text) => parts.push(wrap(text, "")),
            Block::Table(table)
                if table.prominent || details || table.more.iter().any(|more| more.prominent) =>
            {
                parts.push(show(table));
                parts.extend(table.more.iter().filter(|more| more.prominent || details).map(show));
            }
            Block::Table(_) | Block::Plot(_) => {}
        }
    }
    parts.push(wrap(READING, ""));
    for (title, lines) in [
        ("Left out", &report.notes),
        ("Noise", &report.machine.warnings),
        ("Advice", &report.advice),
    ] {
        if !lines.is_empty() {
            parts.push(format!(
                "{title}\n{}",
                lines.iter().map(|line| wrap(line, "- ")).collect::<String>()
            ));
        }
    }
    parts.join("\n")
}

/// A saved run may be anyone's, and its text must not steer a terminal or break an SVG file.
pub fn tame(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect()
}

pub fn wrap(text: &str, bullet: &str) -> String {
    let indent = " ".repeat(bullet.len());
    let options = textwrap::Options::new(WIDTH).initial_indent(bullet).subsequent_indent(&indent);
    textwrap::fill(&tame(text), options.word_splitter(textwrap::WordSplitter::NoHyphenation)) + "\n"
}

/// A first cell that would push its row past the width gets a line of its own.
pub fn show(table: &Table) -> String {
    let mut rows: Vec<Vec<_>> =
        table.rows.iter().map(|row| row.iter().map(|cell| tame(cell)).collect()).collect();
    let labels: Vec<_> = rows
        .iter_mut()
        .map(|row| row.first_mut().map(std::mem::take).unwrap_or_default())
        .collect();
    let (rest, width) = (table::layout(&rows, table.left), |text: &str| text.chars().count());
    let room = WIDTH.saturating_sub(rest.lines().map(width).max().unwrap_or(0));
    let column =
        labels.iter().map(|label| width(label)).filter(|&width| width <= room).max().unwrap_or(0);
    let line = |(label, rest): (&String, &str)| match width(label) <= column {
        _ if width(rest) > WIDTH => wrap(&format!("{label}{rest}"), ""),
        true => format!("{label:column$}{rest}\n"),
        false => format!("{}{:column$}{rest}\n", wrap(label, ""), ""),
    };
    let notes = table.notes.iter().map(|note| wrap(note, "  "));
    [wrap(&table.title, "")]
        .into_iter()
        .chain(labels.iter().zip(rest.lines()).map(line))
        .chain(notes)
        .collect()
}
