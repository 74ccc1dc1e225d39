//! A service that crashes, a supervisor that restarts it, and one client that lives through it.
//!
//! `cargo run --release --example supervised`

use std::process::Command;

use nearwire::{Client, ErrorKind, Server};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result {
    if let Some(name) = std::env::args().nth(1) {
        return serve(&name);
    }
    let name = format!("shm://divide-{}", std::process::id());
    let address = format!("{name}?connect_timeout=60s");
    let supervisor = std::thread::spawn(move || supervise(&name));

    let mut client = Client::open(address)?;
    let mut outcomes = Vec::new();
    for request in ["4", "six", "0", "5", "stop"] {
        let reply = client.call(request.as_bytes());
        match &reply {
            Ok(reply) => println!("{request}: {}", String::from_utf8_lossy(reply)),
            Err(error) => println!("{request}: {error}"),
        }
        outcomes.push(reply.err().map(|error| error.kind()));
    }
    assert_eq!(outcomes, [None, Some(ErrorKind::Rejected), Some(ErrorKind::PeerLost), None, None]);
    supervisor.join().expect("the supervisor does not panic")
}

/// A killed server leaves nothing that needs cleaning up, so this only has to start it again.
fn supervise(name: &str) -> Result {
    for _ in 0..5 {
        let status = Command::new(std::env::current_exe()?).arg(name).status()?;
        if status.success() {
            return Ok(());
        }
        println!("supervisor: the service ended with {status}; restarting it");
    }
    Err("the service keeps crashing".into())
}

/// Divides 100 by each request.
fn serve(name: &str) -> Result {
    let mut server = Server::open(name)?;
    loop {
        let request = server.recv()?;
        if *request == *b"stop" {
            return Ok(request.reply(b"stopping")?);
        }
        match String::from_utf8_lossy(&request).parse::<u32>() {
            // As sudden as a segmentation fault: no destructor runs.
            Ok(0) => std::process::exit(139),
            Ok(divisor) => request.reply((100 / divisor).to_string().as_bytes())?,
            Err(error) => request.reject(&error.to_string())?,
        }
    }
}
