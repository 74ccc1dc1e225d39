//! A fixed send rate. Latency counts from when a message was due, so a subject that falls behind
//! pays for every message that waited.

use std::time::Duration;

use anyhow::Result;
use nearwire_wire::units::{format_count, format_size};

use super::experiment::Experiment;
use crate::report::advice::{Cost, MEDIAN, TAIL};
use crate::report::column::{self, Column};
use crate::report::{axis::Axis, section::Section};
use crate::results::job::{Job, Sample};
use crate::results::run::{Group, Series};
use crate::results::{latency::Recorder, subject::Subject};
use crate::runner::{plan::Plan, rounds::Limits};
use crate::table;
use crate::worker::meter::{Meter, Usage, now};
use crate::worker::{connection::Connection, exchange::Exchange, follower::Follower};

pub const PACED: Experiment = Experiment {
    name: "paced",
    summary: "Messages of 64 B (--sizes) at 1,000 to 1,000,000 a second (--rates), with latency counted from when each was due.",
    limits: Limits { group: 15, round: 60 },
    plan,
    explain,
};

fn plan(plan: &mut Plan<'_>) {
    let spinning = vec![Subject::named("shm?wait=spin")];
    let subjects = plan.choose_copying([Subject::schemes(), spinning, plan.peers()].concat());
    for size in plan.stamped_sizes(&[64]) {
        for rate in plan.numbers("rates", &[1000, 10_000, 100_000, 1_000_000]) {
            // A slow rate needs a longer round to send enough messages for its percentiles.
            let millis = if rate < 10_000 { 120 } else { 20 };
            let title = format!("{} messages a second, {}", format_count(rate), format_size(size));
            plan.add(title, plan.job("", size, millis).with("rate", rate), &subjects);
        }
    }
}

pub fn measure<C: Connection>(job: &Job) -> Result<Sample> {
    let (connection, follower) = Follower::connect(job, |connection: C| {
        let mut exchange = Exchange::follow(job, connection, false)?.with_stamps();
        let mut times = Recorder::default();
        exchange.follow_warm_up()?;
        exchange.follow_phase(|_| Ok(()))?;
        let meter = Meter::process();
        exchange.follow_phase(|message| {
            times.record(now().saturating_sub(message.stamp()));
            Ok(())
        })?;
        let usage = meter.stop();
        exchange.leave().map(|()| (usage, times.finish()))
    })?;
    let mut exchange = Exchange::lead(job, connection, false)?.with_stamps();
    exchange.warm_up(Duration::ZERO)?;
    // A wait that adapts has to learn this rate first.
    pace(job, job.duration / 4, &mut exchange)?;
    let meter = Meter::process();
    let sent = pace(job, job.duration, &mut exchange)?;
    let usage = meter.stop();
    exchange.dismiss()?;
    let (follower_usage, latency) = follower.report()?;
    let (received, median) = (latency.count(), latency.quantile(0.5).unwrap_or(f64::MAX));
    let sample = Usage::sample(median, received, [usage, follower_usage]).with_latency(latency);
    let rate = received as f64 * 1e9 / usage.elapsed();
    Ok(sample.with("lost", (sent - received) as f64).with("received_per_second", rate))
}

/// Sends one phase at the job's rate, and gives the number of messages.
fn pace<C: Connection>(job: &Job, duration: Duration, exchange: &mut Exchange<C>) -> Result<u64> {
    let interval = 1e9 / job.number("rate") as f64;
    let (start, count) = (now(), (duration.as_nanos() as f64 / interval).ceil().max(1.0) as u64);
    for number in 1..=count {
        let due = start + (number as f64 * interval) as u64;
        while now() < due {
            if job.cpus[0] == job.cpus[1] {
                std::thread::yield_now();
            }
        }
        exchange.payload.set_stamp(due);
        if number < count { exchange.send(&mut || ()) } else { exchange.finish(|| ()) }?;
    }
    Ok(count)
}

fn receiver_cpu(series: &Series) -> Option<f64> {
    series.per_message("receiver_cpu_total_ns")
}

const CPU: Cost = Cost {
    column: Column("CPU/msg", |series| receiver_cpu(series).map(table::time)),
    value: receiver_cpu,
    aim: "less CPU time",
};

fn explain(groups: &[&Group], section: &mut Section) {
    section.introduction = Some("Every time is one way, from when a message was due until it was received, and subjects are compared by the median. The sender busy-waits for each due time, so only the receiver's CPU time is shown. A subject that cannot keep up shows it in got/s.".into());
    let own_columns = [
        Column("got/s", |series| series.median("received_per_second").map(table::count)),
        CPU.column,
    ];
    section.rank(groups, &[&column::PERCENTILES[..], &own_columns].concat());
    let latency = Axis::times("latency");
    for groups in groups.chunk_by(|a, b| a.job().size == b.job().size) {
        groups.iter().for_each(|group| section.plot_distribution(group, latency, |_| true));
        let title = format!("Median latency by rate, {}", format_size(groups[0].job().size));
        let point = |series: &Series| Some((series.job.number("rate"), series.figures("ns")));
        section.plot_curves(&title, groups, [Axis::counts("messages/s"), latency], point);
    }
    let work = format!("{} messages a second", format_count(groups[0].job().number("rate")));
    section.advise_fastest(groups[0], &work, MEDIAN, &[TAIL, CPU]);
}
