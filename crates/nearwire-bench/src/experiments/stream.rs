//! One way, to a child process, as fast as it takes them: without a pause, or in bursts.

use std::time::{Duration, Instant};

use anyhow::Result;
use nearwire_wire::units::{format_count, format_size};

use super::Experiment;
use crate::job::{Job, Sample};
use crate::plan::Plan;
use crate::report::{Axis, Report, advice, column};
use crate::results::Group;
use crate::subject::Subject;
use crate::worker::{Exchange, Meter, Partner, Port, Usage, over_own_port};
use crate::{stats, table};

pub const STREAM: Experiment = Experiment {
    name: "stream",
    summary: "Messages of 16 B to 8 KiB (--sizes) one way to a child; also in bursts of 40,000 bytes, with and without making the channel and the child.",
    by_default: true,
    group_time: Duration::from_secs(6),
    timeout: Duration::from_secs(30),
    plan,
    title: |job| format!("{}, {}", name(&job.variant), format_size(job.size)),
    work: over_own_port,
    explain,
};

const BURST_BYTES: usize = 40_000;
const BURSTS: &str = "bursts";
const COLD: &str = "cold bursts";

fn name(variant: &str) -> String {
    let bytes = format_count(BURST_BYTES as u64);
    match variant {
        BURSTS => format!("Bursts of {bytes} bytes"),
        COLD => format!("Bursts of {bytes} bytes, each with a new channel and child"),
        _ => "Stream".into(),
    }
}

fn plan(plan: &mut Plan<'_>) {
    let subjects = plan.choose([Subject::schemes(), plan.peers()].concat());
    let (sizes, variants): (Vec<_>, &[_]) = match plan.is_short() {
        true => (vec![32, 1032], &[""]),
        false => ((4..=13).map(|power| 1 << power).collect(), &["", BURSTS, COLD]),
    };
    for &variant in variants {
        let forks = |subject: &Subject| {
            subject
                .program
                .as_ref()
                .filter(|_| variant == COLD)
                .map(|_| "it cannot cross a fork, which bursts with a new child need")
        };
        let subjects = plan.able(&subjects, forks);
        for size in plan.sizes(sizes.clone()) {
            plan.add(plan.job(variant, size, Duration::from_millis(10)), &subjects);
        }
    }
}

/// What the follower used, and how many messages reached it.
type Received = (Usage, u64);

pub fn measure<P: Port>(job: &Job) -> Result<Sample> {
    let burst = BURST_BYTES.div_ceil(job.size) as u64;
    let (sent, usage, (theirs, received)) = match job.variant.as_str() {
        COLD => cold::<P>(job, burst)?,
        BURSTS => warm::<P>(job, Some(burst))?,
        _ => warm::<P>(job, None)?,
    };
    let sample = Usage::sample(usage.elapsed() / received as f64, received, [usage, theirs]);
    Ok(sample.with("lost", (sent - received) as f64))
}

fn send_burst<P: Port>(exchange: &mut Exchange<P>, burst: u64) -> Result<u64> {
    (1..burst).try_for_each(|_| exchange.send(&mut || ()))?;
    exchange.finish(|| ()).map(|()| burst)
}

fn warm<P: Port>(job: &Job, burst: Option<u64>) -> Result<(u64, Usage, Received)> {
    let (port, partner) = Partner::over(job, |port: P| {
        let mut exchange = Exchange::follow(job, port, false)?;
        exchange.follow_warm_up()?;
        let meter = Meter::process();
        let mut received = exchange.follow_phase(|_| Ok(()))?;
        while burst.is_some() && !exchange.payload.was_final() {
            received += exchange.follow_phase(|_| Ok(()))?;
        }
        let usage = meter.stop();
        exchange.leave().map(|()| (usage, received))
    })?;
    let mut exchange = Exchange::lead(job, port, false)?;
    let batch = exchange.warm_up(job.duration)?;
    let (meter, start, mut sent) = (Meter::process(), Instant::now(), 0);
    match burst {
        None => sent = exchange.lead_phase(job.duration, batch, || ())?,
        Some(burst) => {
            while !exchange.payload.was_final() {
                if start.elapsed() >= job.duration {
                    exchange.payload.announce_end();
                }
                sent += send_burst(&mut exchange, burst)?;
            }
        }
    }
    let usage = meter.stop();
    exchange.dismiss()?;
    Ok((sent, usage, partner.report()?))
}

/// The children's use is counted with the parent's, which waits for them.
fn cold<P: Port>(job: &Job, burst: u64) -> Result<(u64, Usage, Received)> {
    crate::machine::pin(job.cpus[0])?;
    let once = || {
        let (port, child) = Partner::fork_over(job, |port: P| {
            let mut exchange = Exchange::follow(job, port, false)?;
            let received = exchange.follow_phase(|_| Ok(()))?;
            exchange.leave().map(|()| received)
        })?;
        let mut exchange = Exchange::lead(job, port, false)?;
        send_burst(&mut exchange, burst)?;
        exchange.dismiss()?;
        child.report()
    };
    once()?;
    let (meter, start, mut sent, mut received) = (Meter::process(), Instant::now(), 0, 0);
    while sent == 0 || start.elapsed() < job.duration {
        (sent, received) = (sent + burst, received + once()?);
    }
    let usage = meter.stop();
    Ok((sent, usage, (usage.nothing(), received)))
}

fn explain(groups: &[&Group], report: &mut Report) {
    report.text(
        "Every figure is one way, and counts the messages that arrived. mean and median are the time for one message over the rounds, and spread is the range of their middle half. A burst ends with one answer; a new child is forked.",
    );
    let columns = [
        column::rate("msgs/s"),
        column("bytes/s", |series| {
            Some(table::bytes(series.job.size as f64 * 1e9 / series.median("ns")?))
        }),
        column("mean", |series| stats::mean(&series.figures("ns")).map(table::time)),
        column("median", |series| series.median("ns").map(table::time)),
        column("spread", |series| {
            Some(table::percent(2.0 * stats::spread(series.figures("ns"))?.margin()))
        }),
        column::cpu("CPU/msg"),
    ];
    for alike in groups.chunk_by(|a, b| a.job().variant == b.job().variant) {
        alike.iter().for_each(|group| report.group(group, &columns, true));
        let title = format!("{}: rate by size", name(&alike[0].job().variant));
        report.curves(&title, alike, [&Axis::sizes(), &Axis::counts("messages/s")], |series| {
            Some((series.job.size as f64, series.figures("ns").iter().map(|ns| 1e9 / ns).collect()))
        });
    }
    if let [first, ..] = groups {
        let work = format!("a stream of {} messages", format_size(first.job().size));
        advice::fastest(report, first, &work, |ns| format!("{} a second", table::count(1e9 / ns)));
    }
    if let Some(cold) = groups.iter().rfind(|group| group.job().variant == COLD) {
        let burst = BURST_BYTES.div_ceil(cold.job().size.max(1)) as f64;
        let work = format!("one burst of {} messages to a new child", format_size(cold.job().size));
        advice::fastest(report, cold, &work, |ns| format!("{} in all", table::time(ns * burst)));
    }
}
