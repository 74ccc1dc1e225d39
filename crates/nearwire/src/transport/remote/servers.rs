//! The servers that a remote address names, as in `[credentials@]host:port[,host:port…][/subject]`,
//! and the errors of failing to reach them.

use std::net::{SocketAddr, ToSocketAddrs};

use percent_encoding::percent_decode_str;

use crate::address::Address;
use crate::address::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone)]
pub enum Credentials {
    Token(String),
    Password(String, String),
}

#[derive(Clone, PartialEq)]
pub struct Host {
    /// Without brackets.
    pub name: String,
    pub port: u16,
}

#[derive(Default)]
pub struct ServerList {
    pub credentials: Option<Credentials>,
    /// Empty on `unix` and `shm`.
    pub hosts: Vec<Host>,
    /// Empty except on `nats`.
    pub subject: String,
}

pub fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

/// Whether another attempt to connect would fail in the same way.
pub fn is_permanent(error: &Error) -> bool {
    use ErrorKind::{Incompatible, InvalidAddress, PermissionDenied, Unsupported};
    matches!(error.kind(), Incompatible | InvalidAddress | PermissionDenied | Unsupported)
}

/// The error for a `server` that could not be reached within `?connect_timeout`.
pub fn not_reached(server: &str, address: &Address, last_failure: Option<&Error>) -> Error {
    let waited = address.options.connect_timeout;
    let why = last_failure.map_or(String::new(), |error| format!(": {}", error.cause()));
    Error::new(ErrorKind::NotFound, format!("no {server} answered within {waited:?}{why}"))
}

impl Credentials {
    fn parse(text: &str) -> Self {
        match text.split_once(':') {
            Some((user, password)) => Self::Password(decode(user), decode(password)),
            None => Self::Token(decode(text)),
        }
    }
}

impl ServerList {
    pub fn of(address: &Address) -> Result<Self> {
        let (form, default_port) = match address.scheme() {
            Scheme::Nats => ("nats://[credentials@]host:port[,host:port…]/subject", Some(4222)),
            Scheme::Tcp => ("tcp://[credentials@]host:port", None),
            _ => {
                let credentials = address.option("auth").map(Credentials::parse);
                return Ok(Self { credentials, ..Self::default() });
            }
        };
        let (credentials, rest) = match address.name().rsplit_once('@') {
            Some((credentials, rest)) => (Some(Credentials::parse(credentials)), rest),
            None => (None, address.name()),
        };
        let (hosts, subject) = rest.split_once('/').unwrap_or((rest, ""));
        let hosts = hosts.split(',').map(|host| Host::parse(host, default_port)).collect();
        let fault = match (hosts, address.scheme()) {
            (None, _) => "a host or its port is not valid",
            (_, Scheme::Nats) if subject.is_empty() => "the address has no subject",
            (_, Scheme::Tcp) if !subject.is_empty() => "a queue is named with ?queue=NAME",
            (Some(hosts), _) => return Ok(Self { credentials, hosts, subject: decode(subject) }),
        };
        Err(Error::new(ErrorKind::InvalidAddress, fault).remedy(format!("write {form}")))
    }
}

impl Host {
    pub fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        // The colons in `[::1]` do not start a port.
        let (name, port) = match text.trim().rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((name, port)) => (name, port.parse().ok()?),
            None => (text.trim(), default_port?),
        };
        let name = name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(name);
        (!name.is_empty()).then(|| Self { name: name.into(), port })
    }

    /// Its addresses, with those of IPv4 first.
    pub fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let Self { name, port } = self;
        let found = (name.as_str(), *port).to_socket_addrs().map_err(|error| {
            Error::new(ErrorKind::NotFound, format!("cannot find the host {name:?}: {error}"))
        })?;
        let mut found: Vec<_> = found.collect();
        found.sort_by_key(SocketAddr::is_ipv6);
        Ok(found)
    }
}
