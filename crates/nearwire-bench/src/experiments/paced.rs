//! A fixed send rate. Latency counts from when a message was due, so a subject that falls behind
//! pays for every message that waited.

use std::time::Duration;

use anyhow::Result;
use nearwire_wire::units::{format_count, format_size};

use super::Experiment;
use crate::job::{Job, Sample};
use crate::latency::Recorder;
use crate::plan::Plan;
use crate::report::{Axis, Report, advice, column};
use crate::results::Group;
use crate::subject::Subject;
use crate::table;
use crate::worker::{Exchange, Meter, Partner, Port, Usage, now, over_own_port};

pub const PACED: Experiment = Experiment {
    name: "paced",
    summary: "Messages of 64 B (--sizes) at 1,000 to 1,000,000 a second (--rates), with latency counted from when each was due.",
    by_default: false,
    group_time: Duration::from_secs(15),
    timeout: Duration::from_secs(60),
    plan,
    title: |job| {
        format!("{} messages a second, {}", format_count(job.number("rate")), format_size(job.size))
    },
    work: over_own_port,
    explain,
};

fn plan(plan: &mut Plan<'_>) {
    let subjects = plan
        .choose([Subject::schemes(), vec![Subject::named("shm?wait=spin")], plan.peers()].concat());
    for size in plan.stamped_sizes([64]) {
        for rate in plan.numbers("rates", [1000, 10_000, 100_000, 1_000_000]) {
            // A slow rate needs longer to have a tail at all.
            let duration = Duration::from_millis(if rate < 10_000 { 120 } else { 20 });
            plan.add(plan.job("", size, duration).with("rate", rate), &subjects);
        }
    }
}

pub fn measure<P: Port>(job: &Job) -> Result<Sample> {
    let (port, partner) = Partner::over(job, |port: P| {
        let (mut exchange, mut times) =
            (Exchange::follow(job, port, false)?.with_stamps(), Recorder::default());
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
    let mut exchange = Exchange::lead(job, port, false)?.with_stamps();
    exchange.warm_up(Duration::ZERO)?;
    // A wait that adapts has to learn this rate first.
    pace(job, job.duration / 4, &mut exchange)?;
    let meter = Meter::process();
    let sent = pace(job, job.duration, &mut exchange)?;
    let usage = meter.stop();
    exchange.dismiss()?;
    let (theirs, latency) = partner.report()?;
    let (received, median) = (latency.count(), latency.quantile(0.5).unwrap_or(f64::MAX));
    let sample = Usage::sample(median, received, [usage, theirs]).with_latency(latency);
    Ok(sample
        .with("lost", (sent - received) as f64)
        .with("received_per_second", received as f64 * 1e9 / usage.elapsed()))
}

fn pace<P: Port>(job: &Job, duration: Duration, exchange: &mut Exchange<P>) -> Result<u64> {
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

fn explain(groups: &[&Group], report: &mut Report) {
    report.text(
        "Every time is one way, from when a message was due until it was received, and subjects are compared by the median. The sender busy-waits for each due time, so only the receiver's CPU time is shown. A subject that cannot keep up shows it in got/s.",
    );
    let own = [
        column("got/s", |series| series.median("received_per_second").map(table::count)),
        column("CPU/msg", |series| series.per_message("receiver_cpu_total_ns").map(table::time)),
    ];
    let columns = [&column::PERCENTILES[..], &own].concat();
    for alike in groups.chunk_by(|a, b| a.job().size == b.job().size) {
        for group in alike {
            report.group(group, &columns, true);
            report.distribution(group, "latency", |_| true);
        }
        let title = format!("Median latency by rate, {}", format_size(alike[0].job().size));
        report.curves(
            &title,
            alike,
            [&Axis::counts("messages/s"), &Axis::times("latency")],
            |series| Some((series.job.number("rate") as f64, series.figures("ns"))),
        );
    }
    if let [slowest, ..] = groups {
        let work = format!("{} messages a second", format_count(slowest.job().number("rate")));
        advice::fastest(report, slowest, &work, |ns| {
            format!("a median latency of {}", table::time(ns))
        });
    }
}
