//! One publisher and many subscribers, each a process. Nothing may be lost.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nearwire::{Message, Publisher, Receiver, Sender, Subscriber};
use nearwire_wire::units::{counted, format_size};

use super::experiment::Experiment;
use crate::machine::{cpus, proc};
use crate::report::advice::{Cost, Speed, TAIL};
use crate::report::column::{self, Column};
use crate::report::{axis::Axis, section::Section};
use crate::results::job::{Job, Sample};
use crate::results::latency::{Latency, Recorder};
use crate::results::run::{Group, Series};
use crate::results::subject::{self, Subject};
use crate::runner::{plan::Plan, rounds::Limits};
use crate::table;
use crate::worker::follower::Follower;
use crate::worker::meter::{Meter, Usage, now};
use crate::worker::payload::{Payload, copy_out};

pub const FANOUT: Experiment = Experiment {
    name: "fanout",
    summary: "One publisher to 1 to 64 subscribers (--subscribers), with 1,032 B and 256 KiB (--sizes): through a topic, and through a channel to each.",
    limits: Limits { group: 8, round: 60 },
    plan,
    explain,
};

fn plan(plan: &mut Plan<'_>) {
    let topics = ["topic", "topic?memory=posix"].map(|name| Subject::named(name).waiting("auto"));
    let mut subjects = plan.choose_copying([topics.into(), Subject::schemes()].concat());
    // Warming a file's ring takes a whole lap, which is too long for 64 of the usual size.
    for file in subjects.iter_mut().filter(|subject| subject.name == "file") {
        *file = file.with("capacity=1MiB");
    }
    let subjects = plan.exclude(&subjects, |subject| {
        subject.has_scheme(|can| !can.reliable).then_some("it cannot hold a publisher back")
    });
    for size in plan.stamped_sizes(&[1032, 256 << 10]) {
        for count in plan.numbers("subscribers", &[1, 2, 4, 8, 16, 32, 64]) {
            let title = format!("{} to {}", format_size(size), counted(count, "subscriber"));
            plan.add(title, plan.job("", size, 10).with("subscribers", count), &subjects);
        }
    }
}

struct Leader {
    /// It has a topic, or else a channel to each subscriber.
    topic: Option<Publisher>,
    channels: Vec<Sender>,
    payload: Payload,
    subscribers: u64,
    /// Each subscriber adds 1 when it is ready, and for each message that the leader waits for.
    receipts: &'static AtomicU64,
    expected_receipts: u64,
}

impl Leader {
    fn publish(&mut self, last: bool) -> Result<()> {
        let message = self.payload.mark(last);
        match &mut self.topic {
            Some(publisher) => publisher.send(message)?,
            None => self.channels.iter_mut().try_for_each(|tx| tx.send(message))?,
        }
        self.payload.advance(last);
        Ok(())
    }

    fn await_receipts(&mut self) {
        self.expected_receipts += self.subscribers;
        while self.receipts.load(Ordering::Acquire) < self.expected_receipts {
            std::thread::yield_now();
        }
    }

    /// Publishes until the time is up and it has sent more than `least`, and waits until all
    /// subscribers have everything. If `singly`, it stamps each message and waits after it.
    fn phase(&mut self, duration: Duration, least: usize, singly: bool) -> Result<u64> {
        let (start, mut count) = (Instant::now(), 0u64);
        // Reading the clock for every message would slow a stream of small ones.
        let is_slow = singly || self.payload.bytes().len() > 8192;
        loop {
            count += 1;
            let reads_clock = is_slow || count < 64 || count.is_multiple_of(64);
            let last = reads_clock && count > least as u64 && start.elapsed() >= duration;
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

/// After the warm-up, one phase gives the rate, and another the latency of single messages.
pub fn measure(job: &Job) -> Result<Sample> {
    // The subscribers take turns on the second CPU and on all that are neither side's.
    let mut subscriber_cpus = cpus::allowed()?;
    subscriber_cpus.retain(|cpu| !job.cpus.contains(cpu) && job.cpus[0] != job.cpus[1]);
    subscriber_cpus.insert(0, job.cpus[1]);
    cpus::pin(job.cpus[0])?;
    let receipts = nearwire_sys::child_closure::shared_counter()?;
    let (subscribers, memory_before) = (job.number("subscribers"), memory("self")?);
    let is_topic = subject::family(&job.subject) == "topic";
    let address = format!("shm://fanout?overflow=block&{}", subject::options(&job.subject));
    let (mut channels, mut children) = (Vec::new(), Vec::new());
    for &cpu in subscriber_cpus.iter().cycle().take(subscribers as usize) {
        children.push(if is_topic {
            Follower::fork(cpu, || {
                follow(job, receipts, Subscriber::open(&address)?, Subscriber::recv)
            })?
        } else {
            let (mut tx, mut rx) = nearwire::channel(&job.subject)?;
            // If the round is killed, a System V queue is removed only if it has been used.
            tx.send(b"").and_then(|()| rx.recv())?;
            let token = rx.into_token()?;
            channels.push(tx);
            Follower::fork(cpu, || follow(job, receipts, token.open()?, Receiver::recv))?
        });
    }
    let mut topic = is_topic.then(|| Publisher::open(&address)).transpose()?;
    if let Some(publisher) = &mut topic {
        publisher.wait_for_subscribers(children.len())?;
    }
    let payload = Payload::seeded(job.size)?.with_stamp();
    let mut leader =
        Leader { topic, channels, payload, subscribers, receipts, expected_receipts: 0 };
    leader.await_receipts();
    // A file's ring is warm after one lap.
    let least = if job.subject.starts_with("file") { (1 << 20) / job.size + 1 } else { 1 };
    leader.phase(job.duration / 4, least, false)?;
    let meter = Meter::process();
    let count = leader.phase(job.duration, 1, false)?;
    let usage = meter.stop();
    leader.phase(job.duration, 1, true)?;
    let of_children: Result<f64> = children.iter().filter_map(Follower::pid).map(memory).sum();
    let added_memory = of_children? + memory("self")? - memory_before;
    leader.publish(true)?;

    let (mut childrens_usage, mut latency) = (Usage::default(), Latency::default());
    for child in children {
        let (usage, times) = child.report()?;
        childrens_usage = childrens_usage.plus(usage);
        latency.add(&times);
    }
    let sample = Usage::sample(usage.elapsed() / count as f64, count, [usage, childrens_usage]);
    Ok(sample.with_latency(latency).with("memory_bytes", added_memory.max(0.0)))
}

fn follow<E>(
    job: &Job,
    receipts: &AtomicU64,
    mut end: E,
    recv: impl Fn(&mut E) -> nearwire::Result<Message>,
) -> Result<(Usage, Latency)> {
    let (mut payload, mut times) = (Payload::blank(job.size)?.with_stamp(), Recorder::default());
    let mut phase = |singly: bool| loop {
        copy_out(&recv(&mut end)?, payload.bytes_mut())?;
        if singly {
            times.record(now().saturating_sub(payload.stamp()));
        }
        let last = payload.expect()?;
        payload.advance(last);
        if singly || last {
            receipts.fetch_add(1, Ordering::Release);
        }
        if last {
            return payload.verify();
        }
    };
    receipts.fetch_add(1, Ordering::Release);
    phase(false)?;
    let meter = Meter::process();
    phase(false)?;
    let usage = meter.stop();
    phase(true)?;
    // One more message says that the leader has counted this process's memory, so it may exit.
    phase(false)?;
    Ok((usage, times.finish()))
}

/// A process's memory in bytes, with each shared page split among those who map it.
fn memory(pid: impl Display) -> Result<f64> {
    let bytes = proc::bytes(&format!("/proc/{pid}/smaps_rollup"), "Pss");
    bytes.context("the kernel does not show a process's share of memory")
}

const RATE: Speed = Speed(column::rate("msgs/s"), "{} messages a second");
const CPU: Cost = Cost::cpu("CPU/msg");
const COLUMNS: [Column; 5] = [
    RATE.0,
    column::PERCENTILES[0],
    TAIL.column,
    Column("memory", |series| series.median("memory_bytes").map(table::bytes)),
    CPU.column,
];

fn explain(groups: &[&Group], section: &mut Section) {
    section.introduction = Some("msgs/s is one way, and counts a message once when all subscribers have copied it out. Latency is one way too, taken with one message at a time. Memory is what all the processes added, their own buffers included and the kernel's not. The subscribers share the CPUs that the publisher is not on.".into());
    section.rank(groups, &COLUMNS);
    for groups in groups.chunk_by(|a, b| a.job().size == b.job().size) {
        let size = format_size(groups[0].job().size);
        let mut plot = |what: &str, y: Axis, values: fn(&Series) -> Vec<f64>| {
            let title = format!("Fan-out of {size}: {what} by subscribers");
            let point = |series: &Series| Some((series.job.number("subscribers"), values(series)));
            section.plot_curves(&title, groups, [Axis::doublings("subscribers"), y], point);
        };
        plot("rate", Axis::counts("messages/s"), Series::rates);
        plot("median latency", Axis::times("latency"), |series| series.figures("p50_ns"));
        plot("memory", Axis::counts("bytes"), |series| series.figures("memory_bytes"));
    }
    let last = groups[groups.len() - 1];
    section.advise_fastest(last, &last.title, RATE, &[TAIL, CPU]);
}
