//! The I/O: one thread that connects the engine to sockets and to shared memory.

mod event_loop;
mod listen;
mod mailbox;
pub mod reload;
mod shm;
mod socket;
pub mod start;
mod transport;
