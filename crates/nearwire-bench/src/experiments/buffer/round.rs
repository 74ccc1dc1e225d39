//! One round: makes a buffer and its consumer, and moves a fixed number of items.

use std::io::{Read, Write};
use std::sync::Arc;

use anyhow::{Result, bail};
use nearwire::{Publisher, Subscriber};
use nearwire_sys::bench_buffer::SemaphoreBuffer;

use super::monitor::Monitor;
use crate::machine::cpus;
use crate::results::job::{Job, Sample};
use crate::results::subject;
use crate::worker::follower::Follower;
use crate::worker::meter::{Meter, Usage, now};
use crate::worker::payload::{Payload, copy_out};

pub const PROCESS_SEMAPHORES: &str = "process semaphores";
pub const THREAD_SEMAPHORES: &str = "thread semaphores";
pub const THREAD_MUTEX: &str = "thread mutex";
pub const THREAD_RING: &str = "thread ring";
pub const PROCESS_RING: &str = "process ring";

pub fn measure(job: &Job) -> Result<Sample> {
    cpus::pin(job.cpus[0])?;
    let slots = job.number("slots") as usize;
    let (item, into) = (Payload::seeded(job.size)?, Payload::blank(job.size)?);
    let forks = job.subject.starts_with("process");
    let round = Round { job, item, into, forks, start: now() };
    match subject::family(&job.subject) {
        PROCESS_SEMAPHORES | THREAD_SEMAPHORES => {
            let buffer = SemaphoreBuffer::new(slots, job.size, forks)?;
            let open = move || Ok(buffer);
            round.run(open, |it, item| Ok(it.put(item)?), open, |it, into| Ok(it.get(into)?))
        }
        THREAD_MUTEX => {
            let ours = Arc::new(Monitor::new(slots, job.size)?);
            let theirs = Arc::clone(&ours);
            round.run(|| Ok(ours), |it, item| it.put(item), || Ok(theirs), |it, into| it.get(into))
        }
        // A channel's ring is sized in bytes. A topic's holds an exact number of items.
        THREAD_RING | PROCESS_RING => {
            let options = subject::options(&job.subject);
            round.run(
                || Ok(Publisher::open(format!("shm://buffer?{options}"))?),
                |publisher, item| Ok(publisher.send(item)?),
                move || Ok(Subscriber::open(format!("shm://buffer?overflow=block&depth={slots}"))?),
                |subscriber, into| copy_out(&subscriber.recv()?, into),
            )
        }
        other => bail!("there is no buffer {other:?}"),
    }
}

struct Round<'a> {
    job: &'a Job,
    /// What the producer puts in, and where the consumer copies it to.
    item: Payload,
    into: Payload,
    /// Whether the consumer is a process, and not a thread.
    forks: bool,
    /// When set-up began.
    start: u64,
}

impl Round<'_> {
    /// Set-up lasts until both sides are open, and the transfer until the last item is out.
    fn run<P, C>(
        self,
        open_producer: impl FnOnce() -> Result<P>,
        put: impl Fn(&mut P, &[u8]) -> Result<()>,
        open_consumer: impl FnOnce() -> Result<C> + Send + 'static,
        get: impl Fn(&mut C, &mut [u8]) -> Result<()> + Send + 'static,
    ) -> Result<Sample> {
        let Self { job, mut item, mut into, forks, start } = self;
        let (mut ready_reader, mut ready_writer) = std::io::pipe()?;
        let (count, cpu) = (job.number("count"), job.cpus[1]);
        let consume = move || {
            let mut consumer = open_consumer()?;
            let meter = Meter::thread();
            ready_writer.write_all(&[0])?;
            for _ in 0..count {
                get(&mut consumer, into.bytes_mut())?;
                into.expect()?;
                into.advance(false);
            }
            let usage = meter.stop();
            into.verify().map(|()| usage)
        };
        let follower =
            if forks { Follower::fork(cpu, consume) } else { Follower::thread(cpu, consume) }?;
        ready_reader.read_exact(&mut [0])?;
        let mut producer = open_producer()?;
        let setup = (now() - start) as f64;
        let meter = Meter::thread();
        for _ in 0..count {
            put(&mut producer, item.mark(false))?;
            item.advance(false);
        }
        let (usage, consumer_usage) = (meter.stop(), follower.report()?);
        let transfer = (consumer_usage.end - usage.start) as f64;
        let sample = Usage::sample(transfer / count as f64, count, [usage, consumer_usage]);
        Ok(sample
            .with("setup_ns", setup)
            .with("transfer_ns", transfer)
            .with("total_ns", setup + transfer))
    }
}
