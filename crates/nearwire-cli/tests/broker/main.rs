//! `nearwire broker`, and the library's ends for it and for NATS.

mod bridge;
mod calls;
mod cluster;
mod frames;
mod handover;
mod hashes;
mod later_info;
mod library;
mod logins;
mod nats;
mod origins;
mod permissions;
mod pieces;
mod reload;
#[allow(dead_code)]
#[path = "../rig/mod.rs"]
mod rig;
mod slow_link;
mod systemd;
mod topics;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use nearwire::{Client, ErrorKind, Server};
use nearwire_wire::frame::Header;
use rig::*;
use rustix::process::Signal;

struct Broker {
    process: Running,
    frames: u16,
    nats: u16,
    metrics: u16,
}

fn broker(scratch: &Scratch, settings: &str, flags: &str) -> Broker {
    scratch.write("broker.toml", settings);
    let frames = if flags.contains("tcp://") { "" } else { "--frames tcp://127.0.0.1:0" };
    let mut process = scratch.start(&format!(
        "exec nearwire broker --config broker.toml {frames} --nats 127.0.0.1:0 --metrics 127.0.0.1:0 {flags}"
    ));
    let [frames, nats, metrics] =
        ["tcp", "nats", "http"].map(|scheme| process.port(&format!("{scheme}://127.0.0.1:"), 0));
    Broker { process, frames, nats, metrics }
}

/// Gives its port too.
fn nats_server(scratch: &Scratch, flags: &str) -> (Running, u16) {
    let mut process = scratch.start(&format!("exec nats-server -a 127.0.0.1 -p -1 {flags}"));
    let port = process.port("client connections on 127.0.0.1:", 0);
    (process, port)
}

/// A nats-server with these settings, and its port.
fn nats_server_with(scratch: &Scratch, settings: &str) -> (Running, u16) {
    scratch.write("nats.conf", settings);
    nats_server(scratch, "--config nats.conf")
}

/// A name on shared memory that no other test has.
fn memory(scratch: &Scratch) -> String {
    format!("shm://test{}", scratch.0.path().file_name().unwrap().display())
}

impl Broker {
    /// Unlike a kill, this removes its name.
    fn stop(mut self) {
        self.process.signal(Signal::TERM);
        assert!(self.process.end().success());
    }

    fn queue(&self, name: &str) -> String {
        format!("tcp://127.0.0.1:{}?queue={name}", self.frames)
    }

    fn get(&self, path: &str) -> String {
        String::from_utf8(
            Peer::to(self.metrics).send(format!("GET {path} HTTP/1.1\r\n\r\n")).rest(),
        )
        .unwrap()
    }

    #[track_caller]
    fn until_metric(&self, line: &str) {
        until(line, || {
            self.get("/metrics").contains(&format!("\nnearwire_{line}\n")).then_some(())
        });
    }

    fn join(&self, role: u8) -> Peer {
        let mut peer = Peer::to(self.frames);
        peer.send(frame(role, b""));
        peer
    }
}

fn frame(tag: u8, payload: &[u8]) -> Vec<u8> {
    [Header::new(payload.len(), tag).as_bytes(), payload].concat()
}

struct Peer(BufReader<TcpStream>);

impl Peer {
    fn to(port: u16) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(BufReader::new(socket))
    }

    /// A NATS client that has sent these lines, and knows that they have arrived.
    fn nats(port: u16, lines: &str) -> Self {
        let mut peer = Self::to(port);
        peer.send(format!(
            "CONNECT {{\"verbose\":false,\"headers\":true,\"protocol\":1}}\r\n{lines}PING\r\n"
        ));
        while peer.line() != "PONG" {}
        peer
    }

    fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    #[track_caller]
    fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.0.read_line(&mut line).unwrap() > 0, "it was closed");
        line.trim_end().into()
    }

    #[track_caller]
    fn frame(&mut self) -> (u8, Vec<u8>) {
        let mut head = Vec::new();
        loop {
            if let Some((len, tag, _)) = Header::parse(&head) {
                let mut payload = vec![0; len as usize];
                self.0.read_exact(&mut payload).unwrap();
                return (tag, payload);
            }
            head.push((&mut self.0).bytes().next().expect("it was closed").unwrap());
        }
    }

    #[track_caller]
    fn error(&mut self) -> String {
        let (tag, reason) = self.frame();
        assert_eq!(tag, 1);
        String::from_utf8(reason).unwrap()
    }

    fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes).unwrap();
        bytes
    }
}
