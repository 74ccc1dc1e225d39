//! One round: the broker in a process of its own, and its peers in threads of this one.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nearwire::{Client, Server};
use nearwire_wire::nats::Message;

use super::nats::Nats;
use super::rabbit::Amqp;
use super::{Talker, WORKERS, zeromq};
use crate::job::{Job, Sample, WORKER};
use crate::latency::{Latency, Recorder};
use crate::worker::daemon::{self, Daemon};

/// The most calls in a round of one client.
const MOST_CALLS: u64 = 10_000;
/// How far a publisher may be ahead of its slowest subscriber, so that neither server cuts one off.
const WINDOW: u64 = 4 << 20;
const PROXY: &str = "proxy";

/// How to reach a round's broker.
#[derive(Clone)]
enum Way {
    Library(String),
    Nats(u16),
    Amqp(u16),
    Zeromq([u16; 2]),
}

impl Talker for Client {
    fn call(&mut self, request: &[u8]) -> Result<bool> {
        Ok(*Client::call(self, request)? == *request)
    }
}

impl Talker for Server {
    fn echo(&mut self) -> Result<()> {
        let request = self.recv()?;
        Ok(request.reply(&request)?)
    }
}

impl Way {
    /// A client of that number, or a worker.
    fn connect(&self, client: Option<u64>, size: usize) -> Result<Box<dyn Talker>> {
        let requests = format!("echo{}", std::process::id());
        let own = client.map(|number| format!("{requests}-{number}"));
        Ok(match (self, own) {
            (Self::Library(address), Some(_)) => Box::new(Client::open(address)?),
            (Self::Library(address), None) => Box::new(Server::open(address)?),
            (Self::Nats(port), own) => {
                Box::new(Nats::connect(*port, own.as_deref().unwrap_or("echo workers"), size)?)
            }
            (Self::Amqp(port), own) => {
                Box::new(Amqp::connect(*port, own.as_ref().unwrap_or(&requests), &requests, size)?)
            }
            (Self::Zeromq([port, _]), Some(_)) => {
                Box::new(zeromq::Socket::connect(zeromq::REQ, *port, size)?)
            }
            (Self::Zeromq([_, port]), None) => {
                Box::new(zeromq::Socket::connect(zeromq::REP, *port, size)?)
            }
        })
    }
}

pub fn work(job: &Job) -> Result<Sample> {
    daemon::descriptors();
    let ports = daemon::free_ports()?;
    let [port, other] = ports;
    let (mut command, word) =
        (Command::new(std::env::current_exe()?), job.subject.split('?').next());
    let way = match word.unwrap_or_default() {
        _ if job.variant == PROXY => {
            zeromq::proxy([job.number("clients") as u16, job.number("workers") as u16])?;
            bail!("the proxy has ended");
        }
        "rabbitmq" => {
            let (port, pid) =
                job.address.split_once(' ').context("RabbitMQ has not been started")?;
            return measure(job, &Way::Amqp(port.parse()?), Some(pid.parse()?));
        }
        _ if !job.address.is_empty() => {
            return measure(job, &Way::Library(job.address.clone()), None);
        }
        "zeromq" => {
            let proxy = Job { variant: PROXY.into(), ..job.clone() };
            let proxy = proxy.with("clients", port.into()).with("workers", other.into());
            command.args([WORKER, &serde_json::to_string(&proxy)?]);
            Way::Zeromq(ports)
        }
        "nats-server" => {
            command = daemon::program("nats-server")?;
            command.args(["-a", "127.0.0.1", "-p", &port.to_string()]);
            Way::Nats(port)
        }
        ours => {
            let frames = match ours {
                "nearwire shm" => "shm://broker".into(),
                "nearwire unix" => {
                    format!("unix://{}/broker.socket", std::env::temp_dir().display())
                }
                _ => format!("tcp://127.0.0.1:{other}"),
            };
            let io = if job.subject.contains("io=epoll") { "epoll" } else { "auto" };
            command.args([
                "broker",
                "--io",
                io,
                "--frames",
                &frames,
                "--nats",
                &format!("127.0.0.1:{port}"),
            ]);
            if ours == "nearwire nats" {
                Way::Nats(port)
            } else {
                Way::Library(
                    frames
                        + if job.subject.ends_with("sleep") {
                            "?queue=echo&wait=sleep"
                        } else {
                            "?queue=echo"
                        },
                )
            }
        }
    };
    let mut broker = Daemon::start(command, None)?;
    broker.until_listening(port)?;
    match job.variant.as_str() {
        "idle" => idle(job, &way, other, &broker),
        _ => measure(job, &way, Some(broker.id())),
    }
}

/// With no process for the broker, it and its workers are the user's.
fn measure(job: &Job, way: &Way, broker: Option<u32>) -> Result<Sample> {
    let cpu = || broker.map(daemon::cpu_ns).transpose();
    let (sample, count, spent) = match way {
        Way::Nats(port) if job.variant == "fanout" => fan_out(job, *port, cpu)?,
        _ => {
            let workers = if job.variant == "echo" { 1 } else { WORKERS };
            (0..workers)
                .filter(|_| broker.is_some())
                .try_for_each(|_| start_worker(way.clone(), job.size))?;
            call(job, way, cpu)?
        }
    };
    let sample = sample.with("messages", count as f64);
    Ok(match spent {
        [Some(before), Some(after)] => sample.with("cpu_ns", (after - before) / count as f64),
        _ => sample,
    })
}

/// The time for each message, their count, and the broker's CPU time before and after.
type Measured = (Sample, u64, [Option<f64>; 2]);

fn start_worker(way: Way, size: usize) -> Result<()> {
    let (tell, told) = mpsc::channel();
    std::thread::spawn(move || match way.connect(None, size) {
        Ok(mut worker) => {
            let _ = tell.send(Ok(()));
            while worker.echo().is_ok() {}
        }
        Err(error) => drop(tell.send(Err(error))),
    });
    told.recv()?
}

fn call(job: &Job, way: &Way, cpu: impl Fn() -> Result<Option<f64>>) -> Result<Measured> {
    let clients = job.number("connections").max(1);
    let gate = Barrier::new(clients as usize + 1);
    let client = |number: u64| {
        let mut request = vec![0; job.size];
        fastrand::Rng::with_seed(number).fill(&mut request);
        let mut run = |talker: &mut dyn Talker, time: Duration| {
            let (start, mut times) = (Instant::now(), Recorder::default());
            for count in 0..MOST_CALLS as u32 {
                request[..4].copy_from_slice(&count.to_ne_bytes());
                let sent = Instant::now();
                ensure!(talker.call(&request)?, "a reply differs from its request");
                times.record(sent.elapsed().as_nanos() as u64);
                if count >= 2 && start.elapsed() >= time {
                    break;
                }
            }
            Ok(times.finish())
        };
        let warm = way
            .connect(Some(number), job.size)
            .and_then(|mut it| run(&mut *it, job.duration / 4).map(|_| it));
        (0..2).for_each(|_| _ = gate.wait());
        run(&mut *warm?, job.duration).map(|latency| (latency, Instant::now()))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..clients).map(|number| scope.spawn(move || client(number))).collect();
        gate.wait();
        let (before, start, mut all) = (cpu(), Instant::now(), Latency::default());
        gate.wait();
        let mut end = start;
        for thread in threads {
            let (latency, finished) = thread.join().map_err(|_| anyhow!("a client panicked"))??;
            all.add(&latency);
            end = end.max(finished);
        }
        let (count, ns) = (all.count(), (end - start).as_nanos() as f64);
        Ok((
            Sample::default().with("ns", ns / count as f64).with_latency(all),
            count,
            [before?, cpu()?],
        ))
    })
}

fn fan_out(job: &Job, port: u16, cpu: impl Fn() -> Result<Option<f64>>) -> Result<Measured> {
    let (size, mut batch) = (job.size, Vec::new());
    let each = ((64 << 10) / size).max(1) as u64;
    (0..each).for_each(|_| {
        Message { subject: b"feed", payload: &vec![7; size], ..Default::default() }
            .write(None, &mut batch)
    });
    let mut subscribers = Vec::new();
    for _ in 0..job.number("subscribers") {
        let (mut nats, got, publisher) = (
            Nats::connect(port, "feed", size)?,
            Arc::new(AtomicU64::new(0)),
            std::thread::current(),
        );
        let counted = Arc::clone(&got);
        let thread = std::thread::spawn(move || -> Result<()> {
            loop {
                for _ in 0..each {
                    ensure!(
                        nats.message(|_, message| Ok(message.payload.len() == size))?,
                        "a message came wrong"
                    );
                }
                counted.fetch_add(1, Relaxed);
                publisher.unpark();
            }
        });
        subscribers.push((got, thread));
    }
    let (publisher, mut sent) = (Nats::connect(port, "nothing", 0)?, 0);
    let mut wait = |batches: u64| {
        while let Some(index) = subscribers.iter().position(|(got, _)| got.load(Relaxed) < batches)
        {
            if subscribers[index].1.is_finished() {
                return subscribers.remove(index).1.join().ok().context("a subscriber panicked")?;
            }
            std::thread::park_timeout(Duration::from_millis(100));
        }
        Ok(())
    };
    let mut run = |time: Duration| {
        let (start, first) = (Instant::now(), sent);
        while sent == first || start.elapsed() < time {
            wait(u64::saturating_sub(sent, WINDOW / batch.len() as u64))?;
            publisher.stream.send(&[&batch])?;
            sent += 1;
        }
        wait(sent).map(|()| ((sent - first) * each, start.elapsed()))
    };
    run(job.duration / 4)?;
    let (before, (count, time)) = (cpu()?, run(job.duration)?);
    Ok((
        Sample::default().with("ns", time.as_nanos() as f64 / count as f64),
        count,
        [before, cpu()?],
    ))
}

fn idle(job: &Job, way: &Way, frames_port: u16, broker: &Daemon) -> Result<Sample> {
    let (count, start, before) =
        (job.number("connections"), Instant::now(), daemon::cpu_ns(broker.id())?);
    let connect = |number: u64| match way {
        Way::Nats(port) => Ok(Nats::connect(*port, &format!("idle.{number}"), 0)?.stream.socket),
        _ => {
            // A client or a worker, with credentials so that there is an answer to wait for.
            let mut socket = TcpStream::connect(("127.0.0.1", frames_port))?;
            socket.write_all(&[0, if number.is_multiple_of(2) { 2 } else { 4 }, 0, 8])?;
            socket.read_exact(&mut [0; 2])?;
            Ok(socket)
        }
    };
    let _open = (0..count).map(connect).collect::<Result<Vec<_>>>()?;
    let sample = Sample::default().with("ns", start.elapsed().as_nanos() as f64 / count as f64);
    let sample = sample.with("cpu_ns", (daemon::cpu_ns(broker.id())? - before) / count as f64);
    std::thread::sleep(job.duration / 4);
    let (start, before) = (Instant::now(), daemon::cpu_ns(broker.id())?);
    std::thread::sleep(job.duration);
    let share = (daemon::cpu_ns(broker.id())? - before) / start.elapsed().as_nanos() as f64;
    Ok(sample
        .with("messages", count as f64)
        .with("idle_share", share)
        .with("resident", broker.resident()?))
}
