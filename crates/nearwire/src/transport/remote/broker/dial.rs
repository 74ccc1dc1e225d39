//! Starting a connection to a broker, on `tcp`, `unix` or `shm`. Only looking a host up blocks.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nearwire_wire::work::{self, CREDENTIALS, WORKER, WORKER_WITH_PREFETCH};

use super::link::{LONGEST_REASON, Link};
use crate::address::Address;
use crate::address::options::Wait;
use crate::address::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::remote::servers::{Credentials, ServerList, decode};
use crate::transport::remote::socket::Socket;
use crate::transport::remote::tls::Trust;
use crate::transport::{Rx, Tx};

/// A call that may not wait looks the hosts up no more often than this.
const RESOLVE_AGAIN: Duration = Duration::from_secs(5);

/// How to reach a broker on this machine. Other transports do that, so `open` supplies it.
#[derive(Clone, Copy)]
pub struct LocalDial {
    pub unix: fn(&Address) -> Result<OwnedFd>,
    pub shm: fn(&Address) -> Result<(Tx, Rx)>,
}

pub struct Dialer {
    pub address: Address,
    pub servers: ServerList,
    local: LocalDial,
    trust: Option<Trust>,
    /// The tags and payloads of the frames that open each connection.
    greeting: Vec<(u8, Vec<u8>)>,
    /// The hosts' addresses, each with its host's name. This round has `tried` the first ones.
    resolved: Vec<(SocketAddr, String)>,
    tried: usize,
    resolved_at: Instant,
}

impl Dialer {
    /// `role` is the tag of the first frame, which tells a client from a worker.
    pub fn new(address: &Address, role: u8, local: LocalDial) -> Result<Self> {
        let servers = ServerList::of(address)?;
        let queue = address.option("queue").map(decode).unwrap_or_default();
        work::queue_name(queue.as_bytes())
            .map_err(|why| Error::new(ErrorKind::InvalidAddress, why))?;
        let mut greeting = vec![match (role, address.options.prefetch) {
            (WORKER, Some(prefetch @ 2..)) => {
                (WORKER_WITH_PREFETCH, work::prefetch_greeting(prefetch, queue.as_bytes()))
            }
            _ => (role, queue.into()),
        }];
        greeting.extend(servers.credentials.clone().map(|credentials| match credentials {
            Credentials::Token(token) => (CREDENTIALS, token.into()),
            Credentials::Password(user, password) => {
                (CREDENTIALS, format!("{user}\0{password}").into())
            }
        }));
        Ok(Self {
            address: address.clone(),
            servers,
            local,
            trust: address.options.tls.then(|| Trust::of(address)).transpose()?,
            greeting,
            resolved: Vec::new(),
            tried: 0,
            resolved_at: Instant::now(),
        })
    }

    /// Whether this round has yet to try one of the hosts' addresses.
    pub fn has_untried(&self) -> bool {
        self.tried < self.resolved.len()
    }

    /// Makes one attempt, and queues the greeting. On `tcp` the connection is not complete yet.
    pub fn dial(&mut self, may_wait: bool) -> Result<Link> {
        let options = self.address.options;
        // The other transports must not wait for the name, since the caller repeats the attempt.
        let mut once = self.address.clone();
        once.options.connect_timeout = Duration::ZERO;
        let link = match self.address.scheme() {
            Scheme::Tcp => Link::on_socket(self.dial_tcp(may_wait)?, options),
            Scheme::Shm => {
                // The link spins by itself, and so its rings must not.
                once.options.wait = Wait::Sleep;
                once.options.max_message = options.max_message.max(LONGEST_REASON);
                Link::on_rings((self.local.shm)(&once)?, options)
            }
            _ => Link::on_socket(Socket::new((self.local.unix)(&once)?), options),
        };
        self.greeting.iter().try_for_each(|(tag, payload)| link.writer.queue(*tag, payload))?;
        Ok(link)
    }

    fn dial_tcp(&mut self, may_wait: bool) -> Result<Socket> {
        if !self.has_untried() {
            self.tried = 0;
            if may_wait || self.resolved.is_empty() || self.resolved_at.elapsed() >= RESOLVE_AGAIN {
                self.resolve()?;
            }
        }
        let (server, host) = &self.resolved[self.tried];
        self.tried += 1;
        let socket = Socket::dial(*server)?;
        if let Some(trust) = &self.trust {
            socket.start_tls(trust, host)?;
        }
        Ok(socket)
    }

    /// Looks every host up. It fails only if none has an address.
    fn resolve(&mut self) -> Result<()> {
        self.resolved_at = Instant::now();
        let mut resolved = Vec::new();
        let mut failure = Error::of(ErrorKind::NotFound);
        for host in &self.servers.hosts {
            match host.resolve() {
                Ok(found) => resolved.extend(found.into_iter().map(|it| (it, host.name.clone()))),
                Err(error) => failure = error,
            }
        }
        if resolved.is_empty() {
            return Err(failure);
        }
        self.resolved = resolved;
        Ok(())
    }
}
