//! Byte streams: messages over pipes and stream sockets.

pub mod half;
pub mod reader;
pub mod writer;
