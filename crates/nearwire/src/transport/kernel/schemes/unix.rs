//! The Unix socket schemes: `unix`, `seqpacket` and `dgram`.

use std::os::fd::OwnedFd;

use nearwire_sys::socket;
use rustix::net::SocketType;
use rustix::net::sockopt::{self, Timeout};

use super::sockets::SocketFamily;
use crate::address::Address;
use crate::address::options::Options;
use crate::address::scheme::Scheme;
use crate::error::{Doing, Result};
use crate::transport::kernel::access::Access;
use crate::transport::kernel::fan_in::{FanIn, NAME_CHECK};
use crate::transport::kernel::listener::SocketListener;
use crate::transport::kernel::record::{Packets, Reader, Writer};
use crate::transport::kernel::socket::Socket;
use crate::transport::kernel::socket_file::{self, SocketFile};
use crate::transport::kernel::source::Source;
use crate::transport::{Rx, Transport, Tx};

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

/// Connects to the name, whoever owns it.
pub fn dial(address: &Address) -> Result<OwnedFd> {
    socket_file::connect(kind(address.scheme()), address)
}

impl SocketFamily for Unix {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        Ok(socket::pair(kind(options.scheme))?)
    }

    fn named_sender(&self, address: &Address) -> Result<Tx> {
        let options = &address.options;
        if address.scheme() != Scheme::Dgram {
            return self.sender(self.dial(address)?, options);
        }
        let mut packets = Packets::new(Socket::new(dial(address)?, options)?, options)?;
        packets.peer_path = socket_file::path(address).and_then(|path| path.canonicalize().ok());
        Writer::boxed(packets, options)
    }

    fn named_receiver(&self, address: &mut Address) -> Result<Rx> {
        let options = address.options;
        Ok(match address.scheme() {
            Scheme::Dgram if socket_file::path(address).is_some() => {
                FanIn::at_path(datagram_source(address)?, &options)
            }
            Scheme::Dgram => FanIn::one(datagram_source(address)?, &options),
            _ => FanIn::all(self.bind(address)?, &options)?,
        })
    }

    fn bind(&self, address: &mut Address) -> Result<SocketListener> {
        let (socket, file) = listening_socket(address)?;
        SocketListener::new(socket, file, address)
    }

    fn dial(&self, address: &Address) -> Result<OwnedFd> {
        let socket = dial(address)?;
        Access::of(address).map_or(Ok(()), |access| access.check_owner(&socket))?;
        Ok(socket)
    }
}
