//! The sockets: a thread for each core, with a proactor and a share of every listener.

mod batching;
mod connection;
pub mod start;
mod worker;
