//! Listening, and what happens when descriptors run out.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use nearwire_proactor::{Done, Fd, Io, Op, OpId};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Notice, context};

/// How long to leave accepting alone after it has failed.
const PAUSE: Duration = Duration::from_millis(20);
/// How many waiting connections are turned away in each pause.
const SHED: usize = 256;

/// Raises this process's limit on descriptors as far as it may, and gives it.
pub fn raise_descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    getrlimit(Resource::Nofile).current.and_then(|now| now.try_into().ok()).unwrap_or(usize::MAX)
}

/// Checks that an address has the form that [`bind`] takes.
pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(text.into())
        }
        _ => Err("write HOST:PORT, such as 127.0.0.1:8080, or 0.0.0.0:8080 for every interface"),
    }
}

/// Gives `copies` listeners on `HOST:PORT`, among which the kernel spreads connections.
pub fn bind(address: &str, copies: usize) -> io::Result<Vec<TcpListener>> {
    let bind = || {
        let found: Vec<_> = address.to_socket_addrs()?.collect();
        // Most clients try IPv4 for a name such as localhost, and some try nothing else.
        let wanted = found.iter().find(|address| address.is_ipv4()).or(found.first());
        // Alone first, or a second server could share the port unnoticed.
        let wanted = *wanted.ok_or(io::ErrorKind::NotFound)?;
        let alone = when_free(|| listen(wanted, false))?;
        if copies == 1 {
            return Ok(vec![alone]);
        }
        sockopt::set_socket_reuseport(&alone, true)?;
        let address = alone.local_addr()?;
        [Ok(alone)].into_iter().chain((1..copies).map(|_| listen(address, true))).collect()
    };
    bind().map_err(context(format!("cannot listen on {address}")))
}

/// Tries for half a second while an address is in use. A server that was killed keeps its
/// listeners for a moment, until the kernel has taken its ring down.
pub fn when_free<T>(mut listen: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..50 {
        match listen() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                std::thread::sleep(Duration::from_millis(10))
            }
            listened => return listened,
        }
    }
    listen()
}

fn listen(address: SocketAddr, shared: bool) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_reuseport(&socket, shared)?;
    if address.is_ipv6() {
        // So that `[::]:80` and `0.0.0.0:80` can both be given.
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    // Accepted sockets inherit this.
    sockopt::set_tcp_nodelay(&socket, true)?;
    net::bind(&socket, &address)?;
    // The kernel cuts it to net.core.somaxconn.
    net::listen(&socket, i32::MAX)?;
    Ok(socket.into())
}

/// Accepts connections for a handler. With no descriptor left, it turns those that wait away
/// instead of leaving them to hang, and goes on when there are some again.
pub struct Door {
    listener: Option<Fd>,
    tag: u64,
    op: Option<OpId>,
    /// Given up for a moment, to accept a connection that is to be refused.
    spare: Option<OwnedFd>,
    refusal: &'static [u8],
    notice: Notice,
}

impl Door {
    /// Its completions have `tag`. Those that it turns away are sent `refusal`.
    pub fn new(listener: impl Into<OwnedFd>, tag: u64, refusal: &'static [u8]) -> io::Result<Self> {
        let (listener, spare) = (Some(Fd::new(listener)?), Some(spare()?));
        Ok(Self { listener, tag, op: None, spare, refusal, notice: Notice::default() })
    }

    /// Starts to accept.
    pub fn open(&mut self, io: &Io) {
        self.op = self.listener.as_ref().map(|fd| io.submit(self.tag, Op::accept_each(fd)));
    }

    /// Stops for good. Connections that were accepted already still come.
    pub fn close(&mut self, io: &Io) {
        self.listener = None;
        self.op.inspect(|&op| io.cancel(op));
    }

    /// Whether it was closed, and no more can come.
    pub fn is_closed(&self) -> bool {
        self.listener.is_none() && self.op.is_none()
    }

    /// Takes a completion with its tag, and gives the connection if that is one.
    pub fn complete(&mut self, io: &Io, done: Done) -> Option<Fd> {
        match done {
            Done::Opened(Ok(socket)) => return Some(socket),
            Done::Opened(Err(error)) if self.listener.is_some() => {
                if let Some(Errno::MFILE | Errno::NFILE) = Errno::from_io_error(&error) {
                    self.shed();
                }
                self.op = Some(io.submit(self.tag, Op::sleep(PAUSE)));
            }
            _ => self.open(io),
        }
        None
    }

    /// Sends a connection the refusal, as far as that goes without waiting.
    pub fn refuse(&self, socket: impl std::os::fd::AsFd) {
        // A close with unread bytes is a reset, which can overtake the refusal.
        let _ = net::recv(&socket, &mut [0; 4096], net::RecvFlags::DONTWAIT);
        let _ = net::send(&socket, self.refusal, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    fn shed(&mut self) {
        let Some(listener) = &self.listener else { return };
        self.spare = None;
        let waiting = std::iter::from_fn(|| net::accept_with(listener, SocketFlags::CLOEXEC).ok());
        if waiting.take(SHED).map(|socket| self.refuse(socket)).count() > 0 {
            self.notice.give("out of descriptors, so connections are refused; raise ulimit -n");
        }
        self.spare = spare().ok();
    }
}

fn spare() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}
