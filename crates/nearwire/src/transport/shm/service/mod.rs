//! Services: a two-way connection for each client, with requests one way and answers the other.

pub mod client;
pub mod server;
