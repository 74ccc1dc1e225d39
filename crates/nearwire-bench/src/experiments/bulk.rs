//! A fixed, large number of messages: between two programs that share only a name, and between two
//! threads. The follower sends.

use std::time::Duration;

use anyhow::Result;
use itertools::iproduct;
use nearwire::{Address, Receiver, Scheme, Sender};
use nearwire_wire::units::{format_count, format_size};

use super::experiment::Experiment;
use crate::machine::cpus;
use crate::report::advice::Speed;
use crate::report::column::{self, Column};
use crate::report::section::Section;
use crate::results::job::{Job, Sample};
use crate::results::run::Group;
use crate::results::subject::{self, Subject};
use crate::runner::{cleanup, plan::Plan, rounds::Limits};
use crate::table;
use crate::worker::follower::Follower;
use crate::worker::meter::{Meter, Usage};
use crate::worker::payload::{Payload, copy_out};

pub const BULK: Experiment = Experiment {
    name: "bulk",
    summary: "2,000,000 messages (--counts) of 1,032 B (--sizes) between two separately started programs, and between two threads.",
    limits: Limits { group: 65, round: 300 },
    plan,
    explain,
};

const PROGRAMS: &str = "programs";
const THREADS: &str = "threads";
/// Gives the sending program the receiver's address.
const VARIABLE: &str = "BULK_ADDRESS";
/// The messages before the timed ones. A lossy scheme has none, because if the last of them were
/// lost, nothing would tell the receiver where the timed ones start.
const WARM_UP: u64 = 100;

fn plan(plan: &mut Plan<'_>) {
    let all = plan.choose_copying(Subject::schemes());
    let named = plan.exclude(&all, |subject| {
        let why = "it has no name by which separate programs could meet; it runs between threads";
        (subject.has_scheme(|can| !can.named) || subject.name.contains("memory=anon"))
            .then_some(why)
    });
    for (size, count) in iproduct!(plan.sizes(&[1032]), plan.numbers("counts", &[2_000_000])) {
        let work = format!("{} messages of {}", format_count(count), format_size(size));
        for (variant, subjects) in [(PROGRAMS, &named), (THREADS, &all)] {
            let job = plan.job(variant, size, 0).with("count", count);
            plan.add(format!("{work} between two {variant}"), job, subjects);
        }
    }
}

pub fn measure(job: &Job) -> Result<Sample> {
    let (rx, sender) = if job.variant == THREADS {
        cpus::pin(job.cpus[0])?;
        let (tx, rx) = nearwire::channel(&job.subject)?;
        let same_job = job.clone();
        (rx, Follower::thread(job.cpus[1], move || send(&same_job, tx))?)
    } else {
        let follow = || send(job, Sender::open(std::env::var(VARIABLE)?)?);
        let mut command = Follower::command(job, follow)?;
        let rx = Receiver::open(unique_address(&job.subject)?)?;
        let child = command.env(VARIABLE, rx.address().as_ref()).spawn()?;
        (rx, Follower::of(child)?)
    };
    let (usage, count) = receive(job, rx)?;
    let sender_usage = sender.report()?;
    let wall = usage.end.saturating_sub(sender_usage.start) as f64;
    let sample = Usage::sample(wall / count as f64, count, [sender_usage, usage]);
    Ok(sample.with("wall_ns", wall).with("lost", (job.number("count") - count) as f64))
}

/// The subject with a name that nobody else has.
fn unique_address(subject: &str) -> Result<String> {
    let name = match Address::parse(subject)?.scheme() {
        Scheme::Shm => "bulk".into(),
        Scheme::Tcp | Scheme::Udp => "127.0.0.1:0".into(),
        Scheme::Mq => cleanup::queue_name(std::process::id()),
        Scheme::Sysv => cleanup::queue_key(std::process::id()).to_string(),
        _ => std::env::temp_dir().join("bulk").display().to_string(),
    };
    Ok(format!("{}://{name}?{}", subject::family(subject), subject::options(subject)))
}

fn send(job: &Job, mut tx: Sender) -> Result<Usage> {
    let mut payload = Payload::seeded(job.size)?;
    let lossy = !tx.address().scheme().capabilities().reliable;
    let mut phase = |count: u64| {
        (1..=count).try_for_each(|number| {
            tx.send(payload.mark(number == count))?;
            payload.advance(false);
            anyhow::Ok(())
        })
    };
    phase(if lossy { 0 } else { WARM_UP })?;
    let meter = Meter::thread();
    phase(job.number("count"))?;
    let usage = meter.stop();
    // The last message may have been lost, so it is sent again until the receiver has gone.
    while lossy && tx.send(payload.mark(true)).is_ok() {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(usage)
}

/// Also gives the number of messages that arrived.
fn receive(job: &Job, mut rx: Receiver) -> Result<(Usage, u64)> {
    let mut payload = Payload::blank(job.size)?;
    let lossy = !rx.address().scheme().capabilities().reliable;
    let mut phase = |verifies: bool| {
        let mut count = 0;
        loop {
            let message = rx.recv()?;
            copy_out(&message, payload.bytes_mut())?;
            if lossy {
                payload.catch_up();
            }
            let last = payload.expect()?;
            if verifies || last {
                payload.verify()?;
            }
            payload.advance(false);
            count += 1;
            if last {
                return anyhow::Ok(count);
            }
        }
    };
    if !lossy {
        phase(true)?;
    }
    let meter = Meter::thread();
    let count = phase(false)?;
    Ok((meter.stop(), job.number("count").min(count)))
}

const COLUMNS: [Column; 6] = [
    Column("wall", |series| series.median("wall_ns").map(table::time)),
    Column("tx user", |series| series.median("sender_user_total_ns").map(table::time)),
    Column("tx sys", |series| series.median("sender_system_total_ns").map(table::time)),
    Column("rx user", |series| series.median("receiver_user_total_ns").map(table::time)),
    Column("rx sys", |series| series.median("receiver_system_total_ns").map(table::time)),
    column::cpu("CPU/msg"),
];

fn explain(groups: &[&Group], section: &mut Section) {
    section.introduction = Some("Every figure is one way. Wall time runs from the first send to the last receive, and is followed by the user and system time of the sender (tx) and the receiver (rx).".into());
    section.rank(groups, &COLUMNS);
    section.advise_fastest(groups[0], &groups[0].title, Speed(COLUMNS[0], "{}"), &[]);
}
