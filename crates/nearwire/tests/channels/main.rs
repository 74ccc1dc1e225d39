//! The promises of channels, topics and services, checked with real processes.

mod allocations;
#[cfg(feature = "tokio")]
mod asynchronous;
mod basics;
mod closing;
mod copies;
mod corruption;
mod crash;
mod deaths;
mod directories;
mod files;
mod foreign;
mod forks;
mod jobs;
mod kept_messages;
mod kernel_aborts;
mod kernel_closes;
mod kernel_names;
mod limits;
mod listing;
mod lost_files;
mod memory;
mod names;
mod origins;
mod parts;
mod random_calls;
mod records;
mod reserve;
mod restarts;
mod sandboxes;
mod schemas;
mod senders;
mod services;
mod shared_services;
mod signals;
mod steady;
mod streams;
mod support;
mod timeouts;
mod topic_memory;
mod topics;
#[cfg(feature = "zerocopy")]
mod typed;
mod waiting;
