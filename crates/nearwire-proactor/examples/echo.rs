//! An echo server with handlers: one accepts, and one more serves each connection.
//!
//! `cargo run -p nearwire-proactor --example echo -- 127.0.0.1:7000`

use std::net::TcpListener;
use std::time::Duration;

use nearwire_proactor::{Done, Fd, Handler, Io, Op, Proactor};

struct Acceptor(Fd);

impl Handler for Acceptor {
    fn start(&mut self, io: &Io) {
        io.submit(0, Op::accept_each(&self.0));
    }

    fn complete(&mut self, io: &Io, _tag: u64, done: Done) {
        match done {
            Done::Opened(Ok(socket)) => io.handle().add(Echo(socket)),
            Done::Opened(Err(error)) => {
                eprintln!("cannot accept: {error}");
                io.submit(0, Op::sleep(Duration::from_millis(100)));
            }
            _ => self.start(io),
        }
    }
}

/// It reads only when all is written, so a peer that does not read is not read from.
struct Echo(Fd);

impl Handler for Echo {
    fn start(&mut self, io: &Io) {
        io.submit(0, Op::receive(&self.0));
    }

    fn complete(&mut self, io: &Io, _tag: u64, done: Done) {
        let next = match done {
            Done::Received(Ok(chunk)) if !chunk.is_empty() => Op::write(&self.0, chunk.to_vec()),
            Done::Written(Ok(_), rest) if rest.is_empty() => Op::receive(&self.0),
            Done::Written(Ok(_), rest) => Op::write_vectored(&self.0, rest),
            _ => return io.retire(),
        };
        io.submit(0, next);
    }
}

fn main() -> std::io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into());
    let listener = TcpListener::bind(address)?;
    let mut proactor = Proactor::new()?;
    println!("{} on {}", listener.local_addr()?, proactor.description());
    proactor.handle().add(Acceptor(Fd::new(listener)?));
    proactor.run()
}
