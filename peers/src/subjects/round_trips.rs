//! `peers/cpp/round_trips.cpp` in Rust, line for line. The code around the calls moves a short round
//! trip by a tenth, so only the same program shows what the language costs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nearwire::{Receiver, Sender};
use nearwire_bench::{Job, machine::cpus::pin};

#[repr(align(4096))]
struct Page([u8; 4096]);

#[inline(always)]
fn receive(rx: &mut Receiver, payload: &mut [u8], number: u32) -> Result<()> {
    let message = rx.recv()?;
    ensure!(message.len() == payload.len(), "a message of another size arrived");
    payload.copy_from_slice(&message);
    ensure!(payload[..4] == number.to_ne_bytes(), "the wrong message arrived");
    Ok(())
}

/// Gives the nanoseconds of one round trip.
fn lead(
    (tx, rx): (&mut Sender, &mut Receiver),
    payload: &mut [u8],
    length: Duration,
    number: &mut u32,
) -> Result<f64> {
    let (start, first) = (Instant::now(), *number);
    while *number == first || start.elapsed() < length {
        for _ in 0..1000 {
            payload[..4].copy_from_slice(&number.to_ne_bytes());
            tx.send(payload)?;
            receive(rx, payload, *number)?;
            *number += 1;
        }
    }
    Ok(start.elapsed().as_nanos() as f64 / f64::from(*number - first))
}

pub fn work(job: &Job) -> Result<()> {
    let mut page = Box::new(Page([0; 4096]));
    let payload = &mut page.0[..job.size];
    if let Ok((mut tx, mut rx)) = nearwire::parent() {
        pin(job.cpus[1])?;
        // The leader's close ends this.
        let _ = (0..).try_for_each(|number| -> Result<()> {
            receive(&mut rx, payload, number)?;
            Ok(tx.send(payload)?)
        });
        return Ok(());
    }
    pin(job.cpus[0])?;
    let (mut child, mut tx, mut rx) = nearwire::spawn(job.command()?, "shm")?;
    let (mut number, mut ns) = (0, 0.0);
    for length in [Duration::ZERO, job.duration / 4, job.duration] {
        ns = lead((&mut tx, &mut rx), payload, length, &mut number)?;
    }
    print!("{}", serde_json::json!({"Done": {"figures": {"ns": ns}, "latency": {}}}));
    drop(tx);
    Ok(child.wait().map(drop)?)
}
