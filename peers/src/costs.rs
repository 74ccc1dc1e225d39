//! What a channel costs besides time: CPU when idle, system calls and memory.

use std::collections::HashMap;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nearwire::{Publisher, Receiver, Sender, Subscriber};
use nearwire_bench::machine::limits::raise_descriptor_limit;
use nearwire_bench::{Job, WORKER, table};
use nearwire_wire::units::format_size;
use rustix::time::{ClockId, clock_gettime};

use crate::cases::IDLE_SHARE;
use crate::report;
use crate::subjects::frames::FRAME;

const SENDERS: usize = 1000;

pub fn measure(cpus: [usize; 2]) -> Result<String> {
    let mut rows = Vec::new();
    let mut add = |what: &str, cost: String| rows.push(vec![what.into(), cost]);
    let share = idle()?;
    let (goal, verdict) = (IDLE_SHARE * 100.0, report::met_or_missed(share < IDLE_SHARE));
    let what = format!("Idle receiver, share of a CPU (goal: under {goal:.3}%, {verdict})");
    add(&what, format!("{:.4}%", share * 100.0));
    for experiment in ["pingpong", "stream"] {
        let calls = system_calls(experiment, cpus)? * 1e6;
        add(&format!("System calls for 1,000,000 messages, {experiment}"), format!("{calls:.0}"));
    }
    add("Shared memory for each of 1,000 senders", format_size(memory_per_sender()?));
    add("Pool for 1080p frames that 64 subscribers hold", format_size(pool_of_frames()?));
    Ok(table::layout(&rows, 1))
}

/// The share of a CPU that a receiver takes while its sender, busy a moment ago, is silent.
fn idle() -> Result<f64> {
    let (mut tx, mut rx) = nearwire::channel("shm")?;
    for _ in 0..1000 {
        tx.send(b"warm")?;
        rx.recv()?;
    }
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (start, cpu_before) = (Instant::now(), cpu_time()?);
    ensure!(rx.recv_timeout(Duration::from_secs(3)).is_err(), "a message came from nowhere");
    Ok((cpu_time()? - cpu_before).as_secs_f64() / start.elapsed().as_secs_f64())
}

/// All system calls of both processes, start-up included, for each measured message.
fn system_calls(experiment: &str, cpus: [usize; 2]) -> Result<f64> {
    let job = Job { size: 32, cpus, duration: Duration::from_secs(2), ..Job::default() };
    let job = Job { subject: "shm".into(), experiment: experiment.into(), ..job };
    let log = tempfile::NamedTempFile::new()?;
    let mut strace = Command::new("strace");
    strace.args(["-f", "-c", "-U", "calls", "-o"]).arg(log.path()).arg(std::env::current_exe()?);
    strace.args([WORKER, &serde_json::to_string(&job)?]);
    let output = strace.output().context("cannot run strace")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let outcome: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let log = std::fs::read_to_string(log.path())?;
    let total = log.lines().find_map(|line| line.strip_suffix("total")).context("no total")?;
    let messages = outcome["Done"]["figures"]["messages"].as_f64();
    Ok(total.trim().parse::<f64>()? / messages.context("no count of messages")?)
}

/// The shared bytes of each connection.
fn memory_per_sender() -> Result<usize> {
    raise_descriptor_limit();
    let name = format!("shm://nearwire-peers-{}", std::process::id());
    let mut rx = Receiver::open(&name)?;
    let mut senders = Vec::new();
    for _ in 0..SENDERS {
        let mut tx = Sender::open(&name)?;
        tx.send(&[0; 1032])?;
        rx.recv()?;
        senders.push(tx);
    }
    Ok(shared("memfd:nearwire")? / SENDERS)
}

/// The publisher's pool after many frames, while every subscriber holds the last.
fn pool_of_frames() -> Result<usize> {
    let name = format!("shm://nearwire-peers-{}?depth=1", std::process::id());
    let mut subscribers =
        (0..64).map(|_| Subscriber::open(&name)).collect::<Result<Vec<_>, _>>()?;
    let (mut publisher, mut held) = (Publisher::open(&name)?, Vec::new());
    for _ in 0..100 {
        held.clear();
        let frame = publisher.loan(FRAME)?;
        publisher.send_loan(frame)?;
        held = subscribers.iter_mut().map(Subscriber::recv).collect::<Result<_, _>>()?;
    }
    shared("memfd:nearwire-pool")
}

/// The bytes of the memfds with this name that the process maps. Each is reserved and mapped whole.
fn shared(name: &str) -> Result<usize> {
    let (maps, mut sizes) = (std::fs::read_to_string("/proc/self/maps")?, HashMap::new());
    for line in maps.lines().filter(|line| line.contains(name)) {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (start, end) = fields[0].split_once('-').context("no range")?;
        let len = usize::from_str_radix(end, 16)? - usize::from_str_radix(start, 16)?;
        // A file that is mapped twice counts once, by its inode.
        sizes.insert(fields[4], len);
    }
    Ok(sizes.values().sum())
}
