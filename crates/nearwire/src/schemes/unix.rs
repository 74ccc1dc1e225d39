//! The Unix socket schemes: `unix`, `seqpacket` and `dgram`.

use std::os::fd::OwnedFd;

use rustix::net::SocketType;
use rustix::net::sockopt::{self, Timeout};

use super::{Access, Mechanism, SocketFile, socket_file};
use crate::acceptor::Acceptor;
use crate::end::{Rx, Source, Tx};
use crate::error::Doing;
use crate::gather::{Gather, NAME_CHECK};
use crate::options::Options;
use crate::record::{Packets, Reader, Writer};
use crate::sys::socket;
use crate::wired::Socket;
use crate::{Address, Result, Scheme};

pub struct Unix;

fn kind(scheme: Scheme) -> SocketType {
    match scheme {
        Scheme::Seqpacket => SocketType::SEQPACKET,
        Scheme::Dgram => SocketType::DGRAM,
        _ => SocketType::STREAM,
    }
}

/// A socket that has the address's name, and is ready to listen.
pub fn listening_socket(address: &Address) -> Result<(OwnedFd, Option<SocketFile>)> {
    let socket = socket::new(kind(address.scheme()))?;
    let file = socket_file::bind(&socket, address)?;
    Ok((socket, file))
}

/// Reads the datagrams that are sent to the address's name.
pub fn datagram_source(address: &Address) -> Result<Box<dyn Source>> {
    let (options, access) = (&address.options, Access::of(address));
    let socket = socket::new(SocketType::DGRAM)?;
    rustix::io::ioctl_fionbio(&socket, false).doing("make a socket block")?;
    if access.is_some() {
        sockopt::set_socket_passcred(&socket, true).doing("ask who sends each datagram")?;
    }
    let file = socket_file::bind(&socket, address)?;
    let timeout = file.as_ref().map(|_| NAME_CHECK);
    sockopt::set_socket_timeout(&socket, Timeout::Recv, timeout).doing("set a timeout")?;
    let mut packets = Packets::new(Socket::new(socket, options)?, options)?;
    (packets.file, packets.access) = (file, access);
    Ok(Box::new(Reader::new(packets, options)))
}

impl Mechanism for Unix {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        socket::pair(kind(options.scheme))
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        let options = &address.options;
        if address.scheme() != Scheme::Dgram {
            return self.sender(self.connect_to_owner(address)?, options);
        }
        let mut packets = Packets::new(Socket::new(self.connect(address)?, options)?, options)?;
        packets.peer_path = socket_file::path(address).and_then(|path| path.canonicalize().ok());
        Writer::boxed(packets, options)
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        let options = address.options;
        Ok(match address.scheme() {
            Scheme::Dgram if socket_file::path(address).is_some() => {
                Gather::at_path(datagram_source(address)?, &options)
            }
            Scheme::Dgram => Gather::one(datagram_source(address)?, &options),
            _ => Gather::all(self.listen(address)?, &options)?,
        })
    }

    fn listen(&self, address: &mut Address) -> Result<Acceptor> {
        let (socket, file) = listening_socket(address)?;
        Acceptor::new(socket, file, address)
    }

    fn connect_to_owner(&self, address: &Address) -> Result<OwnedFd> {
        let socket = self.connect(address)?;
        Access::of(address).map_or(Ok(()), |access| access.check_owner(&socket))?;
        Ok(socket)
    }

    fn connect(&self, address: &Address) -> Result<OwnedFd> {
        socket_file::connect(kind(address.scheme()), address)
    }
}
