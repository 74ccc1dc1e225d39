//! The system calls that Nearwire needs, and that neither `std` nor rustix offers safely.
//!
//! ```
//! let before = nearwire_sys::clock::monotonic();
//! assert!(nearwire_sys::clock::monotonic() >= before);
//! ```

pub mod barrier;
pub mod child;
pub mod clock;
pub mod contention;
pub mod error;
pub mod event;
pub mod exit;
pub mod fd;
pub mod file;
pub mod fork;
pub mod forked;
pub mod inherit;
pub mod lease;
pub mod mapping;
pub mod mode;
pub mod mq;
pub mod page;
pub mod private;
pub mod process;
pub mod racy_copy;
mod random;
pub mod semaphore_buffer;
pub mod signals;
pub mod sigpipe;
pub mod socket;
pub mod socket_file;
mod sockopt;
pub mod spin;
pub mod spin_ring;
pub mod stop;
pub mod sysv;
pub mod tcp;

pub use random::random;
