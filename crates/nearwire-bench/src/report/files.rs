//! Writes a report's files.

use std::path::Path;

use anyhow::{Context, Result};

use super::document::Report;
use super::{csv, html};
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
