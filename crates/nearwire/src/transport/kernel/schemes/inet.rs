//! The network schemes: `tcp` and `udp`.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::Duration;

use nearwire_sys::{fd, tcp};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::after_handover;
use super::sockets::SocketFamily;
use crate::address::Address;
use crate::address::options::Options;
use crate::error::{Doing, Error, ErrorKind, Result};
use crate::transport::kernel::listener::SocketListener;
use crate::transport::{Rx, Transport};
use crate::wait::deadline::Deadline;
use crate::wait::poller::poll_one;
use crate::wait::retry::await_peer;

const LOOPBACK: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);
/// The least and most time for one attempt, so that a silent address leaves time for the others.
const ATTEMPT: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(3)];

fn resolve(address: &Address) -> Result<Vec<SocketAddr>> {
    let form = "write host:port, as in 127.0.0.1:4000, [::1]:4000 or localhost:4000";
    tcp::resolve(address.name()).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => {
            Error::new(ErrorKind::InvalidAddress, error.to_string()).remedy(form)
        }
        _ => Error::new(ErrorKind::NotFound, format!("cannot find the host: {error}")).remedy(form),
    })
}

/// Binds the first of the host's addresses that this machine has, and notes a port that was 0.
fn bind<T: From<OwnedFd> + Into<OwnedFd>>(
    address: &mut Address,
    bind: fn(SocketAddr) -> io::Result<T>,
    local: fn(&T) -> io::Result<SocketAddr>,
) -> Result<T> {
    let mut bound = Err(io::ErrorKind::AddrNotAvailable.into());
    for place in resolve(address)? {
        bound = fd::create(|| bind(place));
        match &bound {
            Ok(socket) if place.port() == 0 => {
                *address = address.renamed(local(socket).doing("read the port")?)?
            }
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => continue,
            _ => {}
        }
        break;
    }
    bound.doing("bind the address")
}

pub struct Tcp;

impl SocketFamily for Tcp {
    fn pair(&self, _: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let connect = || {
            let listener = fd::create(|| TcpListener::bind(LOOPBACK))?;
            let ours = dial(&listener.local_addr()?, ATTEMPT[1])?;
            // Any program on the machine could have connected first.
            loop {
                let theirs = fd::create(|| listener.accept().map(|(theirs, _)| theirs))?;
                if theirs.peer_addr().ok() == Some(ours.local_addr()?) {
                    return io::Result::Ok((ours.into(), theirs.into()));
                }
            }
        };
        connect().doing("connect over loopback")
    }

    fn bind(&self, address: &mut Address) -> Result<SocketListener> {
        let listener =
            after_handover(|| bind(address, TcpListener::bind, TcpListener::local_addr))?;
        listener.set_nonblocking(true).doing("keep a socket from blocking")?;
        SocketListener::new(listener.into(), None, address)
    }

    fn dial(&self, address: &Address) -> Result<OwnedFd> {
        let places = resolve(address)?;
        let mut deadline = Deadline::In(address.options.connect_timeout).started();
        let (mut each, mut last) = (deadline, None);
        let connected = await_peer(&mut deadline, || {
            for place in &places {
                match dial(place, each.within(ATTEMPT[1]).max(ATTEMPT[0])) {
                    Ok(stream) => return Ok(Some(stream.into())),
                    Err(error) => match Err::<(), _>(error).doing("connect") {
                        Err(error) if error.kind() == ErrorKind::Exhausted => return Err(error),
                        failed => last = failed.err(),
                    },
                }
            }
            Ok(None)
        });
        connected?.ok_or_else(|| {
            match last.filter(|error| error.raw_os_error() != Some(libc::ECONNREFUSED)) {
                Some(error) => Error::new(ErrorKind::NotFound, error.to_string())
                    .remedy("check the host and the route to it"),
                None => Error::not_found(address.options.connect_timeout),
            }
        })
    }
}

pub struct Udp;

impl SocketFamily for Udp {
    fn pair(&self, _: &Options) -> Result<(OwnedFd, OwnedFd)> {
        let connect = || {
            let bind = || fd::create(|| UdpSocket::bind(LOOPBACK));
            let (ours, theirs) = (bind()?, bind()?);
            ours.connect(theirs.local_addr()?)?;
            theirs.connect(ours.local_addr()?)?;
            io::Result::Ok((ours.into(), theirs.into()))
        };
        connect().doing("connect over loopback")
    }

    fn named_receiver(&self, address: &mut Address) -> Result<Rx> {
        let socket = after_handover(|| bind(address, UdpSocket::bind, UdpSocket::local_addr))?;
        self.receiver(socket.into(), &address.options)
    }

    fn dial(&self, address: &Address) -> Result<OwnedFd> {
        let mut connected = Err(io::ErrorKind::AddrNotAvailable.into());
        for place in resolve(address)? {
            let any = if place.is_ipv6() {
                Ipv6Addr::UNSPECIFIED.into()
            } else {
                Ipv4Addr::UNSPECIFIED.into()
            };
            let connect = |socket: UdpSocket| socket.connect(place).map(|()| socket.into());
            let bind = || fd::create(|| UdpSocket::bind(SocketAddr::new(any, 0)));
            connected = connected.or_else(|_: io::Error| bind().and_then(connect));
        }
        connected.doing("connect")
    }
}

/// Like `TcpStream::connect_timeout`, whose wait could not be stopped.
fn dial(place: &SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::from(tcp::dial(*place)?);
    let mut deadline = Deadline::In(timeout);
    while poll_one(&stream, PollFlags::OUT, deadline.left())?.is_empty() {
        if deadline.passed() {
            return Err(Errno::TIMEDOUT.into());
        }
    }
    stream.take_error()?.map_or_else(|| stream.set_nonblocking(false), Err).map(|()| stream)
}
