//! A bounded buffer between a producer and a consumer, by slots and by items.

mod baselines;
mod findings;

use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nearwire::{Publisher, Subscriber};
use nearwire_wire::units::{format_count, format_size};

use self::baselines::{Monitor, Semaphores};
use super::Experiment;
use crate::job::{Job, Sample};
use crate::machine;
use crate::plan::Plan;
use crate::subject::Subject;
use crate::worker::{Meter, Partner, Payload, Usage, now};

pub const BUFFER: Experiment = Experiment {
    name: "buffer",
    summary: "A bounded buffer of 1 to 1,000 slots (--slots) that carries 10 to 1,000,000 items (--counts) of 256 B (--sizes): processes against threads, and both against Nearwire's ring.",
    by_default: false,
    group_time: Duration::from_secs(2),
    timeout: Duration::from_secs(300),
    plan,
    title: |job| {
        let [count, slots] = ["count", "slots"].map(|name| format_count(job.number(name)));
        format!(
            "{count} items of {} through {slots} slot{}",
            format_size(job.size),
            if slots == "1" { "" } else { "s" }
        )
    },
    work,
    explain: findings::explain,
};

const PROCESSES: &str = "process semaphores";
const MUTEX: &str = "thread mutex";
const SEMAPHORES: &str = "thread semaphores";
const RING_THREADS: &str = "thread ring";
const RING_PROCESSES: &str = "process ring";

fn plan(plan: &mut Plan<'_>) {
    let ring = |name| Subject { wait: "auto".into(), ..Subject::named(name) };
    let subjects = [
        [PROCESSES, MUTEX, SEMAPHORES].map(Subject::named).to_vec(),
        vec![ring(RING_THREADS), ring(RING_PROCESSES), ring("process ring?memory=posix")],
    ];
    let subjects = plan.choose(subjects.concat());
    plan.leave_out(
        "a ring in anonymous memory",
        "only a topic has an exact number of slots, and a topic needs a name",
    );
    for size in plan.sizes([256]) {
        for count in plan.numbers("counts", (1..=6).map(|power| 10u64.pow(power))) {
            for slots in plan.numbers("slots", (1..=20).chain([50, 100, 200, 500, 1000])) {
                if slots * size as u64 > 1 << 30 {
                    plan.leave_out(
                        &format!("{} in {slots} slots", format_size(size)),
                        "that is over 1 GiB",
                    );
                    continue;
                }
                plan.add(
                    plan.job("", size, Duration::ZERO).with("count", count).with("slots", slots),
                    &subjects,
                );
            }
        }
    }
}

fn work(job: &Job) -> Result<Sample> {
    machine::pin(job.cpus[0])?;
    let (slots, payloads) = (
        job.number("slots") as usize,
        [Payload::new(job.size, false)?, Payload::new(job.size, true)?],
    );
    let trial = Trial {
        job: job.clone(),
        payloads,
        start: now(),
        forks: job.subject.starts_with("process"),
    };
    let (kind, options) = job.subject.split_once('?').unwrap_or((&job.subject, ""));
    match kind {
        PROCESSES | SEMAPHORES => {
            let buffer = Semaphores::new(slots, job.size, trial.forks)?;
            let open = move || Ok(buffer);
            trial.run(open, Semaphores::put, open, Semaphores::get)
        }
        MUTEX => {
            let ours = Arc::new(Monitor::new(slots, job.size)?);
            let theirs = Arc::clone(&ours);
            trial.run(
                || Ok(ours),
                |buffer, item| buffer.put(item),
                || Ok(theirs),
                |buffer, into| buffer.get(into),
            )
        }
        // A channel's ring is sized in bytes. A topic's holds an exact number of items.
        RING_THREADS | RING_PROCESSES => {
            let address = format!("shm://buffer?overflow=block&depth={slots}");
            let get = |subscriber: &mut Subscriber, into: &mut [u8]| {
                let item = subscriber.recv()?;
                ensure!(item.len() == into.len(), "an item of {} bytes arrived", item.len());
                into.copy_from_slice(&item);
                Ok(())
            };
            let open = || Ok(Publisher::open(format!("shm://buffer?{options}"))?);
            trial.run(
                open,
                |publisher, item| Ok(publisher.send(item)?),
                || Ok(Subscriber::open(address)?),
                get,
            )
        }
        other => bail!("there is no buffer {other:?}"),
    }
}

struct Trial {
    job: Job,
    /// The producer's and the consumer's.
    payloads: [Payload; 2],
    /// When set-up began.
    start: u64,
    forks: bool,
}

impl Trial {
    /// Set-up lasts until both sides are ready, and the transfer until the last item is out.
    fn run<P, C>(
        self,
        producer: impl FnOnce() -> Result<P>,
        put: impl Fn(&mut P, &[u8]) -> Result<()>,
        consumer: impl FnOnce() -> Result<C> + Send + 'static,
        get: impl Fn(&mut C, &mut [u8]) -> Result<()> + Send + 'static,
    ) -> Result<Sample> {
        let (Self { job, payloads: [mut item, mut into], start, forks }, (mut ready, mut tell)) =
            (self, std::io::pipe()?);
        let count = job.number("count");
        let consume = move || {
            let mut consumer = consumer()?;
            let meter = Meter::thread();
            tell.write_all(&[0])?;
            for _ in 0..count {
                get(&mut consumer, into.bytes_mut())?;
                into.expect()?;
                into.advance(false);
            }
            let usage = meter.stop();
            into.verify().map(|()| usage)
        };
        let partner = if forks {
            Partner::fork(job.cpus[1], consume)
        } else {
            Partner::thread(job.cpus[1], consume)
        }?;
        ready.read_exact(&mut [0])?;
        let mut producer = producer()?;
        let (setup, meter) = ((now() - start) as f64, Meter::thread());
        for _ in 0..count {
            put(&mut producer, item.mark(false))?;
            item.advance(false);
        }
        let (usage, theirs): (_, Usage) = (meter.stop(), partner.report()?);
        let transfer = (theirs.span[1] - usage.span[0]) as f64;
        let sample = Usage::sample(transfer / count as f64, count, [usage, theirs]);
        Ok(sample
            .with("setup_ns", setup)
            .with("transfer_ns", transfer)
            .with("total_ns", setup + transfer))
    }
}
