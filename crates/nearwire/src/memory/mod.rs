//! Shared memory that a message or a loan can keep alive.

pub mod backing;
pub mod free_list;
pub mod held;
pub mod held_ranges;
pub mod layout;
pub mod pool;
pub mod region;
