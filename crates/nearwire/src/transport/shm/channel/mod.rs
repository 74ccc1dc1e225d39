//! Channels: a ring from each sender to the receiver. `open` makes the two ends.
//!
//! ```text
//! sender                  puts each message into the ring or the pool
//! └─ record_writer        publishes records, and waits while the ring is full
//!    └─ receiver_death    finds out that the receiver has died or closed
//!
//! receiver                the receives of a fan-in of such rings
//! └─ record_reader        turns one ring's records into messages
//!
//! progress                lets the two sides copy a large message at the same time
//! ```

pub mod open;
pub mod progress;
pub mod receiver;
pub mod receiver_death;
pub mod record_reader;
pub mod record_writer;
pub mod sender;
