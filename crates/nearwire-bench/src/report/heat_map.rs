//! A grid of savings, as a table and as a plot.

use anyhow::Result;
use itertools::chain;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::plot::{Area, Plot, WIDTH, anchored, colour};
use super::section::Section;
use super::table::Table;

const KEY: &str =
    "Percent of the whole time, set-up included. In brackets, a tie or too few rounds.";

/// The share of time that is saved, which is negative for a loss, and whether it surely is not 0.
pub type Cell = Option<(f64, bool)>;

pub struct HeatMap {
    /// Each axis's name and labels.
    pub x: (&'static str, Vec<String>),
    pub y: (&'static str, Vec<String>),
    /// A row for each label of `y`.
    pub cells: Vec<Vec<Cell>>,
}

impl Section {
    /// Adds the plot, and a table with the axes swapped, which suits a terminal's width.
    pub fn plot_heat_map(&mut self, title: String, map: HeatMap) {
        let corner = format!("{} \\ {}", map.x.0, map.y.0);
        let mut table = Table::new(&title, chain([&corner], &map.y.1));
        for (index, name) in map.x.1.iter().enumerate() {
            table.push(name, map.cells.iter().map(|row| label(row.get(index).copied().flatten())));
        }
        self.tables.push(Table { notes: vec![KEY.into()], ..table });
        let height = 40 * map.cells.len().min(200) as u32 + 130;
        self.plots.push(Plot { title, height, draw: Box::new(move |area| draw(area, &map)) });
    }
}

fn label(cell: Cell) -> String {
    match cell.map(|(share, is_sure)| ((share * 100.0).round() as i64, is_sure)) {
        Some((percent, true)) => percent.to_string(),
        Some((percent, false)) => format!("({percent})"),
        None => "-".into(),
    }
}

fn draw(area: &Area<'_>, map: &HeatMap) -> Result<()> {
    let HeatMap { x: (x_name, x_labels), y: (y_name, y_labels), cells } = map;
    let text = |text: &str, size, side, point| area.draw_text(text, &anchored(size, side), point);
    let (left, top, height) = (100, 12, 40);
    let width = ((WIDTH as i32 - left - 10) / x_labels.len().max(1) as i32).min(90);
    let bottom = top + height * cells.len() as i32;
    let columns = || (0..).map(|column| left + column * width);
    for ((row, name), y) in cells.iter().zip(y_labels).zip((top..).step_by(height as usize)) {
        text(name, 15, HPos::Right, (left - 8, y + height / 2))?;
        for (&cell, x) in row.iter().zip(columns()) {
            let (share, is_sure) = cell.unwrap_or_default();
            let opacity = share.abs().min(1.0) * if is_sure { 0.75 } else { 0.3 };
            let fill = colour(usize::from(share < 0.0)).mix(opacity).filled();
            area.draw(&Rectangle::new([(x, y), (x + width - 1, y + height - 1)], fill))?;
            text(&label(cell), 14, HPos::Center, (x + width / 2, y + height / 2))?;
        }
    }
    for (name, x) in x_labels.iter().zip(columns()) {
        text(name, 14, HPos::Center, (x + width / 2, bottom + 12))?;
    }
    text(y_name, 15, HPos::Right, (left - 8, top - 6))?;
    text(x_name, 15, HPos::Center, (left + width * x_labels.len() as i32 / 2, bottom + 34))?;
    let key = format!("Blue is a saving and orange a loss. {KEY}");
    Ok(text(&key, 15, HPos::Left, (left, bottom + 60))?)
}
