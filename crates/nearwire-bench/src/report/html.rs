//! A report as one page, which loads nothing and has no script.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{Block, READING, Report, Table, slug};

/// `drawings` are the SVG of the report's plots, in order.
pub fn render(report: &Report, drawings: &[String]) -> String {
    let mut drawings = drawings.iter();
    let sections: Vec<_> =
        report.blocks.chunk_by(|_, next| !matches!(next, Block::Heading(_))).collect();
    let name = |section: &[Block]| {
        if let Block::Heading(name) = &section[0] { name.clone() } else { String::new() }
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Nearwire benchmark: " (report.title) }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body {
                h1 { "Nearwire benchmark" }
                p.machine { (report.title) }
                nav {
                    @for section in &sections { a href={ "#" (slug(&name(section))) } { (name(section)) } " " }
                    a href="#machine" { "machine" }
                }
                (list("Advice", &report.advice))
                (list("Noise", &report.machine.warnings))
                (list("Left out", &report.notes))
                h2 { "Reading the figures" }
                p { (READING) }
                p { "A curve joins medians, and its band is their 95% confidence interval, or with fewer than 6 rounds their middle half. Both axes are logarithmic." }
                @for section in &sections {
                    h2 id=(slug(&name(section))) { (name(section)) }
                    @for block in *section {
                        @if let Block::Text(text) = block { p { (text) } }
                        @if let (Block::Plot(plot), Some(svg)) = (block, matches!(block, Block::Plot(_)).then(|| drawings.next()).flatten()) {
                            figure role="img" aria-label=(plot.title()) { (PreEscaped(svg)) }
                        }
                    }
                    @let tables: Vec<_> = section.iter().filter_map(|block| if let Block::Table(table) = block { Some(table) } else { None }).collect();
                    @for (index, one) in tables.iter().filter(|table| table.prominent).enumerate() { (folded(one, index == 0)) }
                    @if tables.iter().any(|table| !table.prominent) {
                        details {
                            summary { "Every case" }
                            @for one in tables.iter().filter(|table| !table.prominent) { (folded(one, false)) }
                        }
                    }
                }
                h2 id="machine" { "machine" }
                div.scroll { table { @for (name, value) in &report.machine.facts { tr { th.left scope="row" { (name) } td { (value) } } } } }
            }
        }
    };
    page.into_string()
}

fn list(title: &str, lines: &[String]) -> Markup {
    html! { @if !lines.is_empty() { h2 { (title) } ul { @for line in lines { li { (line) } } } } }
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
