//! `nearwire serve` beside nginx and h2o, under real clients.

mod clients;
mod servers;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nearwire_wire::units::{format_count, format_size};

use super::Experiment;
use crate::job::{Job, Sample};
use crate::plan::Plan;
use crate::report::{Report, advice, column};
use crate::results::Group;
use crate::subject::Subject;
use crate::table;
use crate::worker::daemon::{self, Daemon};

pub const HTTP: Experiment = Experiment {
    name: "http",
    summary: "nearwire serve beside nginx and h2o, under wrk, ab and h2load: files of 4 KiB to 10 MiB (--sizes) over 1 to 1,000 connections (--connections). Its parts (--parts) are keep-alive, close, old keep-alive, https, http2 and idle.",
    by_default: false,
    group_time: Duration::from_secs(25),
    timeout: Duration::from_secs(60),
    plan,
    title,
    work,
    explain,
};

const SUBJECTS: [&str; 6] =
    ["nearwire", "nearwire?io=epoll", "nearwire?cache=off", "nginx", "nginx?cache=off", "h2o"];
const SMALL: [usize; 3] = [4 << 10, 25 << 10, 100 << 10];
/// A short round would finish few requests with more than this under way, so it has fewer clients.
const MOST_UNDER_WAY: u64 = 100 << 20;
/// The clients stop in steps of up to 100 ms.
const SHORTEST: Duration = Duration::from_millis(80);

fn plan(plan: &mut Plan<'_>) {
    let chosen = plan.choose(SUBJECTS.map(Subject::named).into());
    let subjects = plan.able(&chosen, |subject| match subject.name.split('?').next() {
        Some("nginx") if daemon::installed("nginx").is_none() => Some("nginx is not installed"),
        Some("h2o") if daemon::installed("h2o").is_none() => Some("h2o is not installed"),
        _ if subject.name.starts_with("nearwire") && !subject.name.contains("epoll") => {
            daemon::lacks_io_uring()
        }
        _ => None,
    });
    // With a port for each round, ab would overflow the kernel's table of closed connections, and
    // that resets some that are still being read. This one lies below the ports that clients get.
    let port = fastrand::u16(20_000..30_000).to_string();
    let subjects: Vec<_> =
        subjects.into_iter().map(|subject| Subject { address: port.clone(), ..subject }).collect();
    let large = [&SMALL[..], &[10 << 20]].concat();
    let parts: [(_, &[usize], &[u64]); 6] = [
        ("keep-alive", &large, if plan.is_alone() { &[1, 64, 1000] } else { &[64] }),
        ("close", &SMALL, &[1, 64, 1000]),
        ("old keep-alive", &SMALL, &[64]),
        ("https", &SMALL[..1], &[64]),
        ("http2", &SMALL[..1], &[64]),
        ("idle", &SMALL[..1], &[10_000]),
    ];
    let mut jobs = Vec::new();
    for (index, (part, sizes, counts)) in parts.into_iter().enumerate() {
        let (sizes, counts) =
            (plan.sizes(sizes.to_vec()), plan.numbers("connections", counts.to_vec()));
        if !plan.has_part(part, index == 0 || plan.is_alone()) {
            continue;
        }
        let mut tools = clients::of(part).into_iter().chain(is_secure(part).then_some("openssl"));
        if let Some(tool) = tools.find(|tool| daemon::installed(tool).is_none()) {
            plan.leave_out(part, &format!("{tool} is not installed"));
            continue;
        }
        for (size, &count) in
            sizes.into_iter().flat_map(|size| counts.iter().map(move |count| (size, count)))
        {
            let count = count.min((MOST_UNDER_WAY / size as u64).max(1));
            // Handshakes must be a small share of a round.
            let time = Duration::from_millis(if is_secure(part) { 980 } else { 280 });
            let job = plan.job(part, size, time).with("connections", count);
            if count + count / 4 + 100 > daemon::descriptors() {
                plan.leave_out(&title(&job), "ulimit -n is too low");
            } else if !jobs.contains(&job) {
                jobs.push(job);
            }
        }
    }
    jobs.into_iter().for_each(|job| plan.add(job, &subjects));
}

fn is_secure(part: &str) -> bool {
    ["https", "http2"].contains(&part)
}

fn title(job: &Job) -> String {
    let how = match job.variant.as_str() {
        "keep-alive" => "wrk",
        "close" => "ab",
        "old keep-alive" => "ab -k",
        "https" => "wrk over HTTPS",
        "http2" => "h2load over HTTP/2",
        _ => "Idle after one request",
    };
    let count = job.number("connections");
    let plural = if count == 1 { "" } else { "s" };
    format!("{how}, {}, {} connection{plural}", format_size(job.size), format_count(count))
}

fn work(job: &Job) -> Result<Sample> {
    let (scratch, mut contents) = (tempfile::tempdir()?, vec![0; job.size]);
    fastrand::Rng::with_seed(1).fill(&mut contents);
    std::fs::create_dir(scratch.path().join("site"))?;
    std::fs::write(scratch.path().join("site/file.bin"), &contents)?;
    daemon::descriptors();
    let tls = is_secure(&job.variant);
    let (server, port) = servers::start(job, scratch.path(), tls)?;
    if job.variant == "idle" {
        return idle(job, &server, port, &contents);
    }
    if !tls {
        fetch(port, &contents)?;
    }
    let url = format!("http{}://127.0.0.1:{port}/file.bin", if tls { "s" } else { "" });
    let warm_up = job.clone().with("connections", 1);
    let measure = |job: &Job, time: Duration| {
        let before = daemon::cpu_ns(server.id())?;
        let tally = clients::run(job, scratch.path(), &url, time)?;
        let spent = daemon::cpu_ns(server.id())? - before;
        Ok(sample(tally.requests, tally.ns, spent).with("failed", tally.failed))
    };
    // On a slow or busy machine, a short round may finish no request.
    let patiently = |job: &Job, time: Duration| -> Result<Sample> {
        let time = time.max(SHORTEST);
        measure(job, time).or_else(|_: anyhow::Error| measure(job, time + Duration::from_secs(3)))
    };
    patiently(&warm_up, job.duration / 4)?;
    patiently(job, job.duration)
}

fn sample(requests: f64, ns: f64, cpu_ns: f64) -> Sample {
    let sample = Sample::default().with("messages", requests);
    sample.with("ns", ns / requests).with("cpu_ns", cpu_ns / requests)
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

fn idle(job: &Job, server: &Daemon, port: u16, contents: &[u8]) -> Result<Sample> {
    crate::machine::pin(job.cpus[0])?;
    let (count, start, before) =
        (job.number("connections"), Instant::now(), daemon::cpu_ns(server.id())?);
    let open = (0..count).map(|_| fetch(port, contents)).collect::<Result<Vec<_>>>()?;
    let sample = sample(
        count as f64,
        start.elapsed().as_nanos() as f64,
        daemon::cpu_ns(server.id())? - before,
    );
    let resident = server.resident()?;
    let is_closed = |socket: &&TcpStream| {
        socket.set_nonblocking(true).is_err() || socket.peek(&mut [0]).is_ok()
    };
    Ok(sample
        .with("resident", resident)
        .with("failed", open.iter().filter(is_closed).count() as f64))
}

fn explain(groups: &[&Group], report: &mut Report) {
    report.text(&format!(
        "Each server has one thread on one CPU and no log, and the client has the other CPU. CPU time is the server's alone. The client is often the limit, so compare that too. ab without -k makes a connection for each request, and HTTP/2 has {} requests under way on each.",
        clients::STREAMS
    ));
    let columns = [
        column::rate("requests/s"),
        column::cpu("CPU/request"),
        column("failed", |series| {
            Some(format_count(series.figures("failed").iter().sum::<f64>() as u64))
        }),
        column("resident", |series| series.median("resident").map(table::bytes)),
    ];
    for group in groups {
        report.group(group, &columns[..if group.job().variant == "idle" { 4 } else { 3 }], true);
    }
    let figures = [("requests/s", "ns"), ("per CPU-second", "cpu_ns")];
    for pair in [["nearwire", "nginx"], ["nearwire?cache=off", "nginx?cache=off"]] {
        report.against(groups, pair[0], &figures.map(|(title, figure)| (title, pair[1], figure)));
    }
    let typical = groups.iter().find(|group| group.job().number("connections") > 1);
    if let Some(group) = typical.or(groups.first()) {
        let rate = |ns| format!("{} requests a second", table::count(1e9 / ns));
        advice::fastest(report, group, &format!("files ({})", group.title), rate);
    }
}
