//! A report as one page, which loads nothing and has no script.

use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::document::{READING, Report};
use super::table::Table;

/// `drawings` are the SVG of the report's plots, in order.
pub fn render(report: &Report<'_>, drawings: &[String]) -> String {
    let mut drawings = drawings.iter();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Nearwire benchmark: " (report.title()) }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body {
                h1 { "Nearwire benchmark" }
                p.machine { (report.title()) }
                nav {
                    @for section in &report.sections { a href={ "#" (slug(&section.name)) } { (section.name) } " " }
                    a href="#machine" { "machine" }
                }
                @for (title, lines) in report.lists() {
                    h2 { (title) }
                    ul { @for line in lines { li { (line) } } }
                }
                h2 { "Reading the figures" }
                p { (READING) }
                p { "A curve joins medians, and its band is their 95% confidence interval, or with fewer than 6 rounds their middle half. Both axes are logarithmic." }
                @for section in &report.sections {
                    h2 id=(slug(&section.name)) { (section.name) }
                    @if let Some(text) = &section.introduction { p { (text) } }
                    @for (plot, svg) in section.plots.iter().zip(&mut drawings) {
                        figure role="img" aria-label=(plot.title) { (PreEscaped(svg)) }
                    }
                    @let (cases, main): (Vec<_>, Vec<_>) = section.tables.iter().partition(|table| table.is_detail);
                    @for (index, table) in main.iter().enumerate() { (folded(table, index == 0)) }
                    @if !cases.is_empty() {
                        details {
                            summary { "Every case" }
                            @for table in cases { (folded(table, false)) }
                        }
                    }
                }
                h2 id="machine" { "machine" }
                div.scroll { table { @for (name, value) in &report.run.machine.facts { tr { th.left scope="row" { (name) } td { (value) } } } } }
            }
        }
    };
    page.into_string()
}

/// A title as the name of a file or an anchor.
pub fn slug(title: &str) -> String {
    let lower = title.to_lowercase().replace(',', "");
    let words = lower.split(|c: char| !c.is_ascii_alphanumeric());
    words.filter(|word| !word.is_empty()).join("-").chars().take(120).collect()
}

fn folded(one: &Table, open: bool) -> Markup {
    html! {
        details open[open] {
            summary { (one.title) }
            (table(one))
            @for more in &one.more { h3 { (more.title) } (table(more)) }
        }
    }
}

fn table(table: &Table) -> Markup {
    html! {
        div.scroll {
            table {
                @for (number, row) in table.rows.iter().enumerate() {
                    tr {
                        @for (column, cell) in row.iter().enumerate() {
                            @if number == 0 { th.left[column < table.left] scope="col" { (cell) } }
                            @else { td.left[column < table.left] { (cell) } }
                        }
                    }
                }
            }
        }
        @for note in &table.notes { p.note { (note) } }
    }
}
