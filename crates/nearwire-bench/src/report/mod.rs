//! Turns a run into words, tables and plots, for a terminal or for files.

pub(crate) mod advice;
pub(crate) mod axis;
pub(crate) mod column;
pub mod compare;
mod csv;
mod curves;
mod document;
pub(crate) mod heat_map;
mod html;
mod plot;
pub(crate) mod section;
pub(crate) mod table;

use std::path::Path;

use anyhow::{Context, Result};

pub use self::document::Report;
use crate::results::file::replace;

impl Report<'_> {
    /// Writes `report.html`, `rounds.csv` and an SVG file for each plot into `directory`.
    pub fn save(&self, directory: &Path) -> Result<()> {
        let mut drawings = Vec::new();
        for plot in self.sections.iter().flat_map(|section| &section.plots) {
            let svg = plot.to_svg().with_context(|| format!("cannot draw {:?}", plot.title))?;
            replace(directory, &format!("{}.svg", html::slug(&plot.title)), &svg)?;
            drawings.push(svg);
        }
        replace(directory, "rounds.csv", csv::render(self.run)?)?;
        replace(directory, "report.html", html::render(self, &drawings))
    }
}
