//! The event loop, and the handlers and futures that it delivers completions to.

pub mod future;
pub mod handle;
pub mod proactor;
mod wake;
