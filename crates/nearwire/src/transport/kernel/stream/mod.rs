//! Byte streams: messages over pipes and stream sockets.

pub mod half;
pub mod pipe;
pub mod reader;
pub mod writer;

pub use self::half::StreamHalf;
pub use self::pipe::{ABORTED, Pipe};
pub use self::reader::Reader;
pub use self::writer::Writer;
