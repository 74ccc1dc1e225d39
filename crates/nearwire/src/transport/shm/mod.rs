//! The `shm` scheme: a ring in shared memory for each sender, with a Unix socket beside it.
//!
//! Messages go through the ring. The socket carries wake-ups and descriptors, and hangs up when
//! the peer goes. Each folder uses only those below it:
//!
//! ```text
//! list          what `nearwire::names` shows
//! service/      clients and servers, on two channels each
//! channel/      senders and receivers
//! topic/        publishers and subscribers
//! fan_in/       one reader of many rings: a receiver, a server, a client or a subscriber
//! pool/         each side's records of the large messages, which lie outside the ring
//! connection/   sets a ring and its socket up, and watches the peer
//! names/        the files that make a name, and the counters of its owner
//! ring/         the ring buffer, and when to wake its reader or writer
//! ```
//!
//! A sender learns of its receiver's death in `channel/receiver_death`, and a receiver of a
//! sender's in `fan_in/ring_receiver`. A subscriber's loss is counted in `topic/subscriber/loss`.
//!
//! The bytes that both sides agree on are in [`layout`](crate::memory::layout).

pub mod channel;
pub mod connection;
pub mod fan_in;
pub mod list;
pub mod names;
pub mod pool;
pub mod ring;
pub mod service;
pub mod topic;
