//! One way, from a sender that sleeps between messages, as a program that reads a sensor does.
//! Latency counts from just before the send, so it leaves out how late the sender's timer was.

use std::time::Duration;

use anyhow::Result;
use nearwire_wire::units::{format_count, format_size};
use rustix::io::retry_on_intr;
use rustix::thread::clock_nanosleep_absolute;
use rustix::time::ClockId;

use super::experiment::Experiment;
use crate::report::advice::{Cost, MEDIAN, TAIL};
use crate::report::column::{self, Column};
use crate::report::{axis::Axis, section::Section};
use crate::results::job::{Job, Sample};
use crate::results::latency::{Latency, Recorder};
use crate::results::run::Group;
use crate::results::subject::{BARE_FUTEX, Subject};
use crate::runner::{plan::Plan, rounds::Limits};
use crate::table;
use crate::worker::meter::{Meter, Usage, now};
use crate::worker::{connection::Connection, exchange::Exchange, follower::Follower};

pub(super) const STEADY: Experiment = Experiment {
    name: "steady",
    summary: "Messages of 64 B (--sizes) from a sender that sleeps between them, 100 and 1,000 a second (--rates), with even gaps and with random ones.",
    limits: Limits { group: 30, round: 60 },
    plan,
    explain,
};

/// The variant whose gaps are drawn from an exponential distribution, with the same mean.
pub const RANDOM_GAPS: &str = "random gaps";
/// The figure that holds the receiver's share of a CPU.
pub const RECEIVER_SHARE: &str = "receiver_cpu_share";

/// The messages that go before those that are measured. A receiver that adapts to a rate learns it
/// from a number of messages, however long they take.
const WARM_UP: u64 = 100;
/// In bytes a second. Above this, a sender may do nothing but copy.
const MOST_TRAFFIC: u64 = 250_000_000;

fn work(job: &Job) -> String {
    let (rate, size) = (format_count(job.number("rate")), format_size(job.size));
    match job.variant.as_str() {
        RANDOM_GAPS => format!("{rate} messages of {size} a second, with random gaps"),
        _ => format!("{rate} messages of {size} a second, with even gaps"),
    }
}

fn plan(plan: &mut Plan<'_>) {
    let mut names = vec!["shm", "shm?wait=sleep", "pipe"];
    if !plan.is_short() {
        names.extend(["shm?wait=spin", "unix", BARE_FUTEX]);
    }
    let subjects = plan.choose_copying(names.into_iter().map(Subject::named).collect());
    let subjects = plan.exclude(&subjects, |subject| {
        subject.has_scheme(|can| !can.reliable).then_some("it may lose messages")
    });
    let is_full = plan.is_alone() && !plan.is_short();
    let variants = if plan.is_short() { vec![""] } else { vec!["", RANDOM_GAPS] };
    for size in plan.stamped_sizes(&[64]) {
        for rate in plan.numbers("rates", if is_full { &[100, 1000] } else { &[1000] }) {
            if let Some(why) = obstacle(size, rate) {
                let what = format!("{} at {} a second", format_size(size), format_count(rate));
                plan.leave_out(&what, why);
                continue;
            }
            // A round has at least 50 messages.
            let millis = (50_000 / rate).max(150);
            for variant in &variants {
                let job = plan.job(variant, size, millis).with("rate", rate);
                plan.add(work(&job), job, &subjects);
            }
        }
    }
}

fn obstacle(size: usize, rate: u64) -> Option<&'static str> {
    if rate < 10 {
        return Some("each round would warm up for more than 10 s");
    }
    (rate.saturating_mul(size as u64) > MOST_TRAFFIC).then_some("it is over 250 MB a second")
}

pub(super) fn measure<C: Connection>(job: &Job) -> Result<Sample> {
    let (connection, follower) = Follower::connect(job, |it: C| receive(job, it))?;
    let mut exchange = Exchange::lead(job, connection, false)?.with_stamps();
    exchange.warm_up(Duration::ZERO)?;
    let count = (job.duration.as_secs_f64() * job.number("rate") as f64).round().max(1.0) as u64;
    // The warm-up and the measurement are one phase, so that nothing breaks the rhythm.
    let mut schedule = Schedule::new(job);
    let mut send = |is_last| {
        schedule.sleep()?;
        exchange.payload.set_stamp(now());
        if is_last { exchange.finish(|| ()) } else { exchange.send(&mut || ()) }
    };
    (0..WARM_UP).try_for_each(|_| send(false))?;
    let meter = Meter::process();
    (1..=count).try_for_each(|number| send(number == count))?;
    let usage = meter.stop();
    exchange.dismiss()?;
    let (receiver, latency) = follower.report()?;
    let median = latency.quantile(0.5).unwrap_or(f64::MAX);
    let sample = Usage::sample(median, count, [usage, receiver]).with_latency(latency);
    Ok(sample.with(RECEIVER_SHARE, receiver.cpu_share()))
}

fn receive<C: Connection>(job: &Job, connection: C) -> Result<(Usage, Latency)> {
    let mut exchange = Exchange::follow(job, connection, false)?.with_stamps();
    let (mut times, mut meter, mut received) = (Recorder::default(), None, 0);
    exchange.follow_warm_up()?;
    exchange.follow_phase(|message| {
        let latency = now().saturating_sub(message.stamp());
        received += 1;
        if received == WARM_UP {
            meter = Some(Meter::process());
        } else if received > WARM_UP {
            times.record(latency);
        }
        Ok(())
    })?;
    let usage = meter.map(Meter::stop).unwrap_or_default();
    exchange.leave().map(|()| (usage, times.finish()))
}

/// When each message is due. Every subject and every round gets the same gaps.
struct Schedule {
    /// By [`now`].
    due: u64,
    mean_gap: f64,
    random: Option<fastrand::Rng>,
}

impl Schedule {
    fn new(job: &Job) -> Self {
        let random = (job.variant == RANDOM_GAPS).then(|| fastrand::Rng::with_seed(1));
        Self { due: now(), mean_gap: 1e9 / job.number("rate") as f64, random }
    }

    fn next_gap(&mut self) -> u64 {
        let factor = self.random.as_mut().map_or(1.0, |random| -(1.0 - random.f64()).ln());
        (self.mean_gap * factor) as u64
    }

    /// Sleeps until the next message is due. One late wake-up does not move the later ones.
    fn sleep(&mut self) -> Result<()> {
        self.due = self.due.saturating_add(self.next_gap());
        let due = Duration::from_nanos(self.due).try_into()?;
        Ok(retry_on_intr(|| clock_nanosleep_absolute(ClockId::Monotonic, &due))?)
    }
}

const RECEIVER_CPU: Cost = Cost {
    column: Column("receiver's CPU", |it| it.median(RECEIVER_SHARE).map(table::percent)),
    value: |it| it.median(RECEIVER_SHARE),
    aim: "less CPU time",
};

fn explain(groups: &[&Group], section: &mut Section) {
    section.introduction = Some("Every time is one way, from just before the send until the message was received, and subjects are compared by the median. The sender sleeps between messages. The receiver's CPU is the share of one CPU that it takes.".into());
    section.rank(groups, &[&column::PERCENTILES[..], &[RECEIVER_CPU.column]].concat());
    for group in groups {
        section.plot_distribution(group, Axis::times("latency"), |_| true);
    }
    for group in groups.iter().filter(|group| group.job().size == groups[0].job().size) {
        section.advise_fastest(group, &work(group.job()), MEDIAN, &[TAIL, RECEIVER_CPU]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gaps(variant: &str) -> Vec<u64> {
        let job = Job { variant: variant.into(), ..Job::default() }.with("rate", 1000);
        let mut schedule = Schedule::new(&job);
        (0..10_000).map(|_| schedule.next_gap()).collect()
    }

    #[test]
    fn random_gaps_are_exponential_repeatable_and_keep_the_rate() {
        assert!(gaps("").iter().all(|&gap| gap == 1_000_000));
        let random = gaps(RANDOM_GAPS);
        assert_eq!(random, gaps(RANDOM_GAPS));
        assert!((970_000..1_030_000).contains(&(random.iter().sum::<u64>() / 10_000)));
        // An exponential distribution has 1/e of its values above its mean.
        assert!((3500..3850).contains(&random.iter().filter(|&&gap| gap > 1_000_000).count()));
    }
}
