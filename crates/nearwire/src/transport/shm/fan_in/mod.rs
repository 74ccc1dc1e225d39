//! One reader of many rings. Receivers, servers, clients and subscribers are all built on it.
//!
//! ```text
//! waiting                   spins or sleeps when all senders are quiet
//! └─ senders                the `FanIn` itself, which admits and removes senders
//!    └─ ring_set            takes the rings in turn, and parks the quiet ones
//!       └─ ring_receiver    one sender's ring, socket and pool, and the end of that sender
//! ```
//!
//! A receive is [`recv_short`](FanIn::recv_short), and if that gives nothing,
//! [`ready`](FanIn::ready) and then [`step`](FanIn::step). Channels and topics differ only in their
//! [`RingReader`](ring_receiver::RingReader).

pub mod ring_receiver;
pub mod ring_set;
mod senders;
mod waiting;

pub use self::senders::FanIn;
