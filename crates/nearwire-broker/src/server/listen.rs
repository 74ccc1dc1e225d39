//! The addresses that a broker listens on.

use std::io;
use std::os::fd::OwnedFd;

use nearwire::embed::Access;
use nearwire::{Address, Scheme};
use nearwire_net::{Acceptor, Tls, context};
use nearwire_proactor::{Fd, OpId};
use nearwire_sys::socket_file::{self, SocketFile};
use rustix::fs::Mode;
use rustix::net::{self, SocketAddrUnix, SocketType};

use crate::config::{Config, mode};
use crate::engine::peer::Protocol;
use crate::engine::state::ServerInfo;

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
}

impl Listeners {
    pub fn open(config: &Config) -> io::Result<Self> {
        let certificate = config.certificate.clone();
        let tls = certificate.map(|only| Tls::new(Vec::new(), only, &[])).transpose()?;
        let id = std::iter::repeat_with(fastrand::uppercase).take(32).collect();
        let info = ServerInfo { id, address: ([0; 4], 0).into(), is_secure: tls.is_some() };
        let mut listeners = Self { all: Vec::new(), addresses: Vec::new(), info };
        for text in &config.frames {
            Config::check_frames(text)
                .map_err(|why| io::Error::new(io::ErrorKind::InvalidInput, why))?;
            let address = Address::parse(text)?;
            match address.scheme() {
                Scheme::Tcp => listeners.add_tcp(address.name(), Protocol::Frames, tls.clone())?,
                Scheme::Unix => listeners.add_unix(&address)?,
                _ => listeners.add_shm(&address)?,
            }
        }
        if let Some(address) = &config.nats {
            listeners.add_tcp(address, Protocol::Nats, tls)?;
        }
        if let Some(address) = &config.metrics {
            listeners.add_tcp(address, Protocol::Metrics, None)?;
        }
        Ok(listeners)
    }

    fn add_tcp(&mut self, address: &str, protocol: Protocol, tls: Option<Tls>) -> io::Result<()> {
        let socket = nearwire_net::bind(address, 1)?.remove(0);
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
        let (socket, file) = unix(address)?;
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
