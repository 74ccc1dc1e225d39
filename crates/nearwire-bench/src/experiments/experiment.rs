//! What every experiment has.

use crate::report::section::Section;
use crate::results::run::Group;
use crate::runner::plan::Plan;
use crate::runner::rounds::Limits;

/// One kind of work.
pub struct Experiment {
    /// What the command line calls it.
    pub name: &'static str,
    /// What it does, and which options it reads.
    pub(crate) summary: &'static str,
    pub(crate) limits: Limits,
    /// Adds its groups of jobs to a run.
    pub(crate) plan: fn(&mut Plan<'_>),
    /// Turns its measured groups into tables, plots and advice.
    pub(crate) explain: fn(&[&Group], &mut Section),
}
