//! The addresses that a broker listens on.

use std::io;
use std::os::fd::OwnedFd;

use nearwire::embed::Access;
use nearwire::{Address, Scheme};
use nearwire_net::{Acceptor, Endpoint, PassedSocket, PassedSockets, Tls, context};
use nearwire_proactor::{Fd, OpId};
use nearwire_sys::socket_file::{self, SocketFile};
use rustix::fs::Mode;
use rustix::net::{self, SocketAddrUnix, SocketType};

use crate::config::{Config, mode};
use crate::engine::peer::Protocol;
use crate::engine::state::ServerInfo;

const NATS_PORT: u16 = 4222;
const FRAMES_PORT: u16 = 4223;
const METRICS_PORT: u16 = 8222;
/// What a peer is told when there is no descriptor for it, in each protocol.
const FULL_NATS: &[u8] = b"-ERR 'maximum connections exceeded'\r\n";
const FULL_FRAMES: &[u8] = b"\x1c\x01maximum connections exceeded";

pub enum Listener {
    Socket {
        acceptor: Acceptor,
        protocol: Protocol,
        tls: Option<Tls>,
        file: Option<SocketFile>,
        /// Whom an abstract socket admits, which has no file to carry permissions.
        access: Option<Access>,
    },
    Shm {
        listener: Box<nearwire::Listener>,
        /// Readable when a peer waits to be accepted.
        ready: Fd,
        op: Option<OpId>,
    },
    Closed,
}

/// All of a broker's listeners. The index of each is the tag of its completions.
pub struct Listeners {
    pub all: Vec<Listener>,
    /// Their addresses, with the ports that the kernel chose.
    pub addresses: Vec<String>,
    pub info: ServerInfo,
    tls: Option<Tls>,
    /// The sockets from systemd that no listener has taken yet.
    passed: PassedSockets,
}

impl Listeners {
    pub fn open(config: &Config, passed: PassedSockets) -> io::Result<Self> {
        let tls = config.tls()?;
        let id = std::iter::repeat_with(fastrand::uppercase).take(32).collect();
        let info = ServerInfo { id, address: ([0; 4], 0).into(), is_secure: tls.is_some() };
        let config = &with_defaults(config.clone(), &passed);
        let frames = config.frames.iter().map(|text| Address::parse(text));
        let mut frames = frames.collect::<Result<Vec<_>, _>>()?;
        // One socket on every interface can serve several of the addresses.
        for socket in passed.iter() {
            let mut is_taken = false;
            frames.retain(|address| {
                let is_served = address.scheme() == Scheme::Tcp && socket.serves(address.name());
                !(is_served && std::mem::replace(&mut is_taken, true))
            });
        }
        let mut listeners = Self { all: Vec::new(), addresses: Vec::new(), info, tls, passed };
        for address in frames {
            match address.scheme() {
                Scheme::Tcp => listeners.add_tcp(address.name(), Protocol::Frames)?,
                Scheme::Unix => listeners.add_unix(&address)?,
                _ => listeners.add_shm(&address)?,
            }
        }
        if let Some(address) = &config.nats {
            listeners.add_tcp(address, Protocol::Nats)?;
        }
        if let Some(address) = &config.metrics {
            listeners.add_tcp(address, Protocol::Metrics)?;
        }
        listeners.add_other_passed()?;
        Ok(listeners)
    }

    /// Adds the sockets from systemd that are at none of the addresses in the settings.
    fn add_other_passed(&mut self) -> io::Result<()> {
        let examine = |socket: &PassedSocket| Ok((socket.endpoint.clone(), protocol_of(socket)?));
        let others = self.passed.iter().map(examine).collect::<io::Result<Vec<_>>>()?;
        others.into_iter().try_for_each(|(endpoint, protocol)| match endpoint {
            Endpoint::Tcp(address) => self.add_tcp(&address.to_string(), protocol),
            Endpoint::Unix(name) => {
                let escaped = name.replace('%', "%25").replace('?', "%3F");
                self.add_unix(&Address::parse(&format!("unix://{escaped}"))?)
            }
        })
    }

    fn add_tcp(&mut self, address: &str, protocol: Protocol) -> io::Result<()> {
        let socket = self.passed.take_or_bind(address, 1)?.remove(0);
        let tls = self.tls.clone().filter(|_| protocol != Protocol::Metrics);
        // So the request of a worker whose machine has vanished goes to another.
        nearwire_sys::tcp::drop_unresponsive_peer(&socket)?;
        let address = socket.local_addr()?;
        if protocol == Protocol::Nats {
            self.info.address = address;
        }
        let (scheme, refusal): (_, &[u8]) = match protocol {
            Protocol::Nats => ("nats", FULL_NATS),
            Protocol::Frames if tls.is_none() => ("tcp", FULL_FRAMES),
            Protocol::Frames => ("tcp", b""),
            Protocol::Metrics => ("http", b""),
        };
        let query = if tls.is_some() { "?tls" } else { "" };
        self.addresses.push(format!("{scheme}://{address}{query}"));
        let acceptor = Acceptor::new(socket, self.all.len() as u64, refusal)?;
        self.all.push(Listener::Socket { acceptor, protocol, tls, file: None, access: None });
        Ok(())
    }

    fn add_unix(&mut self, address: &Address) -> io::Result<()> {
        let name = match address.name() {
            name if name.starts_with('@') => name.into(),
            _ => std::path::absolute(address.path())?.to_string_lossy().into_owned(),
        };
        let (socket, file) = match self.passed.take_unix(&name) {
            Some(socket) => (socket, None),
            None => unix(address)?,
        };
        let acceptor = Acceptor::new(socket, self.all.len() as u64, FULL_FRAMES)?;
        let access = Access::of(address);
        self.addresses.push(format!("unix://{}", address.name()));
        self.all.push(Listener::Socket {
            acceptor,
            protocol: Protocol::Frames,
            tls: None,
            file,
            access,
        });
        Ok(())
    }

    fn add_shm(&mut self, address: &Address) -> io::Result<()> {
        let mut listener = Box::new(nearwire::listen(address)?);
        let ready = Fd::new(listener.descriptor()?.try_clone_to_owned()?)?;
        self.addresses.push(format!("shm://{}", address.name()));
        self.all.push(Listener::Shm { listener, ready, op: None });
        Ok(())
    }
}

/// Adds the default addresses, if nothing else says where to listen for either protocol.
fn with_defaults(mut config: Config, passed: &PassedSockets) -> Config {
    let is_for_metrics = |socket: &PassedSocket| {
        config.metrics.as_ref().is_some_and(|address| socket.serves(address))
            || protocol_of(socket).is_ok_and(|protocol| protocol == Protocol::Metrics)
    };
    if config.nats.is_none() && config.frames.is_empty() && passed.iter().all(is_for_metrics) {
        config.nats = Some(format!("127.0.0.1:{NATS_PORT}"));
        config.frames.push(format!("tcp://127.0.0.1:{FRAMES_PORT}"));
        if passed.iter().next().is_none() {
            config.metrics.get_or_insert(format!("127.0.0.1:{METRICS_PORT}"));
        }
    }
    config
}

/// What a socket from systemd is for, by its name or else by its port.
fn protocol_of(socket: &PassedSocket) -> io::Result<Protocol> {
    let PassedSocket { name, endpoint, .. } = socket;
    let unusable = |why: &str| {
        let text = format!("cannot use the socket {name:?} at {endpoint} from systemd: {why}");
        Err(io::Error::new(io::ErrorKind::InvalidInput, text))
    };
    match (&*name.to_ascii_lowercase(), endpoint) {
        ("nats" | "metrics", Endpoint::Unix(_)) => unusable("a Unix socket can only carry frames"),
        ("frames", _) | (_, Endpoint::Unix(_)) => Ok(Protocol::Frames),
        ("nats", _) => Ok(Protocol::Nats),
        ("metrics", _) => Ok(Protocol::Metrics),
        (_, Endpoint::Tcp(address)) => match address.port() {
            NATS_PORT => Ok(Protocol::Nats),
            FRAMES_PORT => Ok(Protocol::Frames),
            METRICS_PORT => Ok(Protocol::Metrics),
            _ => unusable(
                "its protocol is unknown; give its address in the settings, \
                 or set FileDescriptorName= to nats, frames or metrics",
            ),
        },
    }
}

/// A file that a dead broker left is replaced. An abstract socket has no file.
fn unix(address: &Address) -> io::Result<(OwnedFd, Option<SocketFile>)> {
    let listen = || {
        let socket = nearwire_sys::socket::new(SocketType::STREAM)?;
        let mut file = None;
        if let Some(name) = address.name().strip_prefix('@') {
            net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        } else {
            let mode = Mode::from_raw_mode(mode(address.as_ref()).unwrap_or(0o600));
            file = Some(socket_file::bind(&socket, &address.path(), mode, || false)?);
        }
        net::listen(&socket, i32::MAX)?;
        Ok((socket, file))
    };
    nearwire_net::when_free(listen).map_err(context(format!("cannot listen on {address}")))
}
