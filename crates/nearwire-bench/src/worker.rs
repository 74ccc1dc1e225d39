//! The two processes of a round.
//!
//! A round is a series of phases: meeting, warming up, measuring and, for round trips, timing each one.
//! Every message starts with its number, whose top bit marks the last message of a phase.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::machine::{cpu_time, pin};
use crate::{Experiment, Job, Outcome, Port};

const PAGE: usize = 4096;
const LAST: u32 = 1 << 31;
/// Set in the follower's environment.
const FOLLOWER: &str = "NEARWIRE_BENCH_FOLLOWER";

/// Does one process's share of a job over `P`, and prints the result for the process above it.
pub fn work<P: Port>(job: &Job) -> Result<()> {
    ensure!(job.size >= 4, "a message needs 4 bytes for its number");
    let follows = std::env::var_os(FOLLOWER).is_some();
    pin(job.cpus[usize::from(follows)])?;
    if follows {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let mut side = Side::new(job, P::follow(job)?)?;
        println!("{}", side.follow()?.as_nanos());
        // Some subjects lose the last answer if its sender leaves before it is read.
        side.port.recv(side.buffer)?;
        return Ok(());
    }
    let mut command = job.command()?;
    command.env(FOLLOWER, "1");
    let (port, follower) = P::lead(job, command)?;
    let mut side = Side::new(job, port)?;
    let (mut outcome, count) = side.lead()?;
    side.send(LAST)?;
    let output = follower.wait_with_output()?;
    let follower_cpu: f64 =
        String::from_utf8(output.stdout)?.trim().parse().context("the follower failed")?;
    outcome.cpu_ns += follower_cpu / count as f64;
    drop(side);
    println!("{}", serde_json::to_string(&outcome)?);
    Ok(())
}

/// Whether the sender of `message` waits for an answer next, so that a port must not hold it back.
pub fn is_last(message: &[u8]) -> bool {
    message.first_chunk().is_some_and(|&word| u32::from_ne_bytes(word) & LAST != 0)
}

struct Side<'a, P> {
    job: &'a Job,
    port: P,
    buffer: &'a mut [u8],
    number: u32,
}

impl<'a, P: Port> Side<'a, P> {
    fn new(job: &'a Job, port: P) -> Result<Self> {
        let mut space = Vec::new();
        space.try_reserve_exact(job.size + PAGE).context("no memory for a message")?;
        space.resize(job.size + PAGE, 0);
        // Where the heap happens to put a buffer can change a small round trip by a third.
        let start = space.as_ptr().align_offset(PAGE);
        let buffer = &mut space.leak()[start..][..job.size];
        Ok(Self { job, port, buffer, number: 0 })
    }

    /// Gives the outcome with the leader's CPU time alone, and the messages that were measured.
    fn lead(&mut self) -> Result<(Outcome, u64)> {
        fastrand::Rng::with_seed(1).fill(self.buffer);
        let duration = self.job.duration;
        // The follower may still be starting, and that would eat the warm-up.
        self.lead_phase(Duration::ZERO, 1, || ())?;
        let warm = self.lead_phase(duration / 4, 1, || ())?;
        // About 32 looks at the clock in all, so that they cost nothing.
        let batch = warm / 8 + 1;
        let (start, cpu) = (Instant::now(), cpu_time());
        let count = self.lead_phase(duration, batch, || ())?;
        let each = |total: Duration| total.as_nanos() as f64 / count as f64;
        let (mean_ns, cpu_ns) = (each(start.elapsed()), each(cpu_time() - cpu));
        let mut outcome = Outcome { mean_ns, cpu_ns, ..Outcome::default() };
        if self.job.experiment == Experiment::PingPong {
            let mut times = Histogram::<u64>::new_with_bounds(1, 1 << 40, 3)?;
            let mut before = None;
            // From one send to the next is one round trip. The clock is read while the message is
            // on its way, which hides most of its cost.
            self.lead_phase(duration / 2, batch, || {
                let now = Instant::now();
                if let Some(before) = before.replace(now) {
                    times.saturating_record((now - before).as_nanos() as u64);
                }
            })?;
            outcome.p50_ns = times.value_at_quantile(0.5) as f64;
            outcome.p99_ns = times.value_at_quantile(0.99) as f64;
        }
        Ok((outcome, count))
    }

    /// Sends batches until the time is up, and gives the number of messages.
    #[inline(never)]
    fn lead_phase(
        &mut self,
        duration: Duration,
        batch: u64,
        mut sent: impl FnMut(),
    ) -> Result<u64> {
        let answered = self.job.experiment == Experiment::PingPong;
        let (start, mut count) = (Instant::now(), 1);
        while count == 1 || start.elapsed() < duration {
            for _ in 0..batch {
                self.send(0)?;
                sent();
                if answered {
                    self.recv()?;
                }
                self.number += 1;
            }
            count += batch;
        }
        self.send(LAST)?;
        sent();
        self.recv()?;
        self.number = 0;
        Ok(count)
    }

    /// Gives the CPU time of the measured phase.
    fn follow(&mut self) -> Result<Duration> {
        self.follow_phase()?;
        self.follow_phase()?;
        let cpu = cpu_time();
        self.follow_phase()?;
        let cpu = cpu_time() - cpu;
        if self.job.experiment == Experiment::PingPong {
            self.follow_phase()?;
        }
        let mut expected = vec![0; self.buffer.len()];
        fastrand::Rng::with_seed(1).fill(&mut expected);
        ensure!(!P::COPIES || self.buffer[4..] == expected[4..], "a payload arrived damaged");
        Ok(cpu)
    }

    #[inline(never)]
    fn follow_phase(&mut self) -> Result<()> {
        let answers = self.job.experiment == Experiment::PingPong;
        self.number = 0;
        while !self.recv()? {
            if answers {
                self.port.send(self.buffer)?;
            }
            self.number += 1;
        }
        self.port.send(self.buffer)
    }

    #[inline(always)]
    fn send(&mut self, flag: u32) -> Result<()> {
        self.buffer[..4].copy_from_slice(&(self.number & !LAST | flag).to_ne_bytes());
        self.port.send(self.buffer)
    }

    /// True for the last message of a phase.
    #[inline(always)]
    fn recv(&mut self) -> Result<bool> {
        self.port.recv(self.buffer)?;
        let word = self.buffer.first_chunk().map_or(0, |&word| u32::from_ne_bytes(word));
        ensure!((word ^ self.number) & !LAST == 0, "message {} was lost or repeated", self.number);
        Ok(word & LAST != 0)
    }
}
