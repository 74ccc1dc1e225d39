//! Which sockets a server listens on: those of its settings, and those from systemd.

use std::io;
use std::net::{SocketAddr, TcpListener};

use nearwire_net::{Acceptor, Endpoint, PassedSockets, Tls};

use super::update::Role;
use crate::config::{Config, Listen};

const REFUSAL: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

#[derive(Clone, Default)]
pub struct Listeners {
    pub open: Vec<Listener>,
    /// No tag is used twice, since a closed listener's last completions may still come.
    next_tag: u64,
}

#[derive(Clone)]
pub struct Listener {
    pub listen: Listen,
    pub bound: SocketAddr,
    tag: u64,
    /// It came from systemd, so it cannot be opened again, and is never closed.
    is_passed: bool,
}

/// For each thread, its new acceptors with their tags.
pub type Acceptors = Vec<Vec<(u64, Acceptor)>>;

impl Listeners {
    /// Gives the listeners that `config` asks for, and opens those that are not among these.
    pub fn change(
        &self,
        config: &Config,
        mut passed: PassedSockets,
    ) -> io::Result<(Self, Acceptors)> {
        let mut next = Self { open: Vec::new(), next_tag: self.next_tag };
        let mut acceptors: Acceptors = (0..config.threads).map(|_| Vec::new()).collect();
        let mut unclaimed = self.open.clone();
        let has_passed = passed.iter().next().is_some() || self.open.iter().any(|it| it.is_passed);
        for listen in config.listen.iter().filter(|listen| !(listen.is_default && has_passed)) {
            next.open.push(match unclaimed.iter().position(|old| old.is_for(&listen.address)) {
                Some(index) => Listener { listen: listen.clone(), ..unclaimed.remove(index) },
                None => Listener::open(listen, &mut next.next_tag, &mut passed, &mut acceptors)?,
            });
        }
        // A site with a certificate is not given out in the clear unless the settings say so.
        let tls = config.hosts.iter().any(|host| host.certificate.is_some());
        let unnamed = |address: SocketAddr| Listen { tls, ..Listen::new(address.to_string()) };
        for old in unclaimed.into_iter().filter(|old| old.is_passed) {
            next.open.push(Listener { listen: unnamed(old.bound), ..old });
        }
        for address in tcp_addresses(&passed)? {
            let listen = unnamed(address);
            next.open.push(Listener::open(
                &listen,
                &mut next.next_tag,
                &mut passed,
                &mut acceptors,
            )?);
        }
        Ok((next, acceptors))
    }

    pub fn roles(&self, tls: Option<&Tls>) -> Vec<(u64, Role)> {
        let https = self.open.iter().find(|it| it.listen.tls).map(|it| it.bound.port());
        let role = |listen: &Listen| Role {
            tls: tls.filter(|_| listen.tls).cloned(),
            redirect: https.filter(|_| listen.redirect_to_https),
        };
        self.open.iter().map(|it| (it.tag, role(&it.listen))).collect()
    }
}

impl Listener {
    fn open(
        listen: &Listen,
        next_tag: &mut u64,
        passed: &mut PassedSockets,
        acceptors: &mut Acceptors,
    ) -> io::Result<Self> {
        let is_passed = passed.iter().any(|socket| socket.serves(&listen.address));
        let copies: Vec<TcpListener> = passed.take_or_bind(&listen.address, acceptors.len())?;
        let (bound, tag) = (copies[0].local_addr()?, *next_tag);
        *next_tag += 1;
        for (copy, thread) in copies.into_iter().zip(acceptors) {
            // Accepted sockets inherit this. The acknowledgement of the first request then
            // travels with its response, which saves a packet.
            rustix::net::sockopt::set_tcp_quickack(&copy, false)?;
            let acceptor = Acceptor::new(copy, tag, if listen.tls { b"" } else { REFUSAL })?;
            thread.push((tag, acceptor.taking_turns(is_passed)));
        }
        Ok(Self { listen: listen.clone(), bound, tag, is_passed })
    }

    /// Whether it already listens at `HOST:PORT`, however that is written.
    fn is_for(&self, address: &str) -> bool {
        let covers = |wanted: &SocketAddr| {
            let is_wide = self.is_passed && self.bound.ip().is_unspecified();
            wanted.port() == self.bound.port() && (is_wide || wanted.ip() == self.bound.ip())
        };
        let resolved = || nearwire_sys::tcp::resolve(address).unwrap_or_default();
        self.listen.address == address || resolved().iter().any(covers)
    }
}

fn tcp_addresses(passed: &PassedSockets) -> io::Result<Vec<SocketAddr>> {
    let addresses = passed.iter().map(|socket| match &socket.endpoint {
        Endpoint::Tcp(address) => Ok(*address),
        Endpoint::Unix(name) => Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            format!(
                "cannot use the Unix socket {name:?} from systemd: \
                 the file server takes only TCP, so give ListenStream= a port"
            ),
        )),
    });
    addresses.collect()
}
