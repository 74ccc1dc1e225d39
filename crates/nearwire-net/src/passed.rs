//! Listening sockets that systemd opened for a server.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::{env, fmt, io};

use nearwire_sys::tcp;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType, sockopt};

use crate::error::context;
use crate::listen;

/// Where a socket listens.
#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    /// A TCP port.
    Tcp(SocketAddr),
    /// A Unix socket's path, or `@NAME` for an abstract one.
    Unix(String),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(name) => name.fmt(f),
        }
    }
}

/// One socket from systemd.
#[derive(Debug)]
pub struct PassedSocket {
    /// The unit's `FileDescriptorName=`, which by default is the name of the unit.
    pub name: String,
    /// Where it listens.
    pub endpoint: Endpoint,
    /// systemd keeps a copy for the server's next run, so this must never be shut down.
    socket: OwnedFd,
}

impl PassedSocket {
    /// Whether it gets the connections to `HOST:PORT`. One on every interface gets those to each.
    pub fn serves(&self, address: &str) -> bool {
        let Endpoint::Tcp(own) = self.endpoint else { return false };
        let has_both_families = own.is_ipv6() && sockopt::ipv6_v6only(&self.socket) == Ok(false);
        let covers = |wanted: &SocketAddr| {
            let has_family = has_both_families || own.is_ipv4() == wanted.is_ipv4();
            let has_host = own.ip() == wanted.ip() || (own.ip().is_unspecified() && has_family);
            has_host && own.port() == wanted.port()
        };
        tcp::resolve(address).is_ok_and(|found| found.iter().any(covers))
    }

    fn examine(socket: OwnedFd, name: &str) -> io::Result<Self> {
        let is_stream = sockopt::socket_type(&socket) == Ok(SocketType::STREAM);
        if !is_stream || !sockopt::socket_acceptconn(&socket)? {
            return Err(io::Error::other(
                "it is not a listening stream socket; use ListenStream= and Accept=no",
            ));
        }
        let address = net::getsockname(&socket)?;
        let endpoint = match address.address_family() {
            AddressFamily::INET | AddressFamily::INET6 => {
                // Accepted sockets inherit this.
                sockopt::set_tcp_nodelay(&socket, true)?;
                Endpoint::Tcp(address.try_into()?)
            }
            AddressFamily::UNIX => Endpoint::Unix(unix_name(&address.try_into()?)),
            _ => return Err(io::Error::other("it is neither a TCP nor a Unix socket")),
        };
        Ok(Self { name: name.into(), endpoint, socket })
    }
}

fn unix_name(address: &SocketAddrUnix) -> String {
    match address.abstract_name() {
        Some(name) => format!("@{}", String::from_utf8_lossy(name)),
        None => String::from_utf8_lossy(address.path_bytes().unwrap_or_default()).into(),
    }
}

/// The sockets that systemd passed and that the server has yet to take. By default there are none.
///
/// A server first adds to its settings the endpoint of each socket that [serves](PassedSocket::serves)
/// none of their addresses, so that no socket goes unanswered. Then it opens each address through this.
#[derive(Debug, Default)]
pub struct PassedSockets(Vec<PassedSocket>);

impl PassedSockets {
    /// Takes those that `LISTEN_FDS` counts, if `LISTEN_PID` is this process. It works once.
    pub fn from_systemd() -> io::Result<Self> {
        let sockets = nearwire_sys::listen_fds::take();
        let sockets = sockets.map_err(context("cannot take sockets from systemd"))?;
        let names = env::var("LISTEN_FDNAMES").unwrap_or_default();
        let names = names.split_terminator(':').chain(std::iter::repeat("unknown"));
        let examined = sockets.into_iter().zip(names).map(|(socket, name)| {
            let what = format!("cannot use the socket {name:?} from systemd");
            PassedSocket::examine(socket, name).map_err(context(what))
        });
        examined.collect::<io::Result<_>>().map(Self)
    }

    /// Gives them in systemd's order.
    pub fn iter(&self) -> impl Iterator<Item = &PassedSocket> {
        self.0.iter()
    }

    /// Gives `copies` descriptors of the socket that serves `HOST:PORT`. If none does, it
    /// [binds](listen::bind) the address.
    pub fn take_or_bind(&mut self, address: &str, copies: usize) -> io::Result<Vec<TcpListener>> {
        match self.take(|passed| passed.serves(address)) {
            Some(socket) => (0..copies).map(|_| Ok(socket.try_clone()?.into())).collect(),
            None => listen::bind(address, copies),
        }
    }

    /// Gives the Unix socket at this path or `@NAME`. Its file is systemd's to remove.
    pub fn take_unix(&mut self, name: &str) -> Option<OwnedFd> {
        // `/var/run` is a link to `/run`.
        let real = |name: &str| {
            let path = std::fs::canonicalize(name).ok().filter(|_| !name.starts_with('@'));
            path.unwrap_or_else(|| name.into())
        };
        self.take(
            |passed| matches!(&passed.endpoint, Endpoint::Unix(own) if real(own) == real(name)),
        )
    }

    fn take(&mut self, is_wanted: impl Fn(&PassedSocket) -> bool) -> Option<OwnedFd> {
        let index = self.0.iter().position(is_wanted)?;
        Some(self.0.remove(index).socket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_on_every_interface_serves_each_host_of_its_family_on_its_port() {
        for (own, serves_any) in [("0.0.0.0:80", true), ("127.0.0.1:80", false)] {
            let own = own.parse().unwrap();
            let socket = tcp::socket(own, net::SocketFlags::empty()).unwrap();
            let passed = PassedSocket { name: String::new(), endpoint: Endpoint::Tcp(own), socket };
            let addresses = ["127.0.0.1:80", "0.0.0.0:80", "[::]:80", "127.0.0.1:81"];
            assert_eq!(addresses.map(|it| passed.serves(it)), [true, serves_any, false, false]);
        }
    }
}
