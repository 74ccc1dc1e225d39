//! What every plot has: a title, a canvas, colours and text.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// In pixels, like every length in a plot.
pub const WIDTH: u32 = 960;
pub const FONT: &str = "sans-serif";
/// Paul Tol's "muted" and "vibrant" colours, which stay apart with the usual colour blindnesses.
pub const COLOURS: [u32; 10] = [
    0x0077bb, 0xee7733, 0x117733, 0xcc3311, 0x332288, 0x33bbee, 0xee3377, 0x999933, 0x882255,
    0x44aa99,
];

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
/// Draws what lies below the title.
type Draw = dyn Fn(&Area<'_>) -> Result<()>;

pub struct Plot {
    pub title: String,
    pub height: u32,
    pub draw: Box<Draw>,
}

impl Plot {
    pub fn to_svg(&self) -> Result<String> {
        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (WIDTH, self.height)).into_drawing_area();
        area.fill(&WHITE)?;
        (self.draw)(&area.margin(8, 0, 0, 0).titled(&self.title, (FONT, 22))?)?;
        area.present()?;
        drop(area);
        Ok(svg)
    }
}

pub fn colour(index: usize) -> RGBColor {
    let [_, red, green, blue] = COLOURS[index % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

/// The style of text whose `side` lies at the point that it is drawn at.
pub fn anchored(size: u32, side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, size)).pos(Pos::new(side, VPos::Center))
}
