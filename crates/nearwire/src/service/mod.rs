//! Services: requests from clients, and a reply to each.

pub mod call_table;
pub mod client;
pub mod request;
pub mod server;
