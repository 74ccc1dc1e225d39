//! The Unix socket schemes: `unix`, `seqpacket` and `dgram`.

use std::os::fd::OwnedFd;

use rustix::net::SocketType;

use super::{Mechanism, socket_file};
use crate::acceptor::Acceptor;
use crate::end::Rx;
use crate::error::Doing;
use crate::gather::Gather;
use crate::options::Options;
use crate::record::{Packets, Reader};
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

impl Mechanism for Unix {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        socket::pair(kind(options.scheme))
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        if address.scheme() != Scheme::Dgram {
            return Gather::all(self.listen(address)?, &address.options);
        }
        let socket = socket::new(SocketType::DGRAM)?;
        rustix::io::ioctl_fionbio(&socket, false).doing("make a socket block")?;
        let file = socket_file::bind(&socket, address)?;
        let mut packets = Packets::new(Socket::new(socket, &address.options)?, &address.options)?;
        packets.file = file;
        Ok(Gather::one(Box::new(Reader::new(packets, &address.options)), &address.options))
    }

    fn listen(&self, address: &mut Address) -> Result<Acceptor> {
        let socket = socket::new(kind(address.scheme()))?;
        let file = socket_file::bind(&socket, address)?;
        Acceptor::new(socket, file)
    }

    fn connect(&self, address: &Address) -> Result<OwnedFd> {
        socket_file::connect(kind(address.scheme()), address)
    }
}
