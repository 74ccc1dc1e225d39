//! Channels: messages from senders to one receiver, over any transport.

pub mod connection;
pub mod io;
pub mod receiver;
pub mod sender;
pub mod token;
#[cfg(feature = "serde")]
pub mod typed;
pub mod unnamed;
