//! Operations, their completions, and the descriptors and buffers that they own.

pub mod completion;
pub mod fd;
pub mod pool;
pub mod submission;
