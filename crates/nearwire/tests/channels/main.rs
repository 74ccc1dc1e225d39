//! The promises of a channel, checked with real processes.

mod basics;
mod corruption;
mod crash;
mod deaths;
mod files;
mod foreign;
mod forks;
mod limits;
mod memory;
mod names;
mod queue;
mod records;
mod senders;
mod signals;
mod stage;
mod streams;
