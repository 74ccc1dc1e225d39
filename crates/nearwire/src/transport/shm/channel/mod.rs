//! Channels: a ring from each sender to the receiver.

pub mod open;
pub mod receiver;
pub mod records;
pub mod sender;
