//! The promises of a channel, checked with real processes.

mod basics;
mod corruption;
mod crash;
mod deaths;
mod forks;
mod limits;
mod memory;
mod names;
mod queue;
mod senders;
mod signals;
mod stage;
mod streams;
