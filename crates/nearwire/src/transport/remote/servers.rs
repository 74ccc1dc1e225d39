//! What the name in a remote address holds: `[credentials@]host:port[,host:port…][/subject]`.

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

#[derive(Clone, Default)]
pub struct Place {
    pub credentials: Option<Credentials>,
    /// Empty on `unix` and `shm`.
    pub hosts: Vec<Host>,
    pub subject: String,
}

pub fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

impl Place {
    pub fn of(address: &Address) -> Result<Self> {
        let credentials = |text: &str| match text.split_once(':') {
            Some((user, password)) => Credentials::Password(decode(user), decode(password)),
            None => Credentials::Token(decode(text)),
        };
        let (form, default_port) = match address.scheme() {
            Scheme::Nats => ("nats://[credentials@]host:port[,host:port…]/subject", Some(4222)),
            Scheme::Tcp => ("tcp://[credentials@]host:port", None),
            _ => {
                return Ok(Self {
                    credentials: address.option("auth").map(credentials),
                    ..Self::default()
                });
            }
        };
        let invalid =
            |what| Error::new(ErrorKind::InvalidAddress, what).remedy(format!("write {form}"));
        let (given, rest) =
            address.name().rsplit_once('@').map_or((None, address.name()), |(a, b)| (Some(a), b));
        let (hosts, subject) = rest.split_once('/').unwrap_or((rest, ""));
        let hosts = hosts
            .split(',')
            .map(|host| Host::parse(host, default_port))
            .collect::<Option<Vec<_>>>();
        let hosts = hosts.ok_or_else(|| invalid("a host or its port is not valid"))?;
        match (address.scheme(), subject) {
            (Scheme::Nats, "") => Err(invalid("the address has no subject")),
            (Scheme::Tcp, _) if !subject.is_empty() => {
                Err(invalid("a queue is named with ?queue=NAME"))
            }
            _ => Ok(Self { credentials: given.map(credentials), hosts, subject: decode(subject) }),
        }
    }
}

impl Host {
    pub fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        let (name, port) = match text.trim().rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((name, port)) => (name, port.parse().ok()?),
            None => (text.trim(), default_port?),
        };
        let name = name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(name);
        (!name.is_empty()).then(|| Self { name: name.into(), port })
    }

    /// IPv4 first.
    pub fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let missing = |error| {
            Error::new(
                ErrorKind::NotFound,
                format!("cannot find the host {:?}: {error}", self.name),
            )
        };
        let mut found: Vec<_> =
            (&*self.name, self.port).to_socket_addrs().map_err(missing)?.collect();
        found.sort_by_key(SocketAddr::is_ipv6);
        Ok(found)
    }
}
