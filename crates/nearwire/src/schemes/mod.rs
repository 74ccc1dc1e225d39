//! How each kernel scheme makes, names and opens its objects.

mod access;
mod fifo;
mod inet;
mod mq;
mod pipe;
mod socket_file;
mod sysv;
mod unix;

use std::os::fd::OwnedFd;

pub use self::access::Access;
pub use self::socket_file::SocketFile;
pub use self::unix::{datagram_source, listening_socket};

use crate::acceptor::Acceptor;
use crate::deadline::{Deadline, retry};
use crate::end::{Rx, Tx};
use crate::gather::Gather;
use crate::options::Options;
use crate::sys::lease::HANDOVER;
use crate::wired::Socket;
use crate::{Address, Error, ErrorKind, Result, Scheme};

/// The defaults suit a socket that has connections. An owner may change its address, to show the
/// port that the kernel chose.
pub trait Mechanism: Sync {
    /// The sending and the receiving end of a new, unnamed object.
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)>;

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Socket::new(fd, options)?.sender(options)
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Socket::new(fd, options)?.receiver(options)
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        self.sender(self.connect_to_owner(address)?, &address.options)
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        Gather::all(self.listen(address)?, &address.options)
    }

    fn listen(&self, _address: &mut Address) -> Result<Acceptor> {
        Err(Error::of(ErrorKind::Unsupported))
    }

    fn connect(&self, _address: &Address) -> Result<OwnedFd> {
        Err(Error::of(ErrorKind::Unsupported))
    }

    /// Connects, and refuses an owner whom the address's `?mode` does not allow.
    fn connect_to_owner(&self, address: &Address) -> Result<OwnedFd> {
        self.connect(address)
    }
}

/// Repeats an attempt that gives `InUse` for a moment. A child that was just forked holds its
/// parent's names until it first runs.
fn after_handover<T>(mut claim: impl FnMut() -> Result<T>) -> Result<T> {
    let mut refusal = Error::of(ErrorKind::InUse);
    let claimed = retry(&mut Deadline::In(HANDOVER), || match claim() {
        Err(error) if error.kind() == ErrorKind::InUse => {
            refusal = error;
            Ok(None)
        }
        claimed => claimed.map(Some),
    });
    claimed?.ok_or(refusal)
}

fn second_chunk_receiver() -> Error {
    Error::new(
        ErrorKind::InUse,
        "this queue has a receiver of chunks, and two would split messages",
    )
    .remedy("stop that receiver, or drop ?chunk to share the queue")
}

/// `None` for `shm`, whose ends are types of their own. An address on `nats` never gets this far.
pub fn mechanism(scheme: Scheme) -> Option<&'static dyn Mechanism> {
    Some(match scheme {
        Scheme::Shm | Scheme::Nats => return None,
        Scheme::File => &crate::file::File,
        Scheme::Pipe => &pipe::Pipe,
        Scheme::Fifo => &fifo::Fifo,
        Scheme::Unix | Scheme::Seqpacket | Scheme::Dgram => &unix::Unix,
        Scheme::Tcp => &inet::Tcp,
        Scheme::Udp => &inet::Udp,
        Scheme::Mq => &mq::Mq,
        Scheme::Sysv => &sysv::Sysv,
    })
}
