//! Wraps one of the library's ends so that Python threads can share it, interrupt it and close it.

pub mod closing;
pub mod end;
pub mod group;
pub mod local_peer;
pub mod shared;
pub mod timeout;
