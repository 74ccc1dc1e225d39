//! Plain sentences, drawn from the figures and from what each scheme can do.

use nearwire::Capabilities;

use super::Report;
use crate::results::{Group, Series};
use crate::{stats, table};

/// The subjects that a real program could choose and that lose nothing, fastest first.
fn choices(group: &Group) -> Vec<&Series> {
    let usable = |series: &&Series| {
        !series.subject.floor && series.subject.can().is_none_or(|can| can.reliable)
    };
    group.ranked().into_iter().filter(usable).collect()
}

/// What a subject is, whatever its options: its scheme, or else its first word.
fn family(series: &Series) -> &str {
    let name = &series.subject.name;
    series.subject.can().map_or(name.split('?').next().unwrap_or(name), |can| can.name)
}

fn is_tied(series: &Series, best: &Series) -> bool {
    series.interval_against(best).is_some_and(|ratio| ratio.is_tie())
}

/// Names the fastest, who ties with it, and the first that does not. `figure` puts a time in words.
pub fn fastest(report: &mut Report, group: &Group, work: &str, figure: impl Fn(f64) -> String) {
    let choices = choices(group);
    let Some((&fastest, _)) = choices.split_first().filter(|(_, others)| !others.is_empty()) else {
        return;
    };
    // Options that make no sure difference are not worth asking for.
    let plain = choices
        .iter()
        .find(|series| series.subject.name == family(fastest) && is_tied(series, fastest));
    let beaten = |plain: &Series| {
        choices.iter().any(|other| {
            other.interval_against(plain).is_some_and(|ratio| ratio.high < 1.0)
                && family(other) != family(plain)
        })
    };
    let best = plain.copied().filter(|plain| !beaten(plain)).unwrap_or(fastest);
    let Some(ns) = best.median("ns") else { return };
    let (mut tied, mut behind) = (Vec::new(), None);
    for other in choices.iter().filter(|other| family(other) != family(best)) {
        match is_tied(other, best) {
            true if !tied.contains(&family(other)) => tied.push(family(other)),
            false if !tied.contains(&family(other)) => behind = behind.or(Some(other)),
            _ => {}
        }
    }
    let mut sentence = format!("For {work}, {} is fastest at {}", best.subject.name, figure(ns));
    if !tied.is_empty() {
        sentence += &format!(", in a tie with {}", tied.join(", "));
    }
    if let Some((other, ratio)) =
        behind.and_then(|other| Some((other, stats::median(other.against(best))?)))
    {
        sentence +=
            &format!("; {} takes {} times as long", other.subject.name, table::count(ratio));
    }
    let unsure = behind.is_some_and(|other| other.interval_against(best).is_none());
    report.advise(sentence + if unsure { ", in too few rounds to be sure." } else { "." });
}

/// For what a program may need besides speed, the fastest scheme that has it.
pub fn by_need(report: &mut Report, group: &Group, figure: impl Fn(f64) -> String) {
    type Has = fn(Capabilities) -> bool;
    let needs: [(_, Has); 4] = [
        ("tell a peer's crash from its close", |can| can.tells_death),
        ("keep messages while neither side runs", |can| can.persistent),
        ("share one queue among several receivers", |can| can.many_receivers),
        ("reach another machine", |can| can.network),
    ];
    let choices = choices(group);
    for (need, has) in needs {
        let mut able = choices.iter().filter(|series| series.subject.can().is_some_and(has));
        let plain = able.find(|series| series.subject.name == family(series));
        if let Some((series, ns)) = plain.and_then(|series| Some((series, series.median("ns")?))) {
            report.advise(format!("To {need}, use {} ({}).", series.subject.name, figure(ns)));
        }
    }
}

/// What `shm` pays and saves by never spinning.
pub fn spinning(report: &mut Report, group: &Group) {
    let find = |name: &str| group.series.iter().find(|series| series.subject.name == name);
    let Some((auto, sleep)) = find("shm").zip(find("shm?wait=sleep")) else { return };
    let against = |name| {
        stats::median(stats::ratios(&sleep.figures(name), &auto.figures(name))).map(table::count)
    };
    if let Some((time, cpu)) = against("ns").zip(against("cpu_ns")) {
        report.advise(format!("shm spins while it is busy. With ?wait=sleep it never does, and a round trip takes {time} times as long and {cpu} times the CPU time."));
    }
}
