//! The sockets: a thread for each core, with a proactor and a share of every listener.

mod batching;
mod connection;
mod listeners;
pub mod reload;
pub mod start;
mod update;
mod worker;
