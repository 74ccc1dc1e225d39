//! A fixed, large number of messages: between two programs that share only a name, and between two
//! threads.

use std::time::Duration;

use anyhow::{Result, ensure};
use nearwire::{Address, Receiver, Scheme, Sender};
use nearwire_wire::units::{format_count, format_size};

use super::Experiment;
use crate::job::{Job, Sample};
use crate::plan::Plan;
use crate::report::{Report, advice, column};
use crate::results::Group;
use crate::subject::{LOANED, Subject};
use crate::worker::{Meter, Partner, Payload, Usage};
use crate::{litter, machine, table};

pub const BULK: Experiment = Experiment {
    name: "bulk",
    summary: "2,000,000 messages (--counts) of 1,032 B (--sizes) between two separately started programs, and between two threads.",
    by_default: false,
    group_time: Duration::from_secs(65),
    timeout: Duration::from_secs(300),
    plan,
    title: |job| {
        format!(
            "{} messages of {} between two {}",
            format_count(job.number("count")),
            format_size(job.size),
            job.variant
        )
    },
    work,
    explain,
};

const PROGRAMS: &str = "programs";
const THREADS: &str = "threads";

/// The messages before the timed ones. Where their last could be lost, nothing would mark the start.
fn warm_up(lossy: bool) -> u64 {
    if lossy { 0 } else { 100 }
}

fn plan(plan: &mut Plan<'_>) {
    let subjects = plan.choose(Subject::schemes());
    let subjects = plan.able(&subjects, |subject| {
        subject.name.starts_with(LOANED).then_some("this experiment copies")
    });
    let named = plan.able(&subjects, |subject| {
        let nameless =
            subject.can().is_some_and(|can| !can.named) || subject.name.contains("memory=anon");
        nameless.then_some(
            "it has no name by which separate programs could meet; it runs between threads",
        )
    });
    for size in plan.sizes([1032]) {
        for count in plan.numbers("counts", [2_000_000]) {
            for (variant, subjects) in [(PROGRAMS, &named), (THREADS, &subjects)] {
                plan.add(plan.job(variant, size, Duration::ZERO).with("count", count), subjects);
            }
        }
    }
}

fn work(job: &Job) -> Result<Sample> {
    let (received, sender) = if job.variant == THREADS {
        machine::pin(job.cpus[0])?;
        let ((tx, rx), theirs) = (nearwire::channel(&job.subject)?, job.clone());
        let sender = Partner::thread(job.cpus[1], move || send(&theirs, tx))?;
        (receive(job, rx)?, sender)
    } else {
        let command = Partner::command(job, |address| send(job, Sender::open(address)?))?;
        let rx = Receiver::open(named(&job.subject)?)?;
        let sender = Partner::Program(command(rx.address().as_ref()).spawn()?);
        (receive(job, rx)?, sender)
    };
    let ((usage, count), theirs) = (received, sender.report()?);
    let wall = usage.span[1].saturating_sub(theirs.span[0]) as f64;
    let sample = Usage::sample(wall / count as f64, count, [theirs, usage]);
    Ok(sample.with("wall_ns", wall).with("lost", (job.number("count") - count) as f64))
}

/// The subject with a name that nobody else has.
fn named(subject: &str) -> Result<String> {
    let ((scheme, options), pid) =
        (subject.split_once('?').unwrap_or((subject, "")), std::process::id());
    let name = match Address::parse(subject)?.scheme() {
        Scheme::Shm => "bulk".into(),
        Scheme::Tcp | Scheme::Udp => "127.0.0.1:0".into(),
        Scheme::Mq => litter::queue_name(pid),
        Scheme::Sysv => litter::queue_key(pid).to_string(),
        _ => std::env::temp_dir().join("bulk").display().to_string(),
    };
    Ok(format!("{scheme}://{name}?{options}"))
}

fn send(job: &Job, mut tx: Sender) -> Result<Usage> {
    let mut payload = Payload::new(job.size, false)?;
    let lossy = !tx.address().scheme().capabilities().reliable;
    let mut phase = |count: u64| {
        (1..=count).try_for_each(|number| {
            tx.send(payload.mark(number == count))?;
            payload.advance(false);
            anyhow::Ok(())
        })
    };
    phase(warm_up(lossy))?;
    let meter = Meter::thread();
    phase(job.number("count"))?;
    let usage = meter.stop();
    // The last message may have been lost, so it is said again until the receiver has gone.
    while lossy && tx.send(payload.mark(true)).is_ok() {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(usage)
}

/// Also gives the number of messages that arrived.
fn receive(job: &Job, mut rx: Receiver) -> Result<(Usage, u64)> {
    let mut payload = Payload::new(job.size, true)?;
    let lossy = !rx.address().scheme().capabilities().reliable;
    let mut phase = |verifies: bool| {
        let mut count = 0;
        loop {
            let message = rx.recv()?;
            ensure!(message.len() == job.size, "a message of {} bytes arrived", message.len());
            payload.bytes_mut().copy_from_slice(&message);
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
                return Ok(count);
            }
        }
    };
    (warm_up(lossy) > 0).then(|| phase(true)).transpose()?;
    let meter = Meter::thread();
    let count = phase(false)?;
    Ok((meter.stop(), job.number("count").min(count)))
}

fn explain(groups: &[&Group], report: &mut Report) {
    report.text("Every figure is one way. Wall time runs from the first send to the last receive, and is followed by the user and system time of the sender (tx) and the receiver (rx).");
    let columns = [
        column("wall", |series| series.median("wall_ns").map(table::time)),
        column("tx user", |series| series.median("sender_user_total_ns").map(table::time)),
        column("tx sys", |series| series.median("sender_system_total_ns").map(table::time)),
        column("rx user", |series| series.median("receiver_user_total_ns").map(table::time)),
        column("rx sys", |series| series.median("receiver_system_total_ns").map(table::time)),
        column::cpu("CPU/msg"),
    ];
    groups.iter().for_each(|group| report.group(group, &columns, true));
    if let [first, ..] = groups {
        let count = first.job().number("count") as f64;
        advice::fastest(report, first, &first.title, |ns| table::time(ns * count));
    }
}
