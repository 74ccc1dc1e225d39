//! Setting up a connection, and the socket that runs beside each ring.

pub mod control;
pub mod dial;
pub mod handshake;
pub mod link;
pub mod listener;
