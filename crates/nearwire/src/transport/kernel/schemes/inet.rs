//! The network schemes: `tcp` and `udp`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::Duration;

use nearwire_sys::{fd, tcp};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, getsockname, sockopt};

use crate::address::Address;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::message::limit::Limit;
use crate::transport::kernel::name;
use crate::transport::kernel::socket::kind::{Bound, Protocol, SocketKind};
use crate::transport::kernel::socket::silence;
use crate::wait::deadline::Deadline;
use crate::wait::poller::poll_one;
use crate::wait::retry::await_peer;

const LOOPBACK: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);
/// The bounds of one attempt to connect. The upper one leaves time for a host's other addresses.
const SHORTEST_ATTEMPT: Duration = Duration::from_millis(100);
const LONGEST_ATTEMPT: Duration = Duration::from_secs(3);

pub const TCP: SocketKind = SocketKind {
    protocol: Protocol::Tcp,
    has_connections: true,
    record_limit: None,
    configure: |socket, _| {
        sockopt::set_tcp_nodelay(socket, true).and_then(|()| silence::watch(socket))
    },
    pair: |_| tcp_pair().doing("connect over loopback"),
    bind: |address| name::claim(|| bind(address, |at| TcpListener::bind(at).map(OwnedFd::from))),
    dial: dial_tcp,
};

pub const UDP: SocketKind = SocketKind {
    protocol: Protocol::Basic,
    has_connections: false,
    record_limit: Some(|socket, _| {
        let is_v6 = sockopt::socket_domain(socket) == Ok(AddressFamily::INET6);
        Ok(Limit { bytes: if is_v6 { 65_527 } else { 65_507 }, remedy: "split it, or use tcp://" })
    }),
    // Datagrams that do not fit this buffer are lost. The kernel caps it at `net.core.rmem_max`.
    configure: |socket, _| sockopt::set_socket_recv_buffer_size(socket, 4 << 20),
    pair: |_| udp_pair().doing("connect over loopback"),
    bind: |address| name::claim(|| bind(address, |at| UdpSocket::bind(at).map(OwnedFd::from))),
    dial: dial_udp,
};

fn resolve(address: &Address) -> Result<Vec<SocketAddr>> {
    tcp::resolve(address.name()).map_err(|cause| {
        let error = match cause.kind() {
            io::ErrorKind::InvalidInput => Error::new(ErrorKind::InvalidAddress, cause.to_string()),
            _ => Error::new(ErrorKind::NotFound, format!("cannot find the host: {cause}")),
        };
        error.remedy("write host:port, as in 127.0.0.1:4000, [::1]:4000 or localhost:4000")
    })
}

/// Binds the first of the host's addresses that this machine has. If the port was 0, it changes
/// `address` to show the one that the kernel chose.
fn bind(address: &mut Address, bind: fn(SocketAddr) -> io::Result<OwnedFd>) -> Result<Bound> {
    let mut bound = Err(io::ErrorKind::AddrNotAvailable.into());
    for candidate in resolve(address)? {
        bound = fd::create(|| bind(candidate));
        match &bound {
            Ok(socket) if candidate.port() == 0 => {
                let chosen = getsockname(socket).and_then(SocketAddr::try_from);
                *address = address.renamed(chosen.doing("read the port")?)?;
            }
            // A port in use ends the search: on another address, the name would have two owners.
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => continue,
            _ => {}
        }
        break;
    }
    Ok((bound.doing("bind the address")?, None))
}

fn tcp_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let listener = fd::create(|| TcpListener::bind(LOOPBACK))?;
    let ours = connect(listener.local_addr()?, LONGEST_ATTEMPT)?;
    // Any program on the machine could have connected first.
    loop {
        let theirs = fd::create(|| listener.accept().map(|(theirs, _)| theirs))?;
        if theirs.peer_addr().ok() == Some(ours.local_addr()?) {
            return Ok((ours.into(), theirs.into()));
        }
    }
}

fn dial_tcp(address: &Address) -> Result<OwnedFd> {
    let candidates = resolve(address)?;
    let mut deadline = Deadline::In(address.options.connect_timeout).started();
    let mut same_deadline = deadline;
    let mut last_error = None;
    let connected = await_peer(&mut deadline, || {
        for &candidate in &candidates {
            let timeout = same_deadline.within(LONGEST_ATTEMPT).max(SHORTEST_ATTEMPT);
            match connect(candidate, timeout).doing("connect") {
                Ok(stream) => return Ok(Some(stream.into())),
                Err(error) if error.kind() == ErrorKind::Exhausted => return Err(error),
                Err(error) => last_error = Some(error),
            }
        }
        Ok(None)
    })?;
    connected.ok_or_else(|| match last_error {
        Some(error) if error.raw_os_error() != Some(Errno::CONNREFUSED.raw_os_error()) => {
            Error::new(ErrorKind::NotFound, error.to_string())
                .remedy("check the host and the route to it")
        }
        _ => Error::not_found(address.options.connect_timeout),
    })
}

/// Like `TcpStream::connect_timeout`, whose wait could not be interrupted.
fn connect(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::from(tcp::dial(address)?);
    let mut deadline = Deadline::In(timeout);
    while poll_one(&stream, PollFlags::OUT, deadline.left())?.is_empty() {
        if deadline.passed() {
            return Err(Errno::TIMEDOUT.into());
        }
    }
    match stream.take_error()? {
        Some(error) => Err(error),
        None => stream.set_nonblocking(false).map(|()| stream),
    }
}

fn udp_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let bind = || fd::create(|| UdpSocket::bind(LOOPBACK));
    let (ours, theirs) = (bind()?, bind()?);
    ours.connect(theirs.local_addr()?)?;
    theirs.connect(ours.local_addr()?)?;
    Ok((ours.into(), theirs.into()))
}

/// Connects to the first of the host's addresses to which there is a route.
fn dial_udp(address: &Address) -> Result<OwnedFd> {
    let connect = |to: SocketAddr| {
        let any: IpAddr =
            if to.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let socket = fd::create(|| UdpSocket::bind((any, 0)))?;
        socket.connect(to).map(|()| socket.into())
    };
    let mut connected: io::Result<_> = Err(io::ErrorKind::AddrNotAvailable.into());
    for candidate in resolve(address)? {
        connected = connected.or_else(|_| connect(candidate));
    }
    connected.doing("connect")
}
