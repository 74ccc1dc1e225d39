//! Byte streams: framed messages over pipes and stream sockets.

mod acceptor;
mod conduit;
pub mod pipe;
mod reader;
pub mod unix;
mod writer;

use std::os::fd::OwnedFd;

pub use self::acceptor::Acceptor;
pub use self::reader::Reader;
pub use self::writer::Writer;

use self::conduit::Conduit;
use crate::options::Options;

/// Both ends of a connected socket, which must be in blocking mode.
pub fn socket_ends(socket: OwnedFd, options: &Options) -> (Writer, Reader) {
    let (outgoing, incoming) = Conduit::socket(socket);
    (Writer::new(outgoing, options), Reader::new(incoming, options))
}
