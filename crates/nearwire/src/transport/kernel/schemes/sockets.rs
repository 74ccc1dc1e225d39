//! Makes a transport of each [`SocketKind`].

use std::os::fd::{AsFd, OwnedFd};

use rustix::event::PollFlags;

use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::kernel::fan_in::FanIn;
use crate::transport::kernel::listener::{self, SocketListener};
use crate::transport::kernel::name::socket_path;
use crate::transport::kernel::record::reader::RecordReader;
use crate::transport::kernel::record::socket::RecordSocket;
use crate::transport::kernel::record::writer::RecordWriter;
use crate::transport::kernel::reserve;
use crate::transport::kernel::socket::io::Socket;
use crate::transport::kernel::socket::kind::{Protocol, SocketKind};
use crate::transport::kernel::stream::half::StreamHalf;
use crate::transport::kernel::stream::writer::StreamWriter;
use crate::transport::{Accepting, Rx, Transport, Tx};
use crate::wait::deadline::Deadline;
use crate::wait::poller::poll_one;
use crate::wait::wakeup::Wakeup;

fn sender(socket: Socket, options: &Options) -> Result<Tx> {
    reserve::set_aside(&socket, socket.is_tcp());
    match socket.kind.is_stream() {
        true => Ok(Box::new(StreamWriter::new(StreamHalf::Socket(socket), options))),
        false => RecordWriter::boxed(RecordSocket::new(socket, options)?, options),
    }
}

fn receiver(socket: Socket, options: &Options) -> Result<Rx> {
    Ok(FanIn::one(listener::reader(socket, options)?, options))
}

impl Transport for SocketKind {
    fn pair(&self, options: &Options) -> Result<(OwnedFd, OwnedFd)> {
        (self.pair)(options)
    }

    fn sender(&self, fd: OwnedFd, options: &Options) -> Result<Tx> {
        sender(Socket::new(fd, *self, options)?, options)
    }

    fn receiver(&self, fd: OwnedFd, options: &Options) -> Result<Rx> {
        receiver(Socket::new(fd, *self, options)?, options)
    }

    fn two_way(&self, fd: OwnedFd, options: &Options) -> Result<(Tx, Rx)> {
        let mut socket = Socket::new(fd, *self, options)?;
        socket.is_two_way = true;
        Ok((sender(socket.clone(), options)?, receiver(socket, options)?))
    }

    fn open_sender(&self, address: &Address) -> Result<Tx> {
        let options = &address.options;
        let socket = Socket::new((self.dial)(address)?, *self, options)?;
        if self.has_connections || self.protocol != Protocol::Unix {
            return sender(socket, options);
        }
        let mut socket = RecordSocket::new(socket, options)?;
        socket.path = socket_path(address).and_then(|path| path.canonicalize().ok());
        RecordWriter::boxed(socket, options)
    }

    fn open_receiver(&self, address: &mut Address) -> Result<Rx> {
        if self.has_connections {
            return FanIn::listening(SocketListener::open(*self, address)?);
        }
        let socket = RecordSocket::bind(*self, address)?;
        let fan_in = if socket.path.is_some() { FanIn::at_path } else { FanIn::one };
        Ok(fan_in(RecordReader::boxed(socket, &address.options), &address.options))
    }

    fn listen(&self, address: &mut Address) -> Result<Box<dyn Accepting>> {
        Ok(Box::new(SocketListener::open(*self, address)?))
    }

    fn connect(&self, address: &Address) -> Result<(Tx, Rx)> {
        self.two_way((self.dial)(address)?, &address.options)
    }
}

impl Accepting for SocketListener {
    fn accept(&mut self, deadline: &mut Deadline) -> Result<(Tx, Rx)> {
        loop {
            if let Some(connection) = self.try_accept()? {
                return self.kind.two_way(connection, &self.options);
            }
            self.restore_name()?;
            if deadline.passed() {
                return Err(Error::of(ErrorKind::TimedOut));
            }
            let timeout = deadline.left().into_iter().chain(self.name_check()).min();
            poll_one(&*self, PollFlags::IN, timeout)?;
        }
    }

    fn close(&mut self) -> Result<()> {
        SocketListener::close(self)
    }

    fn wakeup(&self) -> Wakeup<'_> {
        Wakeup::on([self.as_fd()]).within(self.name_check())
    }
}
