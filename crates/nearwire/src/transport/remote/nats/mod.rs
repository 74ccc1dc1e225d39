//! Topics and services on NATS.
//!
//! Each end has a [`connection`] of its own, and a thread that reads from it even while the program
//! is busy. The end writes to the socket itself, and the two meet in the [`shared`] state. The
//! thread is in [`dial`], which finds a server, and runs a [`session`] on its socket. What the
//! server's lines mean is in [`protocol`], which does no I/O.

pub mod client;
mod connection;
mod dial;
mod header;
pub mod location;
mod pieces;
mod protocol;
pub mod publisher;
pub mod server;
mod session;
mod shared;
mod stamp_header;
mod subjects;
pub mod subscriber;
