//! One round of `nearwire broker` or nats-server, which runs in a process of its own.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nearwire::{Client, Server};
use nearwire_wire::nats::Message;
use nearwire_wire::work::{CLIENT, CREDENTIALS, WORKER};

use super::echo::{self, Broker};
use super::nats::Nats;
use crate::machine::{limits::raise_descriptor_limit, proc};
use crate::results::job::{Job, Sample};
use crate::worker::subprocess::{Subprocess, free_ports, program};

/// How many bytes a publisher may be ahead of its slowest subscriber, so that neither server cuts
/// a subscriber off.
const WINDOW: usize = 4 << 20;

/// An address for the library's own `Client` and `Server`.
#[derive(Clone)]
struct Frames(String);

impl Broker for Frames {
    fn client(&self, _: u64, _: usize) -> Result<impl FnMut(&[u8]) -> Result<bool>> {
        let mut client = Client::open(&self.0)?;
        Ok(move |request: &[u8]| Ok(*client.call(request)? == *request))
    }

    fn worker(&self, _: usize) -> Result<impl FnMut() -> Result<()>> {
        let mut server = Server::open(&self.0)?;
        Ok(move || Ok(server.recv().and_then(|request| request.reply(&request))?))
    }
}

pub fn measure(job: &Job) -> Result<Sample> {
    raise_descriptor_limit();
    if !job.address.is_empty() {
        return echo::measure(job, &Frames(job.address.clone()), None);
    }
    let [nats_port, frames_port] = free_ports()?;
    let frames = match job.subject.as_str() {
        "nearwire shm" => "shm://broker".into(),
        "nearwire unix" => format!("unix://{}/broker.socket", std::env::temp_dir().display()),
        _ => format!("tcp://127.0.0.1:{frames_port}"),
    };
    let mut command;
    if job.subject == "nats-server" {
        command = program("nats-server")?;
        command.args(["-a", "127.0.0.1", "-p", &nats_port.to_string()]);
    } else {
        let io = if job.subject.contains("io=epoll") { "epoll" } else { "auto" };
        command = Command::new(std::env::current_exe()?);
        command.args(["broker", "--io", io, "--frames", &frames]);
        command.args(["--nats", &format!("127.0.0.1:{nats_port}")]);
    }
    let broker = Subprocess::serve(&mut command, nats_port)?;
    let nats = Nats(nats_port);
    let wait = if job.subject.ends_with("sleep") { "&wait=sleep" } else { "" };
    match (job.variant.as_str(), job.subject.contains("nats")) {
        ("fanout", _) => fan_out(job, nats, broker.id()),
        ("idle", true) => {
            idle(job, &broker, |it| Ok(nats.subscribe(&format!("idle.{it}"), 0)?.socket))
        }
        ("idle", false) => idle(job, &broker, |number| greet(frames_port, number)),
        (_, true) => echo::measure(job, &nats, Some(broker.id())),
        _ => echo::measure(job, &Frames(format!("{frames}?queue=echo{wait}")), Some(broker.id())),
    }
}

/// Publishes batches of about 64 KiB to subscribers, each of which is a thread.
fn fan_out(job: &Job, nats: Nats, broker_pid: u32) -> Result<Sample> {
    let (size, mut batch) = (job.size, Vec::new());
    let batch_len = ((64 << 10) / size).max(1) as u64;
    let message = Message { subject: b"feed", payload: &vec![7; size], ..Default::default() };
    (0..batch_len).for_each(|_| message.write(None, &mut batch));
    // Each subscriber's count of whole batches, and its thread, which ends only if it fails.
    let mut subscribers = Vec::new();
    for _ in 0..job.number("subscribers") {
        let mut subscription = nats.subscribe("feed", size)?;
        let (batches, publisher) = (Arc::new(AtomicU64::new(0)), thread::current());
        let counter = Arc::clone(&batches);
        let receive = move || -> Result<()> {
            loop {
                for _ in 0..batch_len {
                    let len = subscription.next_message(|_, message| Ok(message.payload.len()))?;
                    ensure!(len == size, "a message came wrong");
                }
                counter.fetch_add(1, Relaxed);
                publisher.unpark();
            }
        };
        subscribers.push((batches, thread::spawn(receive)));
    }
    let mut wait_until_all_have = |batches: u64| {
        while let Some(slow) = subscribers.iter().position(|(got, _)| got.load(Relaxed) < batches) {
            if subscribers[slow].1.is_finished() {
                return subscribers.remove(slow).1.join().ok().context("a subscriber panicked")?;
            }
            thread::park_timeout(Duration::from_millis(100));
        }
        Ok(())
    };
    let (mut socket, mut sent) = (nats.subscribe("nothing", 0)?.socket, 0u64);
    let mut publish_for = |time: Duration| {
        let (start, first) = (Instant::now(), sent);
        while sent == first || start.elapsed() < time {
            wait_until_all_have(sent.saturating_sub((WINDOW / batch.len()) as u64))?;
            socket.write_all(&batch)?;
            sent += 1;
        }
        wait_until_all_have(sent).map(|()| ((sent - first) * batch_len, start.elapsed()))
    };
    publish_for(job.duration / 4)?;
    let cpu_before = proc::cpu_ns(broker_pid)?;
    let (count, time) = publish_for(job.duration)?;
    let sample = Sample::new(time.as_nanos() as f64 / count as f64, count);
    Ok(sample.with("cpu_ns", (proc::cpu_ns(broker_pid)? - cpu_before) / count as f64))
}

/// Times the making of many connections, and then what the broker uses while they are silent.
fn idle(
    job: &Job,
    broker: &Subprocess,
    connect: impl Fn(u64) -> Result<TcpStream>,
) -> Result<Sample> {
    let (_open, sample) = broker.time_connections(job.number("connections"), connect)?;
    thread::sleep(job.duration / 4);
    let (start, cpu_before) = (Instant::now(), proc::cpu_ns(broker.id())?);
    thread::sleep(job.duration);
    let share = (proc::cpu_ns(broker.id())? - cpu_before) / start.elapsed().as_nanos() as f64;
    Ok(sample.with("idle_share", share).with("resident", broker.resident()?))
}

/// Connects over frames as a client or, for an odd `number`, as a worker. It sends empty credentials
/// too, because the broker's answer to them shows that it has taken the connection.
fn greet(port: u16, number: u64) -> Result<TcpStream> {
    let mut socket = TcpStream::connect(("127.0.0.1", port))?;
    let role = if number.is_multiple_of(2) { CLIENT } else { WORKER };
    socket.write_all(&[0, role, 0, CREDENTIALS])?;
    socket.read_exact(&mut [0; 2])?;
    Ok(socket)
}
