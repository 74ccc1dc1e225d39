//! The `unix` scheme.

use std::os::fd::OwnedFd;

use rustix::net::SocketType;

use super::conduit::Conduit;
use super::{Acceptor, Reader, Writer, socket_ends};
use crate::options::Options;
use crate::sys::socket;
use crate::{Address, Result, socket_file};

pub fn listen(address: &Address) -> Result<Acceptor> {
    let socket = socket::new(SocketType::STREAM)?;
    let file = socket_file::bind(&socket, address)?;
    Acceptor::new(socket, file)
}

pub fn open_receiver(address: &Address) -> Result<Reader> {
    Reader::with_acceptor(listen(address)?, &address.options)
}

pub fn connect(address: &Address) -> Result<(Writer, Reader)> {
    Ok(socket_ends(socket_file::connect(SocketType::STREAM, address)?, &address.options))
}

pub fn open_sender(address: &Address) -> Result<Writer> {
    Ok(connect(address)?.0)
}

pub fn channel(options: &Options) -> Result<(Writer, Reader)> {
    let (output, input) = socket::pair(SocketType::STREAM)?;
    Ok((
        Writer::new(Conduit::socket(output).0, options),
        Reader::new(Conduit::socket(input).1, options),
    ))
}

/// The parent's ends, and its child's socket.
pub fn for_child(options: &Options) -> Result<((Writer, Reader), Vec<OwnedFd>)> {
    let (ours, theirs) = socket::pair(SocketType::STREAM)?;
    Ok((socket_ends(ours, options), vec![theirs]))
}
