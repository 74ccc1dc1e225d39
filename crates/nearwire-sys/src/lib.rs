//! The system calls that Nearwire needs, and that neither `std` nor rustix offers safely.
//!
//! ```
//! let before = nearwire_sys::clock::monotonic();
//! assert!(nearwire_sys::clock::monotonic() >= before);
//! ```

// Lock offsets, queue files and messages of up to 64 GiB all need 64-bit sizes.
#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!(
    "Nearwire runs only on 64-bit Linux. Build for a target such as x86_64-unknown-linux-gnu or \
     aarch64-unknown-linux-gnu."
);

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
pub mod kernel;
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
