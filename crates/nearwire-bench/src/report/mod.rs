//! Turns a run into words, tables and plots, for a terminal or for files.

mod advice;
pub(crate) mod axis;
pub(crate) mod column;
pub mod compare;
mod csv;
mod curves;
mod document;
mod files;
pub(crate) mod heat_map;
mod html;
mod plot;
pub(crate) mod section;
pub(crate) mod table;
mod text;

pub use document::Report;
