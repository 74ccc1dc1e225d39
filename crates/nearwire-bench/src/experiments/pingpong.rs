//! Round trips: each message is answered before the next is sent.

use std::time::Duration;

use anyhow::Result;
use nearwire_wire::units::format_size;

use super::Experiment;
use crate::job::{Job, Sample};
use crate::latency::Recorder;
use crate::plan::Plan;
use crate::report::{Axis, Report, advice, column};
use crate::results::{Group, Series};
use crate::subject::{FLOORS, Subject, UNTOUCHED};
use crate::table;
use crate::worker::{Exchange, Meter, Partner, Port, Usage, now, over_own_port};

pub const PINGPONG: Experiment = Experiment {
    name: "pingpong",
    summary: "Round trips of 4 B to 16 MiB (--sizes): copied and loaned; spinning, sleeping and auto; beside bare busy-waits.",
    by_default: true,
    group_time: Duration::from_secs(22),
    timeout: Duration::from_secs(30),
    plan,
    title: |job| format!("Round trip, {}", format_size(job.size)),
    work: over_own_port,
    explain,
};

fn plan(plan: &mut Plan<'_>) {
    let mut subjects = Subject::schemes();
    let loaned = subjects.iter().filter(|subject| subject.is_of("shm")).map(Subject::loaned);
    let loaned: Vec<_> = loaned.take(if plan.is_short() { 1 } else { usize::MAX }).collect();
    subjects.extend(loaned);
    for subject in subjects.clone() {
        let waits: &[_] =
            if subject.wait == "auto" { &["wait=spin", "wait=sleep"] } else { &["wait=spin"] };
        let shown = !plan.is_short() || subject.name == "shm";
        subjects.extend(waits.iter().filter(|_| shown).map(|wait| subject.with(wait)));
    }
    subjects.extend([FLOORS[0], FLOORS[1], UNTOUCHED].map(Subject::named));
    subjects.extend(plan.peers());
    let subjects = plan.choose(subjects);
    let sizes = if plan.is_short() {
        vec![32, 1032, 1 << 20]
    } else {
        (1..=12).map(|power| 1 << (2 * power)).collect()
    };
    for size in plan.sizes(sizes) {
        plan.add(plan.job("", size, Duration::from_millis(10)), &subjects);
    }
}

pub fn measure<P: Port>(job: &Job) -> Result<Sample> {
    let (port, partner) = Partner::over(job, |port: P| {
        let mut exchange = Exchange::follow(job, port, true)?;
        exchange.follow_warm_up()?;
        let meter = Meter::process();
        exchange.follow_phase(|_| Ok(()))?;
        let usage = meter.stop();
        exchange.follow_phase(|_| Ok(()))?;
        exchange.leave().map(|()| usage)
    })?;
    let mut exchange = Exchange::lead(job, port, true)?;
    let (mut times, mut before) = (Recorder::default(), None);
    let batch = exchange.warm_up(job.duration)?;
    let meter = Meter::process();
    let count = exchange.lead_phase(job.duration, batch, || ())?;
    let usage = meter.stop();
    // From one send to the next is one round trip. The clock is read while the message is on its
    // way, which hides most of its cost.
    exchange.lead_phase(job.duration, batch, || {
        let now = now();
        before.replace(now).into_iter().for_each(|before| times.record(now - before));
    })?;
    exchange.dismiss()?;
    let sample = Usage::sample(usage.elapsed() / count as f64, count, [usage, partner.report()?]);
    Ok(sample.with_latency(times.finish()))
}

fn explain(groups: &[&Group], report: &mut Report) {
    report.text(
        "Every time is there and back, between two pinned processes. Each copies the payload in and out; a loaned one is written and checked in place, and an untouched loan only has its number written. The bare rows have no checks and never sleep. trips/s and the comparison come from the mean.",
    );
    let rate = column::rate("trips/s");
    let columns = [&column::PERCENTILES[..], &[rate, column::cpu("CPU/trip")]].concat();
    groups.iter().for_each(|group| report.group(group, &columns, true));

    let (size, time) = (Axis::sizes(), Axis::times("round trip"));
    type Shown = fn(&Series) -> bool;
    let kinds: [(_, Shown); 4] = [
        ("default waits", |series| {
            !series.subject.curve().contains("wait=")
                && !series.subject.name.contains("loan")
                && !series.subject.name.contains("memory=")
        }),
        ("loans", |series| {
            series.subject.name.contains("loan") && series.subject.wait == "auto"
                || series.subject.name == "shm"
        }),
        ("spinning", |series| {
            series.subject.wait == "spin" && !series.subject.name.contains("loan")
        }),
        ("sleeping", |series| {
            series.subject.wait == "sleep" && !series.subject.name.contains("loan")
        }),
    ];
    for (kind, shown) in kinds {
        let title = format!("Round trip by size, {kind}");
        report.curves(&title, groups, [&size, &time], |series| {
            shown(series).then(|| (series.job.size as f64, series.figures("ns")))
        });
    }
    if let [first, ..] = groups {
        report.distribution(first, "round trip", kinds[0].1);
        advice::fastest(
            report,
            first,
            &format!("round trips of {}", format_size(first.job().size)),
            table::time,
        );
        advice::by_need(report, first, |ns| format!("{} a round trip", table::time(ns)));
        advice::spinning(report, first);
    }
    if let [_, .., last] = groups {
        advice::fastest(
            report,
            last,
            &format!("round trips of {}", format_size(last.job().size)),
            table::time,
        );
        let untouched = last.series.iter().find(|series| series.subject.name == UNTOUCHED);
        if let Some(ns) = untouched.and_then(|series| series.median("ns")) {
            report.advise(format!(
                "Apart from writing and reading it, a loan of that size goes there and back in {}.",
                table::time(ns)
            ));
        }
    }
}
