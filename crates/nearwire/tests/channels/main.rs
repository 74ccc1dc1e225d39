//! The promises of channels, topics and services, checked with real processes.

#[cfg(feature = "tokio")]
mod asynchronous;
mod basics;
mod census;
mod closing;
mod corruption;
mod crash;
mod deaths;
mod directories;
mod files;
mod foreign;
mod forks;
mod held;
mod jobs;
mod kernel_aborts;
mod kernel_closes;
mod kernel_names;
mod limits;
mod lost_files;
mod memory;
mod names;
mod queue;
mod records;
mod restarts;
mod senders;
mod services;
mod signals;
mod stage;
mod streams;
mod topic_memory;
mod topics;
mod waiting;
