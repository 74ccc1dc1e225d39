//! Byte streams: messages over pipes and stream sockets.

mod conduit;
mod pipe;
mod reader;
mod writer;

pub use self::conduit::Conduit;
pub use self::pipe::{ABORTED, Pipe};
pub use self::reader::Reader;
pub use self::writer::Writer;
