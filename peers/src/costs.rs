//! What a channel costs besides time: CPU when idle, system calls and memory.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nearwire::{Receiver, Sender};
use nearwire_bench::machine::cpu_time;
use nearwire_bench::{Experiment, Job, Outcome, WORKER, table};
use nearwire_wire::units::format_size;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const SENDERS: usize = 1000;

pub fn measure(cpus: [usize; 2]) -> Result<String> {
    let mut rows =
        vec![vec!["Idle receiver, share of a CPU".into(), format!("{:.4}%", idle()? * 100.0)]];
    for (name, experiment) in Experiment::ALL {
        let job = Job {
            subject: "shm".into(),
            experiment,
            size: 32,
            cpus,
            duration: Duration::from_secs(2),
        };
        let label = format!("System calls for 1,000,000 messages, {name}");
        rows.push(vec![label, format!("{:.0}", system_calls(&job)? * 1e6)]);
    }
    rows.push(vec!["Shared memory for each of 1,000 senders".into(), format_size(crowd()?)]);
    Ok(table::layout(&rows, 1))
}

/// The share of a CPU that a receiver takes while its sender, busy a moment ago, is silent.
fn idle() -> Result<f64> {
    let (mut tx, mut rx) = nearwire::channel("shm")?;
    for _ in 0..1000 {
        tx.send(b"warm")?;
        rx.recv()?;
    }
    let (start, cpu) = (Instant::now(), cpu_time());
    ensure!(rx.recv_timeout(Duration::from_secs(3)).is_err(), "a message came from nowhere");
    Ok((cpu_time() - cpu).as_secs_f64() / start.elapsed().as_secs_f64())
}

/// All system calls of both processes, start-up included, for each measured message.
fn system_calls(job: &Job) -> Result<f64> {
    let log = tempfile::NamedTempFile::new()?;
    let mut strace = Command::new("strace");
    strace.args(["-f", "-c", "-U", "calls", "-o"]).arg(log.path()).arg(std::env::current_exe()?);
    let output = strace
        .args([WORKER, &serde_json::to_string(job)?])
        .output()
        .context("cannot run strace")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let outcome: Outcome = serde_json::from_slice(&output.stdout)?;
    let log = std::fs::read_to_string(log.path())?;
    let calls: f64 = log
        .lines()
        .find_map(|line| line.strip_suffix("total"))
        .context("no total")?
        .trim()
        .parse()?;
    Ok(calls * outcome.mean_ns / job.duration.as_nanos() as f64)
}

/// The shared bytes of each connection.
fn crowd() -> Result<usize> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let name = format!("shm://nearwire-peers-{}", std::process::id());
    let mut rx = Receiver::open(&name)?;
    let mut senders = Vec::new();
    for _ in 0..SENDERS {
        let mut tx = Sender::open(&name)?;
        tx.send(&[0; 1032])?;
        rx.recv()?;
        senders.push(tx);
    }
    // Every memfd is reserved whole and mapped whole, here by both ends.
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let mut mapped = 0;
    for line in maps.lines().filter(|line| line.contains("memfd:nearwire")) {
        let (start, end) =
            line.split(' ').next().and_then(|range| range.split_once('-')).context("no range")?;
        mapped += usize::from_str_radix(end, 16)? - usize::from_str_radix(start, 16)?;
    }
    Ok(mapped / 2 / SENDERS)
}
