//! Plans a run's jobs, and runs each in a worker process, in alternating rounds.

pub(crate) mod cleanup;
mod launcher;
pub mod peers;
pub mod plan;
pub mod rounds;
mod syscalls;
