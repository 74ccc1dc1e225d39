//! The broker without I/O. It is given peers, their bytes and the time, and fills their outboxes.

mod client;
mod frames;
mod lifecycle;
mod limits;
mod login;
mod metrics;
mod nats;
pub mod peer;
mod publish;
mod reload;
pub mod state;
mod timers;
