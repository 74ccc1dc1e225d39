//! `nearwire broker` beside nats-server, RabbitMQ and a ZeroMQ proxy.

mod nats;
mod rabbit;
mod stream;
mod work;
mod zeromq;

use std::time::Duration;

use anyhow::{Result, bail};
use nearwire_wire::units::{format_count, format_size};

pub(crate) use self::rabbit::Rabbit;
use super::Experiment;
use crate::job::Job;
use crate::plan::Plan;
use crate::report::{Axis, Report, advice, column};
use crate::results::Group;
use crate::subject::Subject;
use crate::table;
use crate::worker::daemon;

pub const BROKER: Experiment = Experiment {
    name: "broker",
    summary: "nearwire broker beside nats-server, RabbitMQ and a ZeroMQ proxy, or one that you started (--broker). Its parts (--parts) are echo, of 4 B to 1 MiB (--sizes) with one request in flight; many, with 32 clients (--connections); fanout on NATS (--subscribers); and idle.",
    by_default: false,
    group_time: Duration::from_secs(15),
    timeout: Duration::from_secs(60),
    plan,
    title,
    work: work::work,
    explain,
};

const SUBJECTS: [&str; 9] = [
    "nearwire",
    "nearwire?wait=sleep",
    "nearwire?io=epoll",
    "nearwire unix",
    "nearwire shm",
    "nearwire nats",
    "nats-server",
    "rabbitmq",
    "zeromq",
];
/// In the part `many`.
const WORKERS: usize = 8;

/// A client or a worker.
trait Talker {
    /// Says whether the reply was the same as the request.
    fn call(&mut self, _request: &[u8]) -> Result<bool> {
        bail!("it is not a client")
    }

    /// Answers one request with itself.
    fn echo(&mut self) -> Result<()> {
        bail!("it is not a worker")
    }
}

fn speaks_nats(subject: &Subject) -> bool {
    ["nearwire nats", "nats-server"].contains(&&*subject.name)
}

fn plan(plan: &mut Plan<'_>) {
    let own = |name: &str| {
        let wait =
            if name.starts_with("nearwire") && !name.ends_with("sleep") { "auto" } else { "sleep" };
        Subject { name: name.into(), wait: wait.into(), ..Subject::default() }
    };
    let given = plan.brokers();
    let chosen = match given.is_empty() {
        true => plan.choose(SUBJECTS.map(own).into()),
        false => given
            .iter()
            .map(|address| Subject { address: address.to_string(), ..own(&address.redacted()) })
            .collect(),
    };
    let subjects = plan.able(&chosen, |subject| match subject.name.as_str() {
        "nats-server" if daemon::installed("nats-server").is_none() => {
            Some("nats-server is not installed")
        }
        "rabbitmq" if !rabbit::is_installed() => Some("rabbitmq-server is not installed"),
        "zeromq" if !zeromq::is_installed() => Some("libzmq5 is not installed"),
        _ => None,
    });
    let (is_alone, time) = (plan.is_alone(), Duration::from_millis(100));
    let sizes = if is_alone {
        &[4, 1 << 10, 16 << 10, 32 << 10, 64 << 10, 256 << 10, 1 << 20][..]
    } else {
        &[4, 64 << 10]
    };
    let mut jobs: Vec<_> =
        plan.sizes(sizes.to_vec()).into_iter().map(|size| plan.job("echo", size, time)).collect();
    for size in plan.sizes([128]) {
        for (part, list, default) in
            [("many", "connections", &[32][..]), ("fanout", "subscribers", &[1, 10])]
        {
            jobs.extend(
                plan.numbers(list, default.to_vec())
                    .into_iter()
                    .map(|count| plan.job(part, size, 2 * time).with(list, count)),
            );
        }
    }
    for count in plan.numbers("connections", [10_000]) {
        jobs.push(plan.job("idle", 4, 10 * time).with("connections", count));
    }
    for part in ["echo", "many", "fanout", "idle"] {
        if !plan.has_part(part, part == "echo" || is_alone) {
            continue;
        }
        for job in jobs.iter().filter(|job| job.variant == part) {
            let takes_part = |subject: &&Subject| match part {
                "fanout" => speaks_nats(subject),
                "idle" => {
                    speaks_nats(subject)
                        || ["nearwire", "nearwire?io=epoll"].contains(&&*subject.name)
                }
                _ => true,
            };
            let taking_part: Vec<_> = subjects.iter().filter(takes_part).cloned().collect();
            let able = plan.able(&taking_part, |subject| match job.size {
                _ if job.number("connections") + 200 > daemon::descriptors() => {
                    Some("ulimit -n is too low for some")
                }
                size if size > 1 << 20 && speaks_nats(subject) => {
                    Some("some sizes are over its limit")
                }
                size if size > rabbit::LARGEST && subject.name == "rabbitmq" => {
                    Some("some sizes are over its limit")
                }
                size if size > 64 << 20 => Some("some sizes are over its limit"),
                _ => None,
            });
            plan.add(job.clone(), &able);
        }
    }
}

/// Starts RabbitMQ if a group needs it. It stops when the result is dropped.
pub(crate) fn prepare(group: &mut Group, rabbit: &mut Option<Result<Rabbit>>) {
    for series in group
        .series
        .iter_mut()
        .filter(|it| it.job.experiment == BROKER.name && it.job.subject == "rabbitmq")
    {
        match rabbit.get_or_insert_with(Rabbit::start) {
            Ok(rabbit) => series.job.address = format!("{} {}", rabbit.port, rabbit.server.id()),
            Err(error) => series.failure = Some(format!("{error:#}")),
        }
    }
}

fn title(job: &Job) -> String {
    let (size, count) = (format_size(job.size), format_count(job.number("connections")));
    match job.variant.as_str() {
        "echo" => format!("Echo, {size}"),
        "many" => format!("Echo, {size}, {count} clients"),
        "fanout" => format!("NATS fan-out, {size}, to {}", format_count(job.number("subscribers"))),
        _ => format!("Idle, {count} connections"),
    }
}

fn explain(groups: &[&Group], report: &mut Report) {
    report.text(&format!(
        "An echo goes from a client through the broker to a worker and back, and with many clients there are {WORKERS} workers. Nothing is pinned. The row nearwire is frames over TCP, whose client and worker poll briefly unless they say sleep. The other brokers' never do, and nearwire nats has the same ones as nats-server. Fan-out counts published messages. CPU time is the broker's alone."
    ));
    let (mean, cpu) =
        (column("mean", |series| series.median("ns").map(table::time)), column::cpu("CPU/msg"));
    for group in groups {
        let columns = match group.job().variant.as_str() {
            "echo" => [&[mean], &column::PERCENTILES[..3], &[cpu]].concat(),
            "many" => [&[column::rate("calls/s")], &column::PERCENTILES[..3], &[cpu]].concat(),
            "fanout" => vec![column::rate("msgs/s"), cpu],
            _ => vec![
                column::rate("connects/s"),
                column("idle CPU", |series| series.median("idle_share").map(table::percent)),
                column("resident", |series| series.median("resident").map(table::bytes)),
            ],
        };
        report.group(group, &columns, true);
    }
    let echoes: Vec<_> =
        groups.iter().copied().filter(|group| group.job().variant == "echo").collect();
    let axes = [&Axis::sizes(), &Axis::times("round trip")];
    report.curves("Echo through a broker", &echoes, axes, |series| {
        Some((series.job.size as f64, series.figures("ns")))
    });
    let busy: Vec<_> =
        groups.iter().copied().filter(|group| group.job().variant != "idle").collect();
    for ours in ["nearwire", "nearwire?wait=sleep"] {
        report.against(
            &busy,
            ours,
            &["zeromq", "rabbitmq", "nats-server"].map(|peer| (peer, peer, "ns")),
        );
    }
    report.against(&busy, "nearwire nats", &[("", "nats-server", "ns")]);
    report.against(&busy, "nearwire shm", &[("", "nearwire", "ns")]);
    if let Some(group) = echoes.first() {
        let work = format!("requests of {} through a broker", format_size(group.job().size));
        advice::fastest(report, group, &work, |ns| format!("{} a round trip", table::time(ns)));
    }
}
