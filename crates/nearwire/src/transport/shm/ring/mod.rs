//! The ring buffer of a channel, and what the waits at the two ends of any ring need.
//!
//! ```text
//! buffer      writes and reads records; it never waits
//! wake_flag   how a side asks to be woken, and how its peer finds out
//! cpu_hint    whether the two sides share a CPU, so that spinning would hold the other up
//! streaming   keeps a fast reader from slowing its writer down
//! schedule    when a writer that sends at a steady rate will send next
//! model       runs `buffer` and `wake_flag` under loom
//! ```

pub mod buffer;
pub mod cpu_hint;
#[cfg(test)]
pub mod model;
pub mod schedule;
pub mod streaming;
pub mod wake_flag;
