//! The addresses that a broker listens on.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use nearwire::embed::Access;
use nearwire::{Address, Scheme};
use nearwire_net::{Acceptor, Tls, context};
use nearwire_proactor::{Fd, OpId};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use crate::config::{Config, mode};
use crate::engine::peer::Protocol;
use crate::engine::state::ServerInfo;

/// What a peer is told when there is no descriptor for it, in each protocol.
const FULL_NATS: &[u8] = b"-ERR 'maximum connections exceeded'\r\n";
const FULL_FRAMES: &[u8] = b"\x1c\x01maximum connections exceeded";

/// Keep-alive probes begin after this much silence, and follow each other at the interval.
const KEEP_ALIVE_IDLE: Duration = Duration::from_secs(15);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(5);
/// A connection ends when its peer has acknowledged nothing for this long, also if its machine has
/// vanished. The request that it had as a worker then goes to another.
const USER_TIMEOUT_MS: u32 = 120_000;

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
        // Accepted sockets inherit these.
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEP_ALIVE_IDLE)?;
        sockopt::set_tcp_keepintvl(&socket, KEEP_ALIVE_INTERVAL)?;
        sockopt::set_tcp_user_timeout(&socket, USER_TIMEOUT_MS)?;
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

/// Removes a socket's file when it is dropped, unless another has taken its place.
pub struct SocketFile(PathBuf, u64);

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.0.symlink_metadata().is_ok_and(|found| found.ino() == self.1) {
            let _ = std::fs::remove_file(&self.0);
        }
    }
}

/// A file that a dead broker left is replaced.
fn unix(address: &Address) -> io::Result<(OwnedFd, Option<SocketFile>)> {
    let listen = || {
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let (path, mut file) = (&address.path(), None);
        if let Some(name) = address.name().strip_prefix('@') {
            net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        } else {
            let is_stale = || {
                path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
                    && UnixStream::connect(path)
                        .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
            };
            let target = SocketAddrUnix::new(path)?;
            match net::bind(&socket, &target) {
                Err(Errno::ADDRINUSE) if is_stale() => {
                    std::fs::remove_file(path)?;
                    net::bind(&socket, &target)?;
                }
                bound => bound?,
            }
            file = Some(SocketFile(std::path::absolute(path)?, path.symlink_metadata()?.ino()));
            let mode = mode(address.as_ref()).unwrap_or(0o600);
            std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode))?;
        }
        net::listen(&socket, i32::MAX)?;
        Ok((socket, file))
    };
    nearwire_net::when_free(listen).map_err(context(format!("cannot listen on {address}")))
}
