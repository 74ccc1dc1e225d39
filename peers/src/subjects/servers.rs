//! One busy client, and a sole server or `?shared=N` of them. Each is a process, and all are free to
//! move between the two CPUs, as several servers would be.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nearwire::{Client, Server};
use nearwire_bench::{Job, machine::cpus::confine};
use rustix::process::{Signal, set_parent_process_death_signal};

const NAME: &str = "shm://echo";

pub fn work(job: &Job) -> Result<()> {
    confine(&job.cpus)?;
    let shared = job.option("shared");
    if let Ok((mut ready, _)) = nearwire::parent() {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let mut server = Server::open(format!("{NAME}?shared={}", shared.is_some()))?;
        ready.send(b"")?;
        loop {
            let request = server.recv()?;
            request.reply(&request)?;
        }
    }
    for _ in 0..shared.unwrap_or(1) {
        let (_server, _, mut ready) = nearwire::spawn(job.command()?, "pipe")?;
        ready.recv()?;
    }
    let (mut client, mut ns) = (Client::open(NAME)?, 0.0);
    for length in [Duration::ZERO, job.duration / 4, job.duration] {
        ns = call_for(length, &mut client, job.size)?;
    }
    print!("{}", serde_json::json!({"Done": {"figures": {"ns": ns}, "latency": {}}}));
    Ok(())
}

/// Gives the nanoseconds of one call.
fn call_for(length: Duration, client: &mut Client, size: usize) -> Result<f64> {
    let mut payload = vec![0; size];
    let (start, mut count) = (Instant::now(), 0u32);
    while count == 0 || start.elapsed() < length {
        for _ in 0..50 {
            payload[..4].copy_from_slice(&count.to_ne_bytes());
            let reply = client.call(&payload)?;
            payload.copy_from_slice(&reply);
            ensure!(payload[..4] == count.to_ne_bytes(), "the wrong reply arrived");
            count += 1;
        }
    }
    Ok(start.elapsed().as_nanos() as f64 / f64::from(count))
}
