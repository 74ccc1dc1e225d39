//! The shared memory of the `shm` scheme. It lies below `message`, because a message or a loan can
//! keep it alive after the end that it came from has gone.
//!
//! ```text
//! layout        the bytes that two processes agree on
//! backing       creates memfds, and checks a peer's before mapping them
//! region        one direction of a connection: control words and a ring
//! pool          a sender's memory for large messages: segments, cut into chunks by `free_list`
//! held          a received message that still lies in its sender's pool
//! held_ranges   moves such messages to private memory, for a fork or when the sender has gone
//! private_view  a writable view of such a message, whose writes nobody else sees
//! copy          a copy that is quick for short messages
//! prefetch      a hint that fetches a cache line early
//! touch         collections whose pages are all there from the start, for `?reserve`
//! ```

pub mod backing;
pub mod copy;
pub mod free_list;
pub mod held;
pub mod held_ranges;
pub mod layout;
pub mod pool;
pub mod prefetch;
pub mod private_view;
pub mod region;
pub mod touch;
