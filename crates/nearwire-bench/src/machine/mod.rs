//! The machine under the benchmark: its CPUs, settings and limits.

pub mod cpus;
pub mod facts;
pub mod limits;
pub(crate) mod proc;
