//! Topics and services on NATS.
//!
//! Each end has a [`connection`] of its own, and a thread that reads from it even while the program
//! is busy. The end writes to the socket itself, and the two meet in the [`shared`] state. The
//! thread is in [`dial`], which finds a server, makes a [`handshake`] with it, and runs a [`session`]
//! on its socket. A [`handover`] leaves a server that is shutting down. What the server's lines mean
//! is in [`protocol`] and [`pings`], which do no I/O.

mod backlog;
pub mod client;
mod connection;
mod dial;
mod handover;
mod handshake;
mod header;
pub mod location;
mod login;
mod nkey;
mod overlap;
mod pieces;
mod pings;
mod protocol;
pub mod publisher;
pub mod server;
mod session;
mod shared;
mod stamp_header;
mod subjects;
pub mod subscriber;
