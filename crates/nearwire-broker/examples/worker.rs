//! A worker that shares its proactor with other I/O. Each request names a file, which the worker
//! looks up without blocking, while a timer reports how it is getting on.
//!
//! `cargo run -p nearwire-broker --example worker -- 'tcp://127.0.0.1:4223?queue=sizes'`
//!
//! With no address, it starts a broker and a client of its own.

use std::cell::Cell;
use std::io;
use std::pin::pin;
use std::time::Duration;

use nearwire::{Client, Server};
use nearwire_broker::{Broker, Config};
use nearwire_proactor::{Fd, Handle, Interest, Proactor, select};

async fn work(io: &Handle, mut server: Server, served: &Cell<u64>, most: u64) -> io::Result<()> {
    // It stays the same when the worker connects again.
    let ready = Fd::new(server.descriptor()?.try_clone_to_owned()?)?;
    while served.get() < most {
        let Some(request) = server.try_recv()? else {
            io.poll(&ready, Interest::Readable).await?;
            continue;
        };
        let name = String::from_utf8_lossy(&request);
        match io.stat(&*name).await {
            _ if name.contains('/') => {
                request.reject("only names in the worker's directory are looked up")?
            }
            Ok(found) => request.reply(format!("{} bytes", found.len).as_bytes())?,
            Err(error) => request.reject(&error.to_string())?,
        }
        served.set(served.get() + 1);
    }
    Ok(())
}

async fn report(io: &Handle, served: &Cell<u64>) -> io::Result<()> {
    loop {
        io.sleep(Duration::from_secs(5)).await;
        println!("{} requests so far", served.get());
    }
}

fn serve(address: &str, most: u64) -> io::Result<()> {
    let (mut proactor, served) = (Proactor::new()?, Cell::new(0));
    let io = proactor.handle();
    let (work, report) =
        (pin!(work(&io, Server::open(address)?, &served, most)), pin!(report(&io, &served)));
    proactor.block_on(select(work, report))?.factor_first().0
}

fn main() -> io::Result<()> {
    if let Some(address) = std::env::args().nth(1) {
        return serve(&address, u64::MAX);
    }
    let mut config = Config::default();
    config.frames.push("tcp://127.0.0.1:0".into());
    let broker = Broker::start(config)?;
    let address = &broker.addresses()[0];
    std::thread::scope(|scope| {
        scope.spawn(|| serve(address, 1));
        println!("{}", Client::open(address)?.call(b".")?.escape_ascii());
        Ok(())
    })
}
