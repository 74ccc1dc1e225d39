//! The Unix socket schemes: `unix`, `seqpacket` and `dgram`.

use std::os::fd::{BorrowedFd, OwnedFd};

use nearwire_sys::{socket, socket_file};
use nearwire_wire::frame::Framing;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{self, SocketAddrUnix, SocketType, sockopt};

use crate::address::Address;
use crate::address::options::Options;
use crate::address::scheme::Scheme;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::kernel::access::Access;
use crate::transport::kernel::name::{self, NameFile, socket_path};
use crate::transport::kernel::socket::kind::{Bound, Protocol, SocketKind};
use crate::wait::interrupt;

/// A record is at most the send buffer less this.
const RECORD_OVERHEAD: usize = 32;
/// The kernel needs contiguous memory for a record, and never has more than this in one piece.
const LARGEST_RECORD: usize = 4 << 20;

pub const STREAM: SocketKind = SocketKind {
    protocol: Protocol::Unix,
    has_connections: true,
    record_limit: None,
    configure: |socket, options| match options.framing {
        Framing::Frames => Ok(()),
        // Without frames an urgent byte marks an abort, and a read would otherwise discard it.
        _ => sockopt::set_socket_oobinline(socket, true),
    },
    pair: |options| Ok(socket::pair(socket_type(options))?),
    bind,
    dial: dial_trusted,
};

pub const SEQPACKET: SocketKind = SocketKind {
    record_limit: Some(record_limit),
    configure: |socket, _| socket::stamp_records(socket),
    ..STREAM
};

pub const DGRAM: SocketKind =
    SocketKind { has_connections: false, configure: |_, _| Ok(()), dial, ..SEQPACKET };

fn socket_type(options: &Options) -> SocketType {
    match options.scheme {
        Scheme::Seqpacket => SocketType::SEQPACKET,
        Scheme::Dgram => SocketType::DGRAM,
        _ => SocketType::STREAM,
    }
}

/// Grows the send buffer to fit a `?max_message` that was given, and gives the longest record.
fn record_limit(socket: BorrowedFd<'_>, options: &Options) -> Result<Limit> {
    let size = || sockopt::socket_send_buffer_size(socket).doing("read a socket's buffer size");
    if let Some(record) = options.record_size() {
        let wanted = record.min(LARGEST_RECORD) + RECORD_OVERHEAD;
        if wanted > size()? {
            sockopt::set_socket_send_buffer_size(socket, wanted)
                .doing("set a socket's buffer size")?;
        }
    }
    let remedy =
        "give both ends ?chunk, or a ?max_message of up to 4MiB and twice net.core.wmem_max";
    Ok(Limit { bytes: (size()? - RECORD_OVERHEAD).min(LARGEST_RECORD), remedy })
}

fn abstract_name(address: &Address) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(&address.name().as_bytes()[1..])
}

fn bind(address: &mut Address) -> Result<Bound> {
    let socket = socket::new(socket_type(&address.options))?;
    let Some(path) = socket_path(address) else {
        // Ask before the bind, or the first datagrams could come without their sender's identity.
        if address.scheme() == Scheme::Dgram && Access::of(address).is_some() {
            sockopt::set_socket_passcred(&socket, true).doing("ask who sends each datagram")?;
        }
        let name = abstract_name(address).doing("bind the name")?;
        name::claim(|| net::bind(&socket, &name).doing("bind the name"))?;
        return Ok((socket, None));
    };
    let mode = address.options.permissions();
    let file = name::claim(|| {
        let bound = socket_file::bind(&socket, &path, mode, interrupt::has_stopped);
        bound.map_err(|error| match error.errno {
            Errno::ADDRINUSE => Error::of(ErrorKind::InUse),
            Errno::EXIST => name::path_is_taken_by_other_than("socket"),
            _ => error.into(),
        })
    })?;
    Ok((socket, Some(NameFile::new(file, address)?)))
}

/// Waits for the name to have an owner, whoever that is, and gives a socket connected to it.
pub fn dial(address: &Address) -> Result<OwnedFd> {
    let socket = socket::new(socket_type(&address.options))?;
    let connect = || match socket_path(address) {
        Some(path) => socket::at_path(&path, |name| net::connect(&socket, name)),
        None => net::connect(&socket, &abstract_name(address)?),
    };
    name::await_owner(&address.options, || match connect() {
        Err(Errno::NOENT | Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
        connected => connected.map(Some).doing("connect"),
    })?;
    ioctl_fionbio(&socket, false).doing("make a socket block")?;
    Ok(socket)
}

/// Like [`dial`], but it refuses an abstract name whose owner `?mode` does not trust.
fn dial_trusted(address: &Address) -> Result<OwnedFd> {
    let socket = dial(address)?;
    if let Some(access) = Access::of(address) {
        access.check_owner(&socket)?;
    }
    Ok(socket)
}
