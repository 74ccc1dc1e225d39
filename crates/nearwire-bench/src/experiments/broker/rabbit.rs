//! RabbitMQ, and as much of AMQP 0-9-1 as an echo needs. Nothing is stored or acknowledged, which
//! is its fastest mode.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Talker;
use super::stream::Stream;
use crate::worker::daemon::{self, Daemon};

/// Debian's command on the `PATH` is a wrapper that changes user.
const SCRIPT: &str = "/usr/lib/rabbitmq/bin/rabbitmq-server";
pub const LARGEST: usize = 2 << 20;
const FRAME_END: &[u8] = &[0xce];

pub fn is_installed() -> bool {
    std::path::Path::new(SCRIPT).is_file() && daemon::installed("epmd").is_some()
}

/// It takes seconds to start, so one serves a whole run.
pub struct Rabbit {
    pub server: Daemon,
    pub port: u16,
    _names: Daemon,
    _home: tempfile::TempDir,
}

impl Rabbit {
    pub fn start() -> Result<Self> {
        let home = tempfile::Builder::new().prefix("nearwire-rabbit-").tempdir()?;
        let [port, names_port, cluster_port] = daemon::free_ports()?;
        let mut epmd = daemon::program("epmd")?;
        epmd.args(["-address", "127.0.0.1", "-port", &names_port.to_string()]);
        let mut names = Daemon::start(epmd, None)?;
        names.until_listening(names_port)?;
        let settings = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n\
             frame_max = {}\ndisk_free_limit.absolute = 1MB\nlog.default.level = error\n",
            LARGEST + 4096
        );
        std::fs::write(home.path().join("rabbitmq.conf"), settings)?;
        let mut command = Command::new(SCRIPT);
        for (name, file) in [
            ("HOME", ""),
            ("RABBITMQ_CONFIG_FILE", "rabbitmq.conf"),
            ("RABBITMQ_CONF_ENV_FILE", "none"),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", "plugins"),
            ("RABBITMQ_MNESIA_BASE", "data"),
            ("RABBITMQ_LOG_BASE", "log"),
        ] {
            command.env(name, home.path().join(file));
        }
        // With this the script becomes the server, instead of its parent.
        command.env("RUNNING_UNDER_SYSTEMD", "true").env("RABBITMQ_NODENAME", "bench@localhost");
        command.env("ERL_EPMD_PORT", names_port.to_string()).env("ERL_EPMD_ADDRESS", "127.0.0.1");
        command.env("RABBITMQ_DIST_PORT", cluster_port.to_string()).current_dir(&home);
        let mut server = Daemon::start(command, None)?;
        server.until_listening(port)?;
        Ok(Self { server, port, _names: names, _home: home })
    }
}

pub struct Amqp {
    stream: Stream,
    own: String,
    requests: String,
}

fn short(text: &[u8]) -> Vec<u8> {
    [&[text.len() as u8], text].concat()
}

fn frame_head(kind: u8, channel: u8, len: usize) -> Vec<u8> {
    [&[kind, 0, channel][..], &(len as u32).to_be_bytes()].concat()
}

fn method(channel: u8, [class, number]: [u8; 2], arguments: &[&[u8]]) -> Vec<u8> {
    let body = [&[0, class, 0, number][..], &arguments.concat()].concat();
    [&frame_head(1, channel, body.len()), &body, FRAME_END].concat()
}

impl Amqp {
    /// It consumes the queue `own`, and sends requests to the queue `requests`.
    pub fn connect(port: u16, own: &str, requests: &str, size: usize) -> Result<Self> {
        let mut amqp = Self {
            stream: Stream::connect(port, size)?,
            own: own.into(),
            requests: requests.into(),
        };
        let (queue, no_table, ticket) = (&short(own.as_bytes())[..], &[0; 4][..], &[0; 2][..]);
        let tuned =
            method(0, [10, 31], &[&[0, 1], &(LARGEST as u32 + 4096).to_be_bytes(), &[0; 2]]);
        for message in [
            b"AMQP\0\0\x09\x01".to_vec(),
            method(
                0,
                [10, 11],
                &[no_table, &short(b"PLAIN"), b"\0\0\0\x0c\0guest\0guest", &short(b"en_US")],
            ),
            [tuned, method(0, [10, 40], &[&short(b"/"), &[0; 2]])].concat(),
            method(1, [20, 10], &[&[0]]),
            // Deleted with its last consumer, which sends no acknowledgements.
            method(1, [50, 10], &[ticket, queue, &[8], no_table]),
            method(1, [60, 20], &[ticket, queue, &[0], &[2], no_table]),
        ] {
            amqp.stream.send(&[&message])?;
            // A close is method 50 of a connection, or 40 of a channel.
            let refusal = amqp.frame(|_, body| {
                Ok(matches!(body, [0, 10, 0, 50, ..] | [0, 20, 0, 40, ..]).then(|| body.to_vec()))
            })?;
            ensure!(
                refusal.is_none(),
                "RabbitMQ says: {}",
                refusal.unwrap_or_default().escape_ascii()
            );
        }
        Ok(amqp)
    }

    fn frame<T>(&mut self, take: impl FnOnce(&Stream, &[u8]) -> Result<T>) -> Result<T> {
        self.stream.fill(7)?;
        let len = u32::from_be_bytes(self.stream.unread()[3..7].try_into()?) as usize;
        self.stream.fill(len + 8)?;
        take(&self.stream, &self.stream.unread()[7..][..len])
            .inspect(|_| self.stream.consume(len + 8))
    }

    /// Gives `take` the queue to reply to, and the body.
    fn delivery<T>(&mut self, take: impl FnOnce(&Stream, &[u8], &[u8]) -> Result<T>) -> Result<T> {
        self.frame(|_, _| Ok(()))?;
        let reply_to =
            self.frame(|_, header| Ok(header.get(15..).context("a header is short")?.to_vec()))?;
        self.frame(|stream, body| take(stream, &reply_to, body))
    }
}

fn publish(stream: &Stream, queue: &[u8], reply_to: &[u8], body: &[u8]) -> Result<()> {
    let header =
        [&[0, 60, 0, 0][..], &(body.len() as u64).to_be_bytes(), &[2, 0], &short(reply_to)]
            .concat();
    let publish = method(1, [60, 40], &[&[0; 3], &short(queue), &[0]]);
    let head = [
        &publish,
        &frame_head(2, 1, header.len()),
        &header,
        FRAME_END,
        &frame_head(3, 1, body.len()),
    ];
    stream.send(&[&head.concat(), body, FRAME_END])
}

impl Talker for Amqp {
    fn call(&mut self, request: &[u8]) -> Result<bool> {
        publish(&self.stream, self.requests.as_bytes(), self.own.as_bytes(), request)?;
        self.delivery(|_, _, reply| Ok(reply == request))
    }

    fn echo(&mut self) -> Result<()> {
        self.delivery(|stream, reply_to, request| publish(stream, reply_to, &[], request))
    }
}
