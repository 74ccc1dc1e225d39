//! The ring buffer, and the flags that say when its reader or writer must be woken.

pub mod buffer;
#[cfg(test)]
pub mod model;
pub mod wake_flag;
