//! The `shm` scheme: a ring in shared memory for each sender, with a socket beside it.

pub mod channel;
pub mod connection;
pub mod fan_in;
pub mod list;
pub mod names;
pub mod pool;
pub mod ring;
pub mod service;
pub mod topic;
