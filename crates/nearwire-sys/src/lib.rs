//! The system calls that Nearwire needs, and that neither `std` nor rustix offers safely.
//!
//! ```
//! let before = nearwire_sys::clock::monotonic();
//! assert!(nearwire_sys::clock::monotonic() >= before);
//! ```

pub mod barrier;
pub mod bench_buffer;
pub mod bench_ring;
pub mod child;
pub mod child_closure;
pub mod clock;
pub mod close_on_fork;
pub mod cpu_contention;
pub mod cpu_load;
pub mod cpu_quota;
pub mod edge_event;
pub mod epoll;
pub mod error;
pub mod event;
pub mod exit;
pub mod fd;
pub mod file;
pub mod fork;
pub mod inherit;
pub mod lease;
pub mod listen_fds;
pub mod mapping;
pub mod mode;
pub mod mq;
pub mod page;
pub mod page_cache;
pub mod process;
pub mod racy_copy;
mod random;
pub mod signals;
pub mod sigpipe;
pub mod socket;
pub mod socket_file;
mod sockopt;
pub mod spin;
pub mod stop_signals;
pub mod sysv;
pub mod tcp;

pub use random::random;
