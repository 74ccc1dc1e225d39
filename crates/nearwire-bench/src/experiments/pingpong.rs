//! Round trips: each message is answered before the next is sent.

use anyhow::Result;
use itertools::Itertools;
use nearwire_wire::units::format_size;

use super::experiment::Experiment;
use crate::report::advice::{Cost, Speed, TAIL};
use crate::report::column::{self, Column};
use crate::report::{axis::Axis, section::Section};
use crate::results::job::{Job, Sample};
use crate::results::latency::Recorder;
use crate::results::run::{Group, Series};
use crate::results::subject::{BARE_FILE, BARE_MEMORY, LOANED, Subject, UNTOUCHED};
use crate::runner::{plan::Plan, rounds::Limits};
use crate::worker::meter::{Meter, Usage, now};
use crate::worker::{connection::Connection, exchange::Exchange, follower::Follower};

pub const PINGPONG: Experiment = Experiment {
    name: "pingpong",
    summary: "Round trips of 4 B to 16 MiB (--sizes): copied and loaned; spinning, sleeping and auto; beside bare busy-waits.",
    limits: Limits { group: 22, round: 30 },
    plan,
    explain,
};

fn plan(plan: &mut Plan<'_>) {
    // The short form has loans and other ways of waiting only for plain `shm`.
    let is_varied = |subject: &&Subject| !plan.is_short() || subject.name == "shm";
    let mut subjects = Subject::schemes();
    let shm = subjects.iter().filter(is_varied).filter(|subject| subject.kind() == "shm");
    let loaned = shm.map(|subject| Subject::named(&format!("{LOANED}{}", subject.name)));
    subjects.extend(loaned.collect_vec());
    for subject in subjects.clone().iter().filter(is_varied) {
        subjects.push(subject.with("wait=spin"));
        subjects.extend((subject.wait == "auto").then(|| subject.with("wait=sleep")));
    }
    subjects.extend([BARE_MEMORY, BARE_FILE, UNTOUCHED].map(Subject::named));
    let subjects = plan.choose([subjects, plan.peers()].concat());
    let all_sizes = (1..=12).map(|power| 4usize.pow(power)).collect_vec();
    for size in plan.sizes(if plan.is_short() { &[32, 1032, 1 << 20] } else { &all_sizes }) {
        plan.add(format!("Round trip, {}", format_size(size)), plan.job("", size, 10), &subjects);
    }
}

/// After the warm-up, one phase gives the mean, and another times single round trips.
pub fn measure<C: Connection>(job: &Job) -> Result<Sample> {
    let (connection, follower) = Follower::connect(job, |connection: C| {
        let mut exchange = Exchange::follow(job, connection, true)?;
        exchange.follow_warm_up()?;
        let meter = Meter::process();
        exchange.follow_phase(|_| Ok(()))?;
        let usage = meter.stop();
        exchange.follow_phase(|_| Ok(()))?;
        exchange.leave().map(|()| usage)
    })?;
    let mut exchange = Exchange::lead(job, connection, true)?;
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
    let sample = Usage::sample(usage.elapsed() / count as f64, count, [usage, follower.report()?]);
    Ok(sample.with_latency(times.finish()))
}

fn is_loan(series: &Series) -> bool {
    series.subject.name.contains("loan")
}

fn has_defaults(series: &Series) -> bool {
    !is_loan(series) && !["wait=", "memory="].iter().any(|it| series.subject.name.contains(it))
}

pub const MEAN: Speed = Speed(column::mean("mean"), "a mean of {}");
const CPU: Cost = Cost::cpu("CPU/trip");
pub const COSTS: [Cost; 2] = [TAIL, CPU];
pub const COLUMNS: [Column; 6] = {
    let [p50, p99, p999, max] = column::PERCENTILES;
    [MEAN.0, p50, p99, p999, max, CPU.column]
};

fn explain(groups: &[&Group], section: &mut Section) {
    section.introduction = Some("Every time is there and back, between two pinned processes. Each copies the payload in and out; a loaned one is written and checked in place, and an untouched loan only has its number written. The bare rows have no checks and never sleep. Subjects are compared by the mean.".into());
    section.rank(groups, &COLUMNS);

    let time = Axis::times("round trip");
    let mut plot = |kind: &str, is_shown: fn(&Series) -> bool| {
        let point = |it: &Series| is_shown(it).then(|| (it.job.size as u64, it.figures("ns")));
        let title = format!("Round trip by size, {kind}");
        section.plot_curves(&title, groups, [Axis::sizes(), time], point);
    };
    plot("default waits", has_defaults);
    plot("loans", |it| (is_loan(it) && it.subject.wait == "auto") || it.subject.name == "shm");
    plot("spinning", |it| !is_loan(it) && it.subject.wait == "spin");
    plot("sleeping", |it| !is_loan(it) && it.subject.wait == "sleep");
    let smallest = groups[0];
    section.plot_distribution(smallest, time, has_defaults);

    let work = |group: &Group| format!("round trips of {}", format_size(group.job().size));
    section.advise_fastest(smallest, &work(smallest), MEAN, &COSTS);
    section.advise_by_need(smallest, Speed(MEAN.0, "{} a round trip"));
    if let Some(sleeping) = smallest.find("shm?wait=sleep")
        && let Some((time, cpu)) = MEAN.of(sleeping).zip(CPU.of(sleeping))
    {
        section.advice.push(format!("shm spins while it is busy. With ?wait=sleep it never does, and a round trip takes {time} ({cpu})."));
    }
    if let [_, .., largest] = groups {
        section.advise_fastest(largest, &work(largest), MEAN, &COSTS);
        if let Some(time) = largest.find(UNTOUCHED).and_then(|it| MEAN.of(it)) {
            section.advice.push(format!("Apart from writing and reading it, a loan of that size goes there and back in {time}."));
        }
    }
}
