//! The parts of `nearwire.Executor` that must be atomic, or that run once for each item of a `map`.

pub mod board;
pub mod shortcut;
pub mod values;
pub mod wakeup;
