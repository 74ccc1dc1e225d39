//! What the schemes on sockets share. Each says only how it binds and dials.

use std::os::fd::OwnedFd;

use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::kernel::fan_in::FanIn;
use crate::transport::kernel::listener::SocketListener;
use crate::transport::kernel::socket::Socket;
use crate::transport::{Accepting, Rx, Transport, Tx};

/// A family of sockets, which thereby is a [`Transport`]. The defaults suit one with connections.
pub trait SocketFamily: Sync {
    /// Two sockets that are connected to each other.
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)>;

    /// Listens under the address's name.
    fn bind(&self, _: &mut Address) -> Result<SocketListener> {
        Err(Error::of(ErrorKind::Unsupported))
    }

    /// Waits for the name to have an owner, and gives a blocking socket that is connected to it.
    fn dial(&self, address: &Address) -> Result<OwnedFd>;

    fn named_sender(&self, address: &Address) -> Result<Tx> {
        Socket::new(self.dial(address)?, &address.options)?.sender(&address.options)
    }

    fn named_receiver(&self, address: &mut Address) -> Result<Rx> {
        FanIn::all(self.bind(address)?, &address.options)
    }
}

impl<Family: SocketFamily> Transport for Family {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        SocketFamily::pair(self, options)
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        Socket::new(fd, options)?.sender(options)
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        Socket::new(fd, options)?.receiver(options)
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        self.named_sender(address)
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        self.named_receiver(address)
    }

    fn two_way(&self, fd: OwnedFd, options: &Options) -> Result<(Tx, Rx)> {
        Socket::new(fd, options)?.ends(options)
    }

    fn listen(&self, address: &mut Address) -> Result<Box<dyn Accepting>> {
        Ok(Box::new(self.bind(address)?))
    }

    fn connect(&self, address: &Address) -> Result<(Tx, Rx)> {
        self.two_way(self.dial(address)?, &address.options)
    }
}
