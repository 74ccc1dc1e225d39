//! One publisher and many subscribers, each a process. Nothing may be lost.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nearwire::{Message, Publisher, Receiver, Sender, Subscriber};
use nearwire_wire::units::format_size;

use super::Experiment;
use crate::job::{Job, Sample};
use crate::latency::{Latency, Recorder};
use crate::plan::Plan;
use crate::report::{Axis, Report, advice, column};
use crate::results::{Group, Series};
use crate::subject::{LOANED, Subject};
use crate::worker::{Meter, Partner, Payload, Shared, Usage, now};
use crate::{machine, table};

pub const FANOUT: Experiment = Experiment {
    name: "fanout",
    summary: "One publisher to 1 to 64 subscribers (--subscribers), with 1,032 B and 256 KiB (--sizes): through a topic, and through a channel to each.",
    by_default: false,
    group_time: Duration::from_secs(8),
    timeout: Duration::from_secs(60),
    plan,
    title: |job| format!("{} to {}", format_size(job.size), subscribers(job)),
    work,
    explain,
};

const TOPIC: &str = "topic";

fn subscribers(job: &Job) -> String {
    match job.number("subscribers") {
        1 => "1 subscriber".into(),
        count => format!("{count} subscribers"),
    }
}

fn plan(plan: &mut Plan<'_>) {
    let topic = |name: &str| Subject { wait: "auto".into(), ..Subject::named(name) };
    let subjects =
        plan.choose([vec![topic(TOPIC), topic("topic?memory=posix")], Subject::schemes()].concat());
    // Warming a file's ring takes a whole lap, which is too long for 64 of the usual size.
    let small = |subject: Subject| {
        if subject.name == "file" { subject.with("capacity=1MiB") } else { subject }
    };
    let subjects: Vec<_> = subjects.into_iter().map(small).collect();
    let subjects = plan.able(&subjects, |subject| match subject.can() {
        Some(can) if !can.reliable => Some("it cannot hold a publisher back"),
        _ => subject.name.starts_with(LOANED).then_some("this experiment copies"),
    });
    for size in plan.stamped_sizes([1032, 256 << 10]) {
        for count in plan.numbers("subscribers", (0..=6).map(|power| 1 << power)) {
            plan.add(
                plan.job("", size, Duration::from_millis(10)).with("subscribers", count),
                &subjects,
            );
        }
    }
}

enum Outlets {
    Topic(Box<Publisher>),
    Channels(Vec<Sender>),
}

struct Lead {
    outlets: Outlets,
    payload: Payload,
    subscribers: u64,
    /// How often a subscriber has said that it has a message, and how often that was asked for.
    receipts: &'static AtomicU64,
    asked: u64,
}

impl Lead {
    fn publish(&mut self, last: bool) -> Result<()> {
        let message = self.payload.mark(last);
        match &mut self.outlets {
            Outlets::Topic(publisher) => publisher.send(message)?,
            Outlets::Channels(senders) => senders.iter_mut().try_for_each(|tx| tx.send(message))?,
        }
        self.payload.advance(last);
        Ok(())
    }

    fn await_receipts(&mut self) {
        self.asked += self.subscribers;
        while self.receipts.load(Ordering::Acquire) < self.asked {
            std::thread::yield_now();
        }
    }

    /// Publishes more than `least` and until the time is up, and waits until all have everything. If `singly`, it waits
    /// after each message.
    fn phase(&mut self, duration: Duration, least: usize, singly: bool) -> Result<u64> {
        let (start, mut count) = (Instant::now(), 0u64);
        loop {
            count += 1;
            // The clock would slow a stream of small messages.
            let looks = singly
                || count < 64
                || count.is_multiple_of(64)
                || self.payload.bytes().len() > 8192;
            let last = looks && count > least as u64 && start.elapsed() >= duration;
            if singly {
                self.payload.set_stamp(now());
            }
            self.publish(last)?;
            if singly || last {
                self.await_receipts();
            }
            if last {
                return Ok(count);
            }
        }
    }
}

type Received = (Usage, Latency);

fn work(job: &Job) -> Result<Sample> {
    let others: Vec<_> = machine::allowed_cpus()?
        .into_iter()
        .filter(|&cpu| cpu != job.cpus[0] && cpu != job.cpus[1])
        .collect();
    let spread =
        [job.cpus[1]].into_iter().chain(others.into_iter().filter(|_| job.cpus[0] != job.cpus[1]));
    machine::pin(job.cpus[0])?;
    let (receipts, subscribers, before) =
        (Shared::counter()?, job.number("subscribers"), memory("self")?);
    let topic = job
        .subject
        .strip_prefix(TOPIC)
        .map(|options| format!("shm://fanout?overflow=block&{}", options.trim_start_matches('?')));
    let (mut senders, mut children) = (Vec::new(), Vec::new());
    for cpu in spread.cycle().take(subscribers as usize) {
        children.push(match &topic {
            Some(topic) => Partner::fork(cpu, || {
                follow(job, receipts, Subscriber::open(topic)?, Subscriber::recv)
            })?,
            None => {
                let (mut tx, mut rx) = nearwire::channel(&job.subject)?;
                // A System V queue shows whose it is only once it has been used.
                tx.send(b"").and_then(|()| rx.recv())?;
                let rx = rx.into_token()?;
                senders.push(tx);
                Partner::fork(cpu, || follow(job, receipts, rx.open()?, Receiver::recv))?
            }
        });
    }
    let mut outlets = Outlets::Channels(senders);
    if let Some(topic) = &topic {
        let mut publisher = Publisher::open(topic)?;
        publisher.wait_for_subscribers(children.len())?;
        outlets = Outlets::Topic(publisher.into());
    }
    let mut lead = Lead {
        outlets,
        payload: Payload::new(job.size, false)?.with_stamp(),
        subscribers,
        receipts,
        asked: 0,
    };
    lead.await_receipts();
    lead.phase(
        job.duration / 4,
        if job.subject.starts_with("file") { (1 << 20) / job.size + 1 } else { 1 },
        false,
    )?;
    let meter = Meter::process();
    let count = lead.phase(job.duration, 1, false)?;
    let usage = meter.stop();
    lead.phase(job.duration, 1, true)?;
    let pids = children.iter().filter_map(Partner::pid).map(|pid| pid.to_string());
    let used = pids.chain(["self".into()]).map(|pid| memory(&pid)).sum::<Result<f64>>()?;
    lead.publish(true)?;

    let (mut theirs, mut latency) = (usage.nothing(), Latency::default());
    for child in children {
        let (usage, times): Received = child.report()?;
        theirs = theirs.and(usage);
        latency.add(&times);
    }
    let sample = Usage::sample(usage.elapsed() / count as f64, count, [usage, theirs]);
    Ok(sample.with_latency(latency).with("memory_bytes", (used - before).max(0.0)))
}

fn follow<E>(
    job: &Job,
    receipts: &AtomicU64,
    mut end: E,
    recv: impl Fn(&mut E) -> nearwire::Result<Message>,
) -> Result<Received> {
    let (mut payload, mut times) =
        (Payload::new(job.size, true)?.with_stamp(), Recorder::default());
    let receipt = || _ = receipts.fetch_add(1, Ordering::Release);
    let mut phase = |singly: bool| loop {
        let message = recv(&mut end)?;
        ensure!(message.len() == job.size, "a message of {} bytes arrived", message.len());
        payload.bytes_mut().copy_from_slice(&message);
        drop(message);
        if singly {
            times.record(now().saturating_sub(payload.stamp()));
        }
        let last = payload.expect()?;
        payload.advance(last);
        if singly || last {
            receipt();
        }
        if last {
            return payload.verify();
        }
    };
    receipt();
    phase(false)?;
    let meter = Meter::process();
    phase(false)?;
    let usage = meter.stop();
    phase(true)?;
    // It stays until its memory has been counted.
    phase(false)?;
    Ok((usage, times.finish()))
}

/// A process's memory in bytes, with each shared page split among those who map it.
fn memory(pid: &str) -> Result<f64> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let kib = text.lines().find_map(|line| {
        line.strip_prefix("Pss:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok()
    });
    Ok(kib.context("the kernel does not show a process's share of memory")? * 1024.0)
}

fn explain(groups: &[&Group], report: &mut Report) {
    report.text(
        "msgs/s is one way, and counts a message once when all subscribers have copied it out. Latency is one way too, taken with one message at a time. Memory is what all the processes added, their own buffers included and the kernel's not. The subscribers share the CPUs that the publisher is not on.",
    );
    let columns = [
        column::rate("msgs/s"),
        column::PERCENTILES[0],
        column::PERCENTILES[1],
        column("memory", |series| series.median("memory_bytes").map(table::bytes)),
        column::cpu("CPU/msg"),
    ];
    type Values = fn(&Series) -> Vec<f64>;
    let curves: [(_, _, Values); 3] = [
        ("rate", Axis::counts("messages/s"), |series| {
            series.figures("ns").iter().map(|ns| 1e9 / ns).collect()
        }),
        ("median latency", Axis::times("latency"), |series| series.figures("p50_ns")),
        ("memory", Axis::counts("bytes"), |series| series.figures("memory_bytes")),
    ];
    for alike in groups.chunk_by(|a, b| a.job().size == b.job().size) {
        alike.iter().for_each(|group| report.group(group, &columns, true));
        for (what, axis, figures) in &curves {
            let title =
                format!("Fan-out of {}: {what} by subscribers", format_size(alike[0].job().size));
            report.curves(&title, alike, [&Axis::doublings("subscribers"), axis], |series| {
                Some((series.job.number("subscribers") as f64, figures(series)))
            });
        }
    }
    if let [.., last] = groups {
        advice::fastest(report, last, &last.title, |ns| {
            format!("{} a second", table::count(1e9 / ns))
        });
    }
}
