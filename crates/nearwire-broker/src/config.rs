//! Where a broker listens, whom it lets in, and within which limits.

use std::io;
use std::path::Path;
use std::time::Duration;

use nearwire::{Address, Scheme};
use nearwire_net::{Certificate, Tls};
use nearwire_proactor::Backend;

use crate::credentials::Credentials;

/// A broker's settings. With no address for either protocol, it listens on loopback: for NATS on
/// port 4222, for frames on 4223, and for metrics on 8222.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Config {
    /// `HOST:PORT` for NATS clients.
    pub nats: Option<String>,
    /// `tcp://`, `unix://` and `shm://` addresses for clients and workers.
    pub frames: Vec<String>,
    /// `HOST:PORT` for `/metrics` and `/healthz`.
    pub metrics: Option<String>,
    /// The proactor's back end.
    pub io: Backend,
    /// What every peer must show.
    pub credentials: Option<Credentials>,
    /// What peers may use.
    pub limits: Limits,
    pub(crate) certificate: Option<Certificate>,
}

/// What peers may use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Of both protocols together.
    pub connections: usize,
    /// The bytes in a frame.
    pub max_message: usize,
    /// The bytes in a NATS message.
    pub max_payload: usize,
    /// The bytes that wait for one connection to take them.
    pub backlog: usize,
    /// The bytes of all backlogs, queues and subscriptions.
    pub total: usize,
    /// The bytes of requests that wait in one queue.
    pub queue_size: usize,
    /// How long a request waits for a worker.
    pub queue_age: Duration,
    /// How many workers may die or hang on one request.
    pub attempts: usize,
    /// How long a worker may take. Zero is no limit.
    pub deadline: Duration,
    /// For TLS and credentials.
    pub handshake_timeout: Duration,
    /// Between the pings to a silent NATS client, which may leave two unanswered.
    pub ping_interval: Duration,
    /// For accepted requests to finish after a stop.
    pub stop_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 65_536,
            max_message: 64 << 20,
            max_payload: 1 << 20,
            backlog: 64 << 20,
            total: 1 << 30,
            queue_size: 256 << 20,
            queue_age: Duration::from_secs(60),
            attempts: 3,
            deadline: Duration::ZERO,
            handshake_timeout: Duration::from_secs(2),
            ping_interval: Duration::from_secs(120),
            stop_timeout: Duration::from_secs(30),
        }
    }
}

impl Config {
    /// Has both protocols use TLS over TCP, with a certificate chain and a key from PEM files.
    pub fn load_certificate(&mut self, chain: &Path, key: &Path) -> io::Result<()> {
        self.certificate = Some(Certificate::load(chain, key)?);
        Ok(())
    }

    pub(crate) fn tls(&self) -> io::Result<Option<Tls>> {
        self.certificate.clone().map(|only| Tls::new(Vec::new(), only, &[])).transpose()
    }

    /// Checks what a program can have set wrongly. [`load`](Self::load) has checked the same.
    pub(crate) fn validate(&self) -> io::Result<()> {
        let frames = self.frames.iter().try_for_each(|text| Self::check_frames(text).map(drop));
        let credentials = self.credentials.iter().try_for_each(Credentials::validate);
        frames.and(credentials).map_err(|why| io::Error::new(io::ErrorKind::InvalidInput, why))
    }

    /// Says why an address cannot be one of [`frames`](Self::frames), if it cannot.
    pub fn check_frames(text: &str) -> Result<String, String> {
        let address =
            Address::parse(text).map_err(|error| error.to_string().replace("\n  ", "; "))?;
        let query = text.trim().split_once('?').map(|(_, query)| query);
        match address.scheme() {
            Scheme::Shm | Scheme::Unix if address.name().is_empty() => {
                Err("the address has no name".into())
            }
            Scheme::Tcp if query.is_none() => {
                nearwire_net::host_and_port(address.name()).map(|_| text.into()).map_err(Into::into)
            }
            Scheme::Unix if query.is_none() || mode(text).is_some() => Ok(text.into()),
            // 1 GiB is the default, so a smaller limit means that the address has `?max_message`.
            Scheme::Shm if address.message_limit() < 1 << 30 => {
                Err("set limits.max_message instead".into())
            }
            Scheme::Shm => Ok(text.into()),
            Scheme::Tcp | Scheme::Unix => Err("the only option here is mode, on unix://".into()),
            _ => Err("write tcp://HOST:PORT, unix:///PATH or shm://NAME".into()),
        }
    }
}

/// The `mode` of a `unix://` address, if that is its only option.
pub(crate) fn mode(address: &str) -> Option<u32> {
    let option = address.trim().split_once('?')?.1.to_ascii_lowercase();
    u32::from_str_radix(option.strip_prefix("mode=")?.trim_start_matches("0o"), 8).ok()
}
