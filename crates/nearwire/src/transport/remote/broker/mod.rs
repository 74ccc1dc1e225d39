//! A client and a worker of a broker's work queue. They have no thread: each call does its own I/O.

mod answer_sender;
pub mod client;
mod connection;
pub mod dial;
mod link;
mod ring_writer;
pub mod worker;
