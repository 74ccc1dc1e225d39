//! The parts of CPython that PyO3 does not cover. Nothing here knows of ends or messages.

pub mod buffer;
pub mod descriptor;
pub mod dlpack;
pub mod frames;
pub mod modules;
pub mod native_stack;
pub mod plain_pickle;
pub mod threads;
