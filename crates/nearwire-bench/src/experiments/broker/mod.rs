//! `nearwire broker` beside nats-server, and with `nearwire-peers`, RabbitMQ and a ZeroMQ proxy.

pub mod echo;
mod nats;
pub(super) mod round;

use itertools::{Itertools, iproduct};
use nearwire::Address;
use nearwire_wire::units::{format_count, format_size};

use self::echo::WORKERS;
use super::experiment::Experiment;
use crate::machine::limits::raise_descriptor_limit;
use crate::report::advice::{Cost, Speed, TAIL};
use crate::report::column::{self, Column};
use crate::report::{axis::Axis, section::Section};
use crate::results::job::Job;
use crate::results::run::{Group, Series};
use crate::results::subject::Subject;
use crate::runner::{plan::Plan, rounds::Limits};
use crate::table;
use crate::worker::subprocess;

pub(super) const BROKER: Experiment = Experiment {
    name: "broker",
    summary: "nearwire broker beside nats-server, RabbitMQ and a ZeroMQ proxy, or one that you started (--broker). Its parts (--parts) are echo, of 4 B to 1 MiB (--sizes) with one request in flight; many, with 32 clients (--connections); fanout on NATS (--subscribers); and idle.",
    limits: Limits { group: 15, round: 60 },
    plan,
    explain,
};

/// The longest request that RabbitMQ is set up to carry in one frame.
pub const RABBITMQ_LONGEST: usize = 2 << 20;
const SIZES: [usize; 7] = [4, 1 << 10, 16 << 10, 32 << 10, 64 << 10, 256 << 10, 1 << 20];
const NO_PEERS: &str = "its client is in nearwire-peers, which was not found; build it in a checkout with `cargo build --release --manifest-path peers/Cargo.toml`, or name it in NEARWIRE_PEERS";

fn subjects(plan: &mut Plan<'_>) -> Vec<Subject> {
    let ours = |name: &str| {
        let wait = if name.ends_with("sleep") { "sleep" } else { "auto" };
        Subject::named(name).waiting(wait)
    };
    if let given @ [_, ..] = plan.brokers() {
        let subject =
            |it: &Address| Subject { address: it.to_string(), ..Subject::named(&it.redacted()) };
        return given.iter().map(|address| subject(address).waiting("sleep")).collect();
    }
    let options = ["", "?wait=sleep", "?io=epoll", " unix", " shm", " nats"];
    let mut subjects = options.map(|option| ours(&format!("nearwire{option}"))).to_vec();
    let unavailable = subprocess::missing("nats-server");
    subjects.push(Subject { unavailable, ..Subject::named("nats-server") });
    for name in ["rabbitmq", "zeromq"] {
        let missing = Subject { unavailable: Some(NO_PEERS.into()), ..Subject::named(name) };
        let subject = plan.peers().into_iter().find(|peer| peer.name == name).unwrap_or(missing);
        subjects.push(Subject { shares_server: name == "rabbitmq", ..subject });
    }
    plan.choose(subjects)
}

fn plan(plan: &mut Plan<'_>) {
    let all = subjects(plan);
    let only =
        |names: &[&str]| all.iter().filter(|it| names.contains(&&*it.name)).cloned().collect_vec();
    let nats = only(&["nearwire nats", "nats-server"]);
    let idlers = only(&["nearwire", "nearwire?io=epoll", "nearwire nats", "nats-server"]);
    for size in plan.sizes(if plan.is_alone() { &SIZES } else { &[4, 64 << 10] }) {
        add(plan, format!("Echo, {}", format_size(size)), plan.job("echo", size, 100), &all);
    }
    for (size, count) in iproduct!(plan.sizes(&[128]), plan.numbers("connections", &[32])) {
        let title = format!("Echo, {}, {} clients", format_size(size), format_count(count));
        add(plan, title, plan.job("many", size, 200).with("connections", count), &all);
    }
    for (size, count) in iproduct!(plan.sizes(&[128]), plan.numbers("subscribers", &[1, 10])) {
        let title = format!("NATS fan-out, {}, to {}", format_size(size), format_count(count));
        add(plan, title, plan.job("fanout", size, 200).with("subscribers", count), &nats);
    }
    for count in plan.numbers("connections", &[10_000]) {
        let title = format!("Idle, {} connections", format_count(count));
        add(plan, title, plan.job("idle", 4, 1000).with("connections", count), &idlers);
    }
}

/// Adds a group if its part was chosen, with those of `subjects` that can do its job.
fn add(plan: &mut Plan<'_>, title: String, job: Job, subjects: &[Subject]) {
    if !plan.has_part(&job.variant, job.variant == "echo" || plan.is_alone()) {
        return;
    }
    let able = plan.exclude(subjects, |subject| {
        if job.number("connections") + 200 > raise_descriptor_limit() {
            return Some("ulimit -n is too low for some");
        }
        let longest = match subject.name.as_str() {
            "nearwire nats" | "nats-server" => 1 << 20,
            "rabbitmq" => RABBITMQ_LONGEST,
            _ => 64 << 20,
        };
        (job.size > longest).then_some("some sizes are over its limit")
    });
    plan.add(title, job, &able);
}

fn explain(groups: &[&Group], section: &mut Section) {
    section.introduction = Some(format!(
        "An echo goes from a client through the broker to a worker and back, and with many clients there are {WORKERS} workers. Nothing is pinned. The row nearwire is frames over TCP, whose client and worker poll briefly unless they say sleep. The other brokers' never do, and nearwire nats has the same ones as nats-server. Fan-out counts published messages. CPU time is the broker's alone."
    ));
    let [p50, p99, p999, _] = column::PERCENTILES;
    let (mean, cpu) = (Speed(column::mean("mean"), "a mean of {}"), Cost::cpu("CPU/msg"));
    let idle_cpu = Column("idle CPU", |series| series.median("idle_share").map(table::percent));
    for group in groups {
        let columns = match group.job().variant.as_str() {
            "echo" => vec![mean.0, p50, p99, p999, cpu.column],
            "many" => vec![column::rate("calls/s"), p50, p99, p999, cpu.column],
            "fanout" => vec![column::rate("msgs/s"), cpu.column],
            _ => vec![column::rate("connects/s"), idle_cpu, column::RESIDENT],
        };
        section.rank(&[group], &columns);
    }
    let echoes = groups.iter().copied().filter(|it| it.job().variant == "echo").collect_vec();
    let axes = [Axis::sizes(), Axis::times("round trip")];
    let point = |series: &Series| Some((series.job.size as u64, series.figures("ns")));
    section.plot_curves("Echo through a broker", &echoes, axes, point);
    let busy = groups.iter().copied().filter(|it| it.job().variant != "idle").collect_vec();
    let peers = ["zeromq", "rabbitmq", "nats-server"].map(|peer| [peer, peer, "ns"]);
    section.speedups(&busy, "nearwire", &peers);
    section.speedups(&busy, "nearwire?wait=sleep", &peers);
    section.speedups(&busy, "nearwire nats", &[["", "nats-server", "ns"]]);
    section.speedups(&busy, "nearwire shm", &[["", "nearwire", "ns"]]);
    if let Some(group) = echoes.first() {
        let work = format!("requests of {} through a broker", format_size(group.job().size));
        section.advise_fastest(group, &work, mean, &[TAIL, cpu]);
    }
}
