//! Setting up a connection, and the socket that runs beside each ring.
//!
//! ```text
//! dial ───────┐
//!             ├── handshake ── link ── control ── peer_process
//! listener ───┘
//! ```
//!
//! The side that dials makes the ring, and the `handshake` sends it to the `listener`. Each side
//! then has a `link`: the region, and the `control` socket. That shows when the peer has gone, by a
//! hang-up or through the pidfd of the `peer_process`. The ring's writer also has a `waker`.

pub mod control;
pub mod dial;
pub mod handshake;
pub mod link;
pub mod listener;
pub mod peer_process;
pub mod waker;
