//! All that sets one scheme on sockets apart from the others.

use std::os::fd::{BorrowedFd, OwnedFd};

use crate::address::Address;
use crate::address::options::Options;
use crate::error::Result;
use crate::message::limit::Limit;
use crate::transport::kernel::name::NameFile;

/// Describes a scheme on sockets. Such a description is a [`Transport`](crate::transport::Transport).
#[derive(Clone, Copy, Debug)]
pub struct SocketKind {
    pub protocol: Protocol,
    /// False for datagrams, where one socket receives from all senders.
    pub has_connections: bool,
    /// For a socket of records, finds the longest one. `None` for a stream of bytes.
    pub record_limit: Option<fn(BorrowedFd<'_>, &Options) -> Result<Limit>>,
    /// Sets the options of each socket that is about to carry messages.
    pub configure: fn(BorrowedFd<'_>, &Options) -> rustix::io::Result<()>,
    /// Makes two blocking sockets that are connected to each other.
    pub pair: fn(&Options) -> Result<(OwnedFd, OwnedFd)>,
    /// Binds a new socket to the name. It may change the address, to show a port that was chosen.
    pub bind: fn(&mut Address) -> Result<Bound>,
    /// Waits for the name to have an owner, and gives a blocking socket that is connected to it.
    pub dial: fn(&Address) -> Result<OwnedFd>,
}

/// A bound socket, and its file if it has one.
pub type Bound = (OwnedFd, Option<NameFile>);

/// What a socket can do besides the calls that every socket has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// It has no way to signal an abort. That then shows only in the data: as a frame that breaks
    /// off, or with `?chunk`, as a record that says so.
    Basic,
    /// It passes descriptors, has abstract names, and shows its peer a shutdown at once.
    Unix,
    /// It has urgent bytes, resets and `TCP_INFO`, and its peer's machine can vanish.
    Tcp,
}

impl SocketKind {
    pub fn is_stream(&self) -> bool {
        self.record_limit.is_none()
    }

    pub fn is_unix_connection(&self) -> bool {
        self.protocol == Protocol::Unix && self.has_connections
    }
}
