//! Runs operations on io_uring or epoll. It knows nothing of handlers and tasks.

pub mod engine;
mod epoll;
mod nonblocking;
mod spin;
pub mod table;
mod uring;
