//! The TOML form of a [`Config`].

use std::io;
use std::path::Path;
use std::time::Duration;

use nearwire_net::settings::{File, Size, Spanned, Time};
use serde::Deserialize;

use crate::config::Config;
use crate::credentials::Credentials;

type Text = Spanned<String>;

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct TopTable {
    nats: Option<Text>,
    frames: Vec<Text>,
    metrics: Option<Text>,
    io: Option<Text>,
    tls: Option<TlsTable>,
    auth: Option<Spanned<AuthTable>>,
    queues: QueuesTable,
    limits: LimitsTable,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TlsTable {
    cert: Text,
    key: Text,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AuthTable {
    token: Option<String>,
    user: Option<String>,
    password: Option<String>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct QueuesTable {
    size: Option<Spanned<Size>>,
    age: Option<Spanned<Time>>,
    attempts: Option<Spanned<usize>>,
    deadline: Option<Spanned<Time>>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct LimitsTable {
    connections: Option<Spanned<usize>>,
    max_message: Option<Spanned<Size>>,
    max_payload: Option<Spanned<Size>>,
    backlog: Option<Spanned<Size>>,
    total: Option<Spanned<Size>>,
    handshake_timeout: Option<Spanned<Time>>,
    ping_interval: Option<Spanned<Time>>,
    stop_timeout: Option<Spanned<Time>>,
}

impl AuthTable {
    fn credentials(&self) -> Option<Credentials> {
        let is_valid = |text: &str| (1..=1024).contains(&text.len()) && !text.contains('\0');
        match (&self.token, &self.user, &self.password) {
            (Some(token), None, None) if is_valid(token) => Some(Credentials::Token(token.clone())),
            (None, Some(user), Some(password)) if is_valid(user) && is_valid(password) => {
                Some(Credentials::Password(user.clone(), password.clone()))
            }
            _ => None,
        }
    }
}

impl Config {
    /// Reads a TOML file, whose paths count from its own directory. An error gives the line.
    pub fn load(path: &Path) -> io::Result<Self> {
        let file = File::read(path)?;
        let mut config = Self::default();
        let top: TopTable = file.parse()?;
        let address = |text: &Text| {
            nearwire_net::host_and_port(text.get_ref()).map_err(|why| file.error(text, why))
        };
        config.nats = top.nats.as_ref().map(address).transpose()?;
        config.metrics = top.metrics.as_ref().map(address).transpose()?;
        for address in &top.frames {
            Self::check_frames(address.get_ref()).map_err(|why| file.error(address, why))?;
            config.frames.push(address.get_ref().clone());
        }
        if let Some(io) = &top.io {
            config.io = io.get_ref().parse().map_err(|why| file.error(io, why))?;
        }
        if let Some(TlsTable { cert, key }) = &top.tls {
            config
                .load_certificate(&file.path(cert), &file.path(key))
                .map_err(|why| file.error(cert, why))?;
        }
        if let Some(table) = &top.auth {
            let rule = "give a token, or a user and a password, of 1 to 1,024 bytes each";
            let credentials =
                table.get_ref().credentials().ok_or_else(|| file.error(table, rule))?;
            credentials.validate().map_err(|why| file.error(table, why))?;
            config.credentials = Some(credentials);
        }

        let (limits, queues, given) = (&mut config.limits, &top.queues, &top.limits);
        let time = Duration::from_millis(10)..=Duration::from_secs(7 * 86_400);
        file.set(&mut limits.queue_size, &queues.size, 1..=1 << 40)?;
        file.set(&mut limits.queue_age, &queues.age, time.clone())?;
        file.set(&mut limits.attempts, &queues.attempts, 1..=1000)?;
        file.set(&mut limits.deadline, &queues.deadline, time.clone())?;
        file.set(&mut limits.connections, &given.connections, 1..=16_000_000)?;
        file.set(&mut limits.max_message, &given.max_message, 1..=1 << 30)?;
        file.set(&mut limits.max_payload, &given.max_payload, 1..=64 << 20)?;
        file.set(&mut limits.backlog, &given.backlog, 4 << 10..=1 << 40)?;
        file.set(&mut limits.total, &given.total, 64 << 10..=1 << 40)?;
        file.set(&mut limits.handshake_timeout, &given.handshake_timeout, time.clone())?;
        file.set(&mut limits.ping_interval, &given.ping_interval, time.clone())?;
        file.set(&mut limits.stop_timeout, &given.stop_timeout, Duration::ZERO..=*time.end())?;
        Ok(config)
    }
}
