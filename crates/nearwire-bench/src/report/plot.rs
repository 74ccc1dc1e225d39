//! Plots, as SVG.

use anyhow::Result;
use nearwire_wire::units::format_size;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::Table;
use crate::stats::Spread;
use crate::table;

const WIDTH: u32 = 960;
const LEGEND: u32 = 250;
const FONT: &str = "sans-serif";
/// Paul Tol's "muted" and "vibrant" colours, which stay apart with the usual colour blindnesses.
const COLOURS: [u32; 10] = [
    0x0077bb, 0xee7733, 0x117733, 0xcc3311, 0x332288, 0x33bbee, 0xee3377, 0x999933, 0x882255,
    0x44aa99,
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// A logarithmic axis.
#[derive(Clone)]
pub struct Axis {
    name: &'static str,
    base: f64,
    label: fn(f64) -> String,
}

impl Axis {
    pub fn sizes() -> Self {
        Self { name: "message size", base: 4.0, label: |bytes| format_size(bytes.round() as usize) }
    }

    pub fn times(name: &'static str) -> Self {
        Self { name, base: 10.0, label: |ns| round(table::time(ns)) }
    }

    pub fn counts(name: &'static str) -> Self {
        Self { name, base: 10.0, label: |count| round(table::count(count)) }
    }

    pub fn doublings(name: &'static str) -> Self {
        Self { base: 2.0, ..Self::counts(name) }
    }

    /// A place on it is "one in so many".
    pub fn percentiles() -> Self {
        let label = |rarity: f64| format!("p{}", (1e6 - 1e6 / rarity).round() / 1e4);
        Self { name: "percentile", base: 10.0, label }
    }

    /// Round values that reach from below `low` to above `high`.
    fn ticks(&self, low: f64, high: f64) -> Vec<f64> {
        let powers =
            (low.log(self.base) + 1e-9).floor() as i32..=(high.log(self.base) - 1e-9).ceil() as i32;
        let steps: &[f64] = if self.base == 10.0 && high / low < 300.0 && self.name != "percentile"
        {
            &[1.0, 2.0, 5.0]
        } else {
            &[1.0]
        };
        let all: Vec<_> = powers
            .flat_map(|power| steps.iter().map(move |step| step * self.base.powi(power)))
            .collect();
        let first = all.iter().rposition(|&tick| tick <= low * 1.0001).unwrap_or(0);
        let last = all.iter().position(|&tick| tick >= high * 0.9999).unwrap_or(all.len() - 1);
        all[first..=last.max(first)].to_vec()
    }
}

/// `1.00 µs` as `1 µs`.
fn round(text: String) -> String {
    text.replace(".00", "").replace(".0", "")
}

pub struct Line {
    pub label: String,
    pub points: Vec<(f64, Spread)>,
}

/// It has at least one point, and all its values are positive.
pub struct Curves {
    pub title: String,
    pub axes: [Axis; 2],
    pub lines: Vec<Line>,
}

/// Shares from below -1 up to 1, on a grid.
pub struct Heat {
    pub title: String,
    /// Each axis's name and labels.
    pub x: (&'static str, Vec<String>),
    pub y: (&'static str, Vec<String>),
    /// By row: each share, and whether it surely differs from 0.
    pub cells: Vec<Vec<Option<(f64, bool)>>>,
}

pub enum Plot {
    Curves(Curves),
    Heat(Heat),
}

impl Plot {
    pub fn title(&self) -> &str {
        match self {
            Self::Curves(curves) => &curves.title,
            Self::Heat(heat) => &heat.title,
        }
    }

    pub fn draw(&self) -> Result<String> {
        let height = match self {
            Self::Curves(curves) => (20 * curves.lines.len().min(200) as u32 + 90).max(480),
            Self::Heat(heat) => 40 * heat.cells.len().min(200) as u32 + 130,
        };
        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        area.fill(&WHITE)?;
        let inner = area.margin(8, 0, 0, 0).titled(self.title(), (FONT, 22))?;
        match self {
            Self::Curves(curves) => curves.draw(&inner)?,
            Self::Heat(heat) => heat.draw(&inner)?,
        }
        area.present()?;
        drop((inner, area));
        Ok(svg)
    }
}

impl Curves {
    fn draw(&self, area: &Area<'_>) -> Result<()> {
        let (plot, legend) = area.split_horizontally(WIDTH - LEGEND);
        let points = || self.lines.iter().flat_map(|line| &line.points);
        let span = |values: Vec<f64>| {
            values
                .iter()
                .fold((f64::MAX, 0.0), |(low, high), &value| (value.min(low), value.max(high)))
        };
        let (x, y) = (
            span(points().map(|point| point.0).collect()),
            span(points().flat_map(|point| [point.1.low, point.1.high]).collect()),
        );
        let ([x_axis, y_axis], room) = (&self.axes, 1.15);
        let (mut x_ticks, y_ticks) = (x_axis.ticks(x.0, x.1), y_axis.ticks(y.0, y.1));
        x_ticks.retain(|&tick| (x.0 / room..x.1 * room).contains(&tick));
        if x_ticks.len() < 2 {
            x_ticks = vec![x.0, x.1];
        }
        let y_range = y_ticks[0].min(y.0) / room..y_ticks[y_ticks.len() - 1].max(y.1) * room;
        let mut chart = ChartBuilder::on(&plot)
            .margin(12)
            .margin_right(24)
            .x_label_area_size(45)
            .y_label_area_size(75)
            .build_cartesian_2d(
                (x.0 / room..x.1 * room).log_scale().with_key_points(x_ticks),
                y_range.log_scale().with_key_points(y_ticks),
            )?;
        chart
            .configure_mesh()
            .bold_line_style(RGBColor(225, 228, 232))
            .label_style((FONT, 15))
            .x_desc(x_axis.name)
            .y_desc(y_axis.name)
            .x_label_formatter(&|&x| (x_axis.label)(x))
            .y_label_formatter(&|&y| (y_axis.label)(y))
            .draw()?;
        for (index, line) in self.lines.iter().enumerate() {
            let edge =
                |bound: fn(&Spread) -> f64| line.points.iter().map(move |(x, y)| (*x, bound(y)));
            let band: Vec<_> = edge(|y| y.low).chain(edge(|y| y.high).rev()).collect();
            chart.draw_series([Polygon::new(band, colour(index).mix(0.13))])?;
            let middle: Vec<_> = edge(|y| y.median).collect();
            stroke(chart.plotting_area(), index, middle.clone())?;
            let marked = middle.iter().filter(|_| middle.len() <= 13);
            chart
                .draw_series(marked.map(|&point| Circle::new(point, 3, colour(index).filled())))?;
        }
        // The legend is in the order in which the lines start.
        let mut order: Vec<_> = self.lines.iter().enumerate().collect();
        order.sort_by(|a, b| b.1.points[0].1.median.total_cmp(&a.1.points[0].1.median));
        for ((index, line), top) in order.into_iter().zip((24..).step_by(20)) {
            stroke(&legend, index, vec![(0, top), (30, top)])?;
            legend.draw_text(&line.label, &anchored(15, HPos::Left), (38, top))?;
        }
        Ok(())
    }
}

fn colour(index: usize) -> RGBColor {
    let [_, red, green, blue] = COLOURS[index % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

/// Once the colours are used up, lines are dashed.
fn stroke<C: CoordTranslate>(
    area: &DrawingArea<SVGBackend<'_>, C>,
    index: usize,
    points: Vec<C::From>,
) -> Result<()>
where
    C::From: Clone,
{
    let style = colour(index).stroke_width(2);
    match index / COLOURS.len() {
        0 => area.draw(&PathElement::new(points, style))?,
        lap => area.draw(&plotters::element::DashedPathElement::new(
            points,
            if lap == 1 { 7 } else { 2 },
            4,
            style,
        ))?,
    }
    Ok(())
}

fn anchored(size: u32, side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, size)).pos(Pos::new(side, VPos::Center))
}

impl Heat {
    const KEY: &str =
        "Percent of the whole time, set-up included. In brackets, a tie or too few rounds.";

    fn label(cell: Option<(f64, bool)>) -> String {
        match cell.map(|(share, sure)| ((share * 100.0).round() as i64, sure)) {
            Some((percent, true)) => percent.to_string(),
            Some((percent, false)) => format!("({percent})"),
            None => "-".into(),
        }
    }

    /// The same grid, turned on its side.
    pub(super) fn table(&self) -> Table {
        let titles =
            [format!("{} \\ {}", self.x.0, self.y.0)].into_iter().chain(self.y.1.iter().cloned());
        let row = |(index, name): (usize, &String)| {
            let cells = self.cells.iter().map(|row| Self::label(row.get(index).copied().flatten()));
            [name.clone()].into_iter().chain(cells).collect()
        };
        let rows =
            [titles.collect()].into_iter().chain(self.x.1.iter().enumerate().map(row)).collect();
        Table { notes: vec![Self::KEY.into()], ..Table::new(&self.title, rows) }
    }

    fn draw(&self, area: &Area<'_>) -> Result<()> {
        let (left, top, height) = (100, 12, 40);
        let width = ((WIDTH as i32 - left - 10) / self.x.1.len().max(1) as i32).min(90);
        let bottom = top + height * self.cells.len() as i32;
        for ((row, name), y) in
            self.cells.iter().zip(&self.y.1).zip((top..).step_by(height as usize))
        {
            area.draw_text(name, &anchored(15, HPos::Right), (left - 8, y + height / 2))?;
            for (&cell, x) in row.iter().zip((0..).map(|column| left + column * width)) {
                let (share, sure) = cell.unwrap_or_default();
                let tint = colour(usize::from(share < 0.0))
                    .mix(share.abs().min(1.0) * if sure { 0.75 } else { 0.3 });
                area.draw(&Rectangle::new(
                    [(x, y), (x + width - 1, y + height - 1)],
                    tint.filled(),
                ))?;
                area.draw_text(
                    &Self::label(cell),
                    &anchored(14, HPos::Center),
                    (x + width / 2, y + height / 2),
                )?;
            }
        }
        for (name, column) in self.x.1.iter().zip(0..) {
            area.draw_text(
                name,
                &anchored(14, HPos::Center),
                (left + column * width + width / 2, bottom + 12),
            )?;
        }
        area.draw_text(self.y.0, &anchored(15, HPos::Right), (left - 8, top - 6))?;
        area.draw_text(
            self.x.0,
            &anchored(15, HPos::Center),
            (left + width * self.x.1.len() as i32 / 2, bottom + 34),
        )?;
        let key = format!("Blue is a saving and orange a loss. {}", Self::KEY);
        Ok(area.draw_text(&key, &anchored(15, HPos::Left), (left, bottom + 60))?)
    }
}
