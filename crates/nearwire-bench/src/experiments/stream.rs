//! One way, to a child process, as fast as it takes them: without a pause, or in bursts.

use std::time::Instant;

use anyhow::Result;
use itertools::Itertools;
use nearwire_wire::units::format_size;

use super::experiment::Experiment;
use crate::machine::cpus;
use crate::report::advice::{Cost, Speed};
use crate::report::column::{self, Column};
use crate::report::{axis::Axis, section::Section};
use crate::results::job::{Job, Sample};
use crate::results::{run::Group, stats, subject::Subject};
use crate::runner::{plan::Plan, rounds::Limits};
use crate::table;
use crate::worker::meter::{Meter, Usage};
use crate::worker::{connection::Connection, exchange::Exchange, follower::Follower};

pub const STREAM: Experiment = Experiment {
    name: "stream",
    summary: "Messages of 16 B to 8 KiB (--sizes) one way to a child; also in bursts of 40,000 bytes, with and without making the channel and the child.",
    limits: Limits { group: 6, round: 30 },
    plan,
    explain,
};

const BURSTS: &str = "bursts";
const COLD_BURSTS: &str = "cold bursts";

/// The number of messages in a burst.
fn burst_len(job: &Job) -> u64 {
    40_000u64.div_ceil(job.size.max(1) as u64)
}

fn title(variant: &str) -> &str {
    match variant {
        BURSTS => "Bursts of 40,000 bytes",
        COLD_BURSTS => "Bursts of 40,000 bytes, each with a new channel and child",
        _ => "Stream",
    }
}

fn plan(plan: &mut Plan<'_>) {
    let subjects = plan.choose([Subject::schemes(), plan.peers()].concat());
    let all_sizes = (4..=13).map(|power| 1 << power).collect_vec();
    let sizes = plan.sizes(if plan.is_short() { &[32, 1032] } else { &all_sizes });
    for variant in if plan.is_short() { vec![""] } else { vec!["", BURSTS, COLD_BURSTS] } {
        let subjects = plan.exclude(&subjects, |subject| {
            let cannot_fork = variant == COLD_BURSTS && subject.program.is_some();
            cannot_fork.then_some("it cannot cross a fork, which bursts with a new child need")
        });
        for &size in &sizes {
            let title = format!("{}, {}", title(variant), format_size(size));
            plan.add(title, plan.job(variant, size, 10), &subjects);
        }
    }
}

pub fn measure<C: Connection>(job: &Job) -> Result<Sample> {
    if job.variant == COLD_BURSTS {
        return measure_cold_bursts::<C>(job);
    }
    let in_bursts = job.variant == BURSTS;
    let (connection, follower) = Follower::connect(job, |connection: C| {
        let mut exchange = Exchange::follow(job, connection, false)?;
        exchange.follow_warm_up()?;
        let meter = Meter::process();
        let mut received = exchange.follow_phase(|_| Ok(()))?;
        while in_bursts && !exchange.payload.was_final() {
            received += exchange.follow_phase(|_| Ok(()))?;
        }
        let usage = meter.stop();
        exchange.leave().map(|()| (usage, received))
    })?;
    let mut exchange = Exchange::lead(job, connection, false)?;
    let batch = exchange.warm_up(job.duration)?;
    let (meter, start) = (Meter::process(), Instant::now());
    let mut sent = if in_bursts { 0 } else { exchange.lead_phase(job.duration, batch, || ())? };
    while in_bursts && !exchange.payload.was_final() {
        if start.elapsed() >= job.duration {
            exchange.payload.announce_end();
        }
        sent += send_burst(&mut exchange, burst_len(job))?;
    }
    let usage = meter.stop();
    exchange.dismiss()?;
    let (follower_usage, received) = follower.report()?;
    Ok(sample(sent, received, [usage, follower_usage]))
}

/// What the children use is counted with the parent's use, because it waits for them.
fn measure_cold_bursts<C: Connection>(job: &Job) -> Result<Sample> {
    cpus::pin(job.cpus[0])?;
    let burst_to_new_child = || {
        let (connection, child) = Follower::connect_forked(job, |connection: C| {
            let mut exchange = Exchange::follow(job, connection, false)?;
            let received = exchange.follow_phase(|_| Ok(()))?;
            exchange.leave().map(|()| received)
        })?;
        let mut exchange = Exchange::lead(job, connection, false)?;
        send_burst(&mut exchange, burst_len(job))?;
        exchange.dismiss()?;
        child.report()
    };
    burst_to_new_child()?;
    let (meter, start) = (Meter::process(), Instant::now());
    let (mut sent, mut received) = (0, 0);
    while sent == 0 || start.elapsed() < job.duration {
        sent += burst_len(job);
        received += burst_to_new_child()?;
    }
    Ok(sample(sent, received, [meter.stop(), Usage::default()]))
}

fn send_burst<C: Connection>(exchange: &mut Exchange<C>, len: u64) -> Result<u64> {
    (1..len).try_for_each(|_| exchange.send(&mut || ()))?;
    exchange.finish(|| ()).map(|()| len)
}

fn sample(sent: u64, received: u64, sides: [Usage; 2]) -> Sample {
    let ns = sides[0].elapsed() / received as f64;
    Usage::sample(ns, received, sides).with("lost", (sent - received) as f64)
}

const RATE: Speed = Speed(column::rate("msgs/s"), "{} messages a second");
const CPU: Cost = Cost::cpu("CPU/msg");
const COLUMNS: [Column; 6] = [
    RATE.0,
    Column("bytes/s", |it| Some(table::bytes(it.job.size as f64 * 1e9 / it.median("ns")?))),
    Column("mean", |it| stats::mean(&it.figures("ns")).map(table::time)),
    Column("median", |it| it.median("ns").map(table::time)),
    Column("spread", |it| Some(table::percent(2.0 * stats::spread(it.figures("ns"))?.margin()))),
    CPU.column,
];

fn explain(groups: &[&Group], section: &mut Section) {
    section.introduction = Some("Every figure is one way, and counts the messages that arrived. mean and median are the time for one message over the rounds, and spread is the range of their middle half. A burst ends with one answer; a new child is forked.".into());
    section.rank(groups, &COLUMNS);
    for groups in groups.chunk_by(|a, b| a.job().variant == b.job().variant) {
        let title = format!("{}: rate by size", title(&groups[0].job().variant));
        let axes = [Axis::sizes(), Axis::counts("messages/s")];
        section.plot_curves(&title, groups, axes, |it| Some((it.job.size as u64, it.rates())));
    }
    let work = format!("a stream of {} messages", format_size(groups[0].job().size));
    section.advise_fastest(groups[0], &work, RATE, &[CPU]);
    if let Some(cold) = groups.iter().rfind(|group| group.job().variant == COLD_BURSTS) {
        let work = format!("one burst of {} messages to a new child", format_size(cold.job().size));
        section.advise_fastest(cold, &work, RATE, &[CPU]);
    }
}
