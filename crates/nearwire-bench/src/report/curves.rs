//! Plots with a line for each subject.

use anyhow::{Context, Result};
use itertools::Itertools;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::axis::Axis;
use super::plot::{Area, COLOURS, FONT, Plot, WIDTH, anchored, colour};
use super::section::Section;
use super::table::printable;
use crate::results::run::{Group, Series};
use crate::results::stats::{self, Spread};

const LEGEND_WIDTH: u32 = 250;
/// Each axis reaches this many times past the values on it.
const MARGIN: f64 = 1.15;

struct Line {
    label: String,
    /// Each x, with the median and the band around it.
    points: Vec<(f64, Spread)>,
}

impl Section {
    /// Plots a line for each subject. `point` gives a series' x and a y for each of its rounds.
    pub fn plot_curves(
        &mut self,
        title: &str,
        groups: &[&Group],
        axes: [Axis; 2],
        point: impl Fn(&Series) -> Option<(u64, Vec<f64>)>,
    ) {
        let mut lines: Vec<Line> = Vec::new();
        for series in groups.iter().flat_map(|group| &group.series) {
            let Some((x, ys)) = point(series) else { continue };
            let band = if ys.len() < 6 { stats::spread(ys) } else { stats::interval(&ys) };
            let (label, point) = (series.subject.curve(), band.map(|band| (x as f64, band)));
            match lines.iter_mut().find(|line| line.label == label) {
                Some(line) => line.points.extend(point),
                None => lines.push(Line { label, points: Vec::from_iter(point) }),
            }
        }
        self.plot_lines(title, axes, lines);
    }

    /// Plots the times of single messages by percentile, from the median to about p99.99.
    pub fn plot_distribution(&mut self, group: &Group, y: Axis, is_shown: fn(&Series) -> bool) {
        let line = |series: &Series| {
            let point = |step: i32| {
                let one_in = 2.0 * 10f64.powf(f64::from(step) / 10.0);
                let ns = series.latency.quantile(1.0 - 1.0 / one_in)?;
                Some((one_in, Spread { low: ns, median: ns, high: ns }))
            };
            Line { label: series.subject.curve(), points: (0..38).map_while(point).collect() }
        };
        let lines = group.series.iter().filter(|series| is_shown(series)).map(line).collect();
        self.plot_lines(&format!("{}: distribution", group.title), [Axis::percentiles(), y], lines);
    }

    fn plot_lines(&mut self, title: &str, axes: [Axis; 2], mut lines: Vec<Line>) {
        // A saved run may hold any number, and a logarithmic axis takes only positive, finite ones.
        let is_drawable = |value: &f64| (1e-3..1e18).contains(value);
        for line in &mut lines {
            line.points.retain(|&(x, y)| [x, y.low, y.high].iter().all(is_drawable));
        }
        lines.retain(|line| !line.points.is_empty());
        if !lines.is_empty() {
            let height = (20 * lines.len().min(200) as u32 + 90).max(480);
            let draw = Box::new(move |area: &Area<'_>| draw(area, axes, &lines));
            self.plots.push(Plot { title: printable(title), height, draw });
        }
    }
}

fn draw(area: &Area<'_>, [x_axis, y_axis]: [Axis; 2], lines: &[Line]) -> Result<()> {
    let (plot, legend) = area.split_horizontally(WIDTH - LEGEND_WIDTH);
    let points = || lines.iter().flat_map(|line| &line.points);
    let xs = points().map(|&(x, _)| x).minmax().into_option();
    let ys = points().flat_map(|(_, y)| [y.low, y.high]).minmax().into_option();
    let ((left, right), (bottom, top)) = xs.zip(ys).context("it has no point")?;
    let x_range = left / MARGIN..right * MARGIN;
    let mut x_ticks = x_axis.ticks(left, right);
    x_ticks.retain(|tick| x_range.contains(tick));
    if x_ticks.len() < 2 {
        x_ticks = vec![left, right];
    }
    let y_ticks = y_axis.ticks(bottom, top);
    let y_range = y_ticks[0].min(bottom) / MARGIN..y_ticks[y_ticks.len() - 1].max(top) * MARGIN;
    let x_scale = x_range.log_scale().with_key_points(x_ticks);
    let y_scale = y_range.log_scale().with_key_points(y_ticks);

    let mut builder = ChartBuilder::on(&plot);
    builder.margin(12).margin_right(24).x_label_area_size(45).y_label_area_size(75);
    let mut chart = builder.build_cartesian_2d(x_scale, y_scale)?;
    chart
        .configure_mesh()
        .bold_line_style(RGBColor(225, 228, 232))
        .label_style((FONT, 15))
        .x_desc(x_axis.name)
        .y_desc(y_axis.name)
        .x_label_formatter(&|&x| (x_axis.label)(x))
        .y_label_formatter(&|&y| (y_axis.label)(y))
        .draw()?;
    for (index, line) in lines.iter().enumerate() {
        let edge = |bound: fn(&Spread) -> f64| line.points.iter().map(move |(x, y)| (*x, bound(y)));
        let band = edge(|y| y.low).chain(edge(|y| y.high).rev()).collect_vec();
        chart.draw_series([Polygon::new(band, colour(index).mix(0.13))])?;
        stroke(chart.plotting_area(), index, edge(|y| y.median).collect())?;
        // On a line with more points, dots would only be clutter.
        let dots = edge(|y| y.median).filter(|_| line.points.len() <= 13);
        chart.draw_series(dots.map(|point| Circle::new(point, 3, colour(index).filled())))?;
    }

    // The legend lists the lines from top to bottom, as they lie at their left ends.
    let first_y = |index: &usize| lines[*index].points[0].1.median;
    let order = (0..lines.len()).sorted_by(|a, b| first_y(b).total_cmp(&first_y(a)));
    for (index, y) in order.zip((24..).step_by(20)) {
        stroke(&legend, index, vec![(0, y), (30, y)])?;
        legend.draw_text(&printable(&lines[index].label), &anchored(15, HPos::Left), (38, y))?;
    }
    Ok(())
}

/// Draws the line of this index. Once the colours are used up, lines are dashed, and then dotted.
fn stroke<C: CoordTranslate<From: Clone>>(
    area: &DrawingArea<SVGBackend<'_>, C>,
    index: usize,
    points: Vec<C::From>,
) -> Result<()> {
    let style = colour(index).stroke_width(2);
    match index / COLOURS.len() {
        0 => area.draw(&PathElement::new(points, style))?,
        1 => area.draw(&DashedPathElement::new(points, 7, 4, style))?,
        _ => area.draw(&DashedPathElement::new(points, 2, 4, style))?,
    }
    Ok(())
}
