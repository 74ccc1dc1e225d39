//! The parts of `nearwire.Executor` that need atomics, or that run once for each item of a `map`.

pub mod board;
pub mod values;
pub mod wakeup;
