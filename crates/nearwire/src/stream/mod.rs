//! Byte streams: messages over pipes and stream sockets.

mod conduit;
mod reader;
mod writer;

pub use self::conduit::Conduit;
pub use self::reader::Reader;
pub use self::writer::Writer;
