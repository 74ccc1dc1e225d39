//! What is measured and what came of it: the data that workers print and `run.json` holds.

pub mod file;
mod format_1;
pub mod job;
pub mod latency;
pub mod run;
pub mod stats;
pub mod subject;
