//! `nearwire serve`, with real clients.

mod clients;
mod content;
mod faults;
mod limits;
mod nginx;
mod reload;
#[path = "../rig/mod.rs"]
mod rig;
mod settings;
mod slow_disk;
mod versions;

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rig::*;
use rustix::process::Signal;

/// A place with `site/index.html` and `site/digits.txt`.
fn site() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("site/index.html", "home");
    scratch.write("site/digits.txt", "0123456789".repeat(10));
    scratch
}

/// Adds a file of zeroes that takes no room.
fn sparse(scratch: &Scratch, name: &str, len: u64) -> fs::File {
    let file = fs::File::create(scratch.path("site").join(name)).unwrap();
    file.set_len(len).unwrap();
    file
}

struct Served {
    process: Running,
    port: u16,
}

fn serve(scratch: &Scratch, flags: &str) -> Served {
    serve_after(scratch, "exec", flags)
}

fn serve_after(scratch: &Scratch, prefix: &str, flags: &str) -> Served {
    let threads = if flags.contains("--threads") { "" } else { "--threads 1" };
    launch(scratch, &format!("{prefix} nearwire serve site --listen 127.0.0.1:0 {threads} {flags}"))
}

fn launch(scratch: &Scratch, line: &str) -> Served {
    let mut process = scratch.start(line);
    Served { port: process.port("://127.0.0.1:", 0), process }
}

/// With these lines of TOML.
fn serve_with(scratch: &Scratch, settings: &str, flags: &str) -> Served {
    scratch.write("serve.toml", settings);
    serve(scratch, &format!("--config serve.toml {flags}"))
}

impl Served {
    fn connect(&self) -> Client {
        Client::to(self.port)
    }

    #[track_caller]
    fn get(&self, target: &str) -> Reply {
        self.connect().get(target, "")
    }
}

struct Client(BufReader<TcpStream>);

#[derive(Debug)]
struct Reply {
    status: u16,
    /// By lower-case name.
    headers: BTreeMap<String, String>,
    body: Vec<u8>,
}

impl Reply {
    fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    /// The body of a 200.
    #[track_caller]
    fn text(&self) -> &str {
        assert_eq!(self.status, 200, "{self:?}");
        str::from_utf8(&self.body).unwrap()
    }
}

fn request(target: &str, headers: &str) -> String {
    let host = if headers.contains("Host:") { "" } else { "Host: localhost\r\n" };
    let headers: String = headers.lines().map(|line| format!("{line}\r\n")).collect();
    format!("GET {target} HTTP/1.1\r\n{host}{headers}\r\n")
}

impl Client {
    fn to(port: u16) -> Self {
        Self::to_host("127.0.0.1", port)
    }

    fn to_host(host: &str, port: u16) -> Self {
        let socket = TcpStream::connect((host, port)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(BufReader::new(socket))
    }

    fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    #[track_caller]
    fn get(&mut self, target: &str, headers: &str) -> Reply {
        self.send(request(target, headers)).reply()
    }

    /// Without its body.
    #[track_caller]
    fn head(&mut self) -> Reply {
        let mut lines =
            (&mut self.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let first = lines.next().expect("a response comes");
        let status = first.strip_prefix("HTTP/1.1 ").expect(&first)[..3].parse().unwrap();
        let pair = |line: String| line.split_once(": ").map(|(a, b)| (a.to_lowercase(), b.into()));
        Reply { status, headers: lines.map(|line| pair(line).unwrap()).collect(), body: Vec::new() }
    }

    #[track_caller]
    fn reply(&mut self) -> Reply {
        let mut reply = self.head();
        reply.body = vec![0; reply.header("content-length").parse().unwrap_or(0)];
        self.0.read_exact(&mut reply.body).unwrap();
        reply
    }

    /// How much more comes before a clean close.
    #[track_caller]
    fn rest(&mut self) -> u64 {
        std::io::copy(&mut self.0, &mut std::io::sink()).unwrap()
    }
}
