//! `nearwire serve` beside nginx and h2o, under real clients.

mod clients;
mod servers;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::{Itertools, chain, iproduct};
use nearwire_proactor::{Backend, Options, Proactor};
use nearwire_wire::units::{counted, format_count, format_size};

use super::experiment::Experiment;
use crate::machine::{cpus, limits::raise_descriptor_limit, proc};
use crate::report::advice::{Cost, Speed};
use crate::report::column::{self, Column};
use crate::report::section::Section;
use crate::results::job::{Job, Sample};
use crate::results::run::Group;
use crate::results::subject::{Subject, family};
use crate::runner::{plan::Plan, rounds::Limits};
use crate::worker::subprocess;

pub const HTTP: Experiment = Experiment {
    name: "http",
    summary: "nearwire serve beside nginx and h2o, under wrk, ab and h2load: files of 4 KiB to 10 MiB (--sizes) over 1 to 1,000 connections (--connections). Its parts (--parts) are keep-alive, close, old keep-alive, https, http2 and idle.",
    limits: Limits { group: 25, round: 60 },
    plan,
    explain,
};

const SUBJECTS: [&str; 6] =
    ["nearwire", "nearwire?io=epoll", "nearwire?cache=off", "nginx", "nginx?cache=off", "h2o"];
const SIZES: [usize; 4] = [4 << 10, 25 << 10, 100 << 10, 10 << 20];
/// With more bytes than this under way, a short round would finish few requests. So large files get
/// fewer connections.
const MOST_UNDER_WAY: u64 = 100 << 20;
/// The clients stop in steps of up to 100 ms, so a shorter round would not end sooner.
const SHORTEST: Duration = Duration::from_millis(80);

fn plan(plan: &mut Plan<'_>) {
    // All rounds use one port, below those that clients get. With a port for each, ab would overflow
    // the kernel's table of closed connections, which resets some that are still being read.
    let port = fastrand::u16(20_000..30_000);
    let lacks_io_uring = Proactor::with(&Options::default().backend(Backend::Uring)).is_err();
    let subject = |name| {
        let unavailable = match family(name) {
            "nearwire" if name.contains("epoll") || !lacks_io_uring => None,
            "nearwire" => Some("io_uring cannot be used here".into()),
            server => subprocess::missing(server),
        };
        Subject { unavailable, address: port.to_string(), ..Subject::named(name) }
    };
    let subjects = plan.choose(SUBJECTS.map(subject).into());
    let all_counts = &[1, 64, 1000][..];
    let parts = [
        ("keep-alive", "wrk", &SIZES[..], if plan.is_alone() { all_counts } else { &[64] }),
        ("close", "ab", &SIZES[..3], all_counts),
        ("old keep-alive", "ab -k", &SIZES[..3], &[64]),
        ("https", "wrk over HTTPS", &SIZES[..1], &[64]),
        ("http2", "h2load over HTTP/2", &SIZES[..1], &[64]),
        ("idle", "Idle after one request", &SIZES[..1], &[10_000]),
    ];
    for (part, work, sizes, counts) in parts {
        let counts = plan.numbers("connections", counts);
        if !plan.has_part(part, part == "keep-alive" || plan.is_alone()) {
            continue;
        }
        let mut tools = chain(clients::of(part), has_tls(part).then_some("openssl"));
        if let Some(why) = tools.find_map(subprocess::missing) {
            plan.leave_out(part, &why);
            continue;
        }
        let limit = |(size, count)| (size, (MOST_UNDER_WAY / size as u64).clamp(1, count));
        for (size, count) in iproduct!(plan.sizes(sizes), counts).map(limit).dedup() {
            let connections = counted(count, "connection");
            let title = format!("{work}, {}, {connections}", format_size(size));
            // Handshakes must be a small share of a round.
            let job = plan.job(part, size, if has_tls(part) { 980 } else { 280 });
            if count + count / 4 + 100 > raise_descriptor_limit() {
                plan.leave_out(&title, "ulimit -n is too low");
            } else {
                plan.add(title, job.with("connections", count), &subjects);
            }
        }
    }
}

fn has_tls(part: &str) -> bool {
    ["https", "http2"].contains(&part)
}

pub fn measure(job: &Job) -> Result<Sample> {
    let tls = has_tls(&job.variant);
    let (scratch, mut contents) = (tempfile::tempdir()?, vec![0; job.size]);
    fastrand::Rng::with_seed(1).fill(&mut contents);
    // The servers and clients inherit this directory, and find their files in it.
    std::env::set_current_dir(&scratch)?;
    std::fs::create_dir("site")?;
    std::fs::write("site/file.bin", &contents)?;
    raise_descriptor_limit();
    cpus::pin(job.cpus[1])?;
    let (server, port) = servers::start(job, tls)?;
    cpus::pin(job.cpus[0])?;

    let connections = job.number("connections");
    let Some(client) = clients::of(&job.variant) else {
        let (open, sample) = server.time_connections(connections, |_| fetch(port, &contents))?;
        let sample = sample.with("resident", server.resident()?);
        let is_closed =
            |it: &&TcpStream| it.set_nonblocking(true).is_err() || it.peek(&mut [0]).is_ok();
        return Ok(sample.with("failed", open.iter().filter(is_closed).count() as f64));
    };
    if !tls {
        fetch(port, &contents)?;
    }
    let url = format!("http{}://127.0.0.1:{port}/file.bin", if tls { "s" } else { "" });
    let load = |connections, time| {
        let cpu_before = proc::cpu_ns(server.id())?;
        let tally = clients::run(client, job.variant != "close", connections, &url, time)?;
        let cpu_ns = proc::cpu_ns(server.id())? - cpu_before;
        let sample = Sample::new(tally.ns / tally.requests, tally.requests as u64);
        anyhow::Ok(sample.with("cpu_ns", cpu_ns / tally.requests).with("failed", tally.failed))
    };
    // On a slow or busy machine, a short round may finish no request. It then gets 3 s more.
    let load_or_retry = |connections, time: Duration| {
        let time = time.max(SHORTEST);
        load(connections, time).or_else(|_| load(connections, time + Duration::from_secs(3)))
    };
    load_or_retry(1, job.duration / 4)?;
    load_or_retry(connections, job.duration)
}

/// Checks that the file arrives as it is, and gives the connection.
fn fetch(port: u16, contents: &[u8]) -> Result<TcpStream> {
    let (mut socket, mut reply) = (TcpStream::connect(("127.0.0.1", port))?, Vec::new());
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    socket.write_all(b"GET /file.bin HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
    while !reply.ends_with(contents) {
        let mut more = [0; 16 << 10];
        let len = socket.read(&mut more).unwrap_or(0);
        ensure!(len > 0, "the file came wrong: {}", reply[..reply.len().min(80)].escape_ascii());
        reply.extend_from_slice(&more[..len]);
    }
    Ok(socket)
}

const RATE: Speed = Speed(column::rate("requests/s"), "{} requests a second");
const CPU: Cost = Cost::cpu("CPU/request");
const COLUMNS: [Column; 4] = [
    RATE.0,
    CPU.column,
    Column("failed", |it| Some(format_count(it.figures("failed").iter().sum::<f64>() as u64))),
    column::RESIDENT,
];

fn explain(groups: &[&Group], section: &mut Section) {
    section.introduction = Some(format!(
        "Each server has one thread on one CPU and no log, and the client has the other CPU. CPU time is the server's alone. The client is often the limit, so compare that too. ab without -k makes a connection for each request, and HTTP/2 has {} requests under way on each.",
        clients::STREAMS
    ));
    for group in groups {
        section.rank(&[group], &COLUMNS[..if group.job().variant == "idle" { 4 } else { 3 }]);
    }
    for [ours, nginx] in [["nearwire", "nginx"], ["nearwire?cache=off", "nginx?cache=off"]] {
        let columns = [["requests/s", nginx, "ns"], ["per CPU-second", nginx, "cpu_ns"]];
        section.speedups(groups, ours, &columns);
    }
    let typical = groups.iter().find(|it| it.job().number("connections") > 1).unwrap_or(&groups[0]);
    section.advise_fastest(typical, &format!("files ({})", typical.title), RATE, &[CPU]);
}
