//! The table that ranks the subjects of one group, and its usual columns.

use itertools::{Itertools, chain};
use nearwire_wire::units::counted;

use super::table::{Table, or_dash};
use crate::results::run::{Group, Series};
use crate::results::stats;
use crate::table;

/// A title, and how to fill a subject's cell.
#[derive(Clone, Copy)]
pub struct Column(pub &'static str, pub fn(&Series) -> Option<String>);

/// Of the single messages of all rounds together.
pub const PERCENTILES: [Column; 4] = [
    Column("p50", |series| percentile(series, 0.5, "p50_ns")),
    Column("p99", |series| percentile(series, 0.99, "p99_ns")),
    Column("p99.9", |series| percentile(series, 0.999, "p999_ns")),
    Column("max", |series| percentile(series, 1.0, "max_ns")),
];

pub const RESIDENT: Column = Column("resident", |it| it.median("resident").map(table::bytes));

/// The mean time for one message, in the median round.
pub const fn mean(title: &'static str) -> Column {
    Column(title, |series| series.median("ns").map(table::time))
}

pub const fn rate(title: &'static str) -> Column {
    Column(title, |series| series.median("ns").map(table::rate))
}

pub const fn cpu(title: &'static str) -> Column {
    Column(title, |series| series.median("cpu_ns").map(table::time))
}

const COUNTERS_TITLE: &str = "Context switches, CPU migrations and page faults, for 1,000 messages";
const COUNTERS: [Column; 6] = [
    cpu("CPU/msg"),
    Column("switches", |series| per_thousand(series, "switches")),
    Column("migrations", |series| per_thousand(series, "migrations")),
    Column("minor faults", |series| per_thousand(series, "minor_faults")),
    Column("major faults", |series| per_thousand(series, "major_faults")),
    Column("core trip", |series| series.median("core_ns").map(table::time)),
];

const SYSCALLS_TITLE: &str = "System calls for one message, under strace and with counts cut to 5,000; their time includes waiting";
const SYSCALLS: [Column; 5] = [
    Column("calls", |series| calls(series, "").map(|[count, _]| small_count(count))),
    Column("time", |series| calls(series, "").map(|[_, ns]| table::time(ns))),
    Column("futex", |series| calls(series, "futex").map(|[count, _]| small_count(count))),
    Column("futex time", |series| calls(series, "futex").map(|[_, ns]| table::time(ns))),
    Column("most made", |series| {
        let by_count = series.syscalls.as_ref()?.iter().sorted_by(|a, b| b.1[0].total_cmp(&a.1[0]));
        Some(by_count.take(2).map(|(name, _)| name).join(", "))
    }),
];

pub(super) fn percentile_ns(series: &Series, share: f64, figure: &str) -> Option<f64> {
    // A run of format version 1 has no histogram, only each round's percentiles.
    series.latency.quantile(share).or_else(|| series.median(figure))
}

fn percentile(series: &Series, share: f64, figure: &str) -> Option<String> {
    percentile_ns(series, share, figure).map(table::time)
}

fn small_count(count: f64) -> String {
    if count > 0.0 && count < 0.01 { "<0.01".into() } else { table::count(count) }
}

fn per_thousand(series: &Series, name: &str) -> Option<String> {
    series.per_message(name).map(|count| small_count(count * 1000.0))
}

/// The count and time of the system calls whose names start with `prefix`, for one message.
fn calls(series: &Series, prefix: &str) -> Option<[f64; 2]> {
    let chosen = series.syscalls.as_ref()?.iter().filter(|(name, _)| name.starts_with(prefix));
    Some(chosen.fold([0.0; 2], |[count, ns], (_, more)| [count + more[0], ns + more[1]]))
}

/// A row for each subject, fastest first, with further tables for the counters and system calls.
pub fn ranking(group: &Group, columns: &[Column]) -> Table {
    let ranked = group.ranked();
    let tabulate = |title: &str, columns: &[Column]| {
        let header = chain(["", "wait"], columns.iter().map(|Column(title, _)| *title));
        let mut table = Table { left: 2, ..Table::new(title, header) };
        for series in &ranked {
            let cells = columns.iter().map(|Column(_, cell)| or_dash(cell(series)));
            table.push(series.subject.label(), chain([series.subject.wait.clone()], cells));
        }
        table
    };
    let rounds = counted(group.rounds() as u64, "round");
    let about_rounds = chain([&rounds], &group.remark).join("; ");
    let mut table = tabulate(&format!("{} ({about_rounds})", group.title), columns);
    table.rows[0].push("against best".into());
    let best = group.best();
    for (row, series) in table.rows[1..].iter_mut().zip(&ranked) {
        row.extend(best.map(|best| against_best(series, best)));
    }
    table.notes = group.series.iter().filter_map(note).collect();
    table.more.push(Table { is_detail: true, ..tabulate(COUNTERS_TITLE, &COUNTERS) });
    if ranked.iter().any(|series| series.syscalls.is_some()) {
        table.more.push(tabulate(SYSCALLS_TITLE, &SYSCALLS));
    }
    table
}

fn against_best(series: &Series, best: &Series) -> String {
    if std::ptr::eq(series, best) {
        return "best".into();
    }
    let Some(interval) = series.interval_against(best) else {
        let median = stats::median(series.ratios(best, "ns"));
        return or_dash(median.map(|median| format!("{} (unsure)", ratio(median))));
    };
    if interval.high < 0.1 {
        return ratio(interval.median);
    }
    // A narrow interval needs more digits, or its ends would look the same.
    let is_narrow = interval.margin() < 0.01 && interval.high < 10.0;
    let show = |value| if is_narrow { format!("{value:.3}") } else { ratio(value) };
    let middle = if interval.is_tie() { "tie".into() } else { show(interval.median) };
    format!("{middle} ({}-{})", show(interval.low), show(interval.high))
}

fn ratio(ratio: f64) -> String {
    if ratio < 0.1 { format!("1/{:.0}", 1.0 / ratio) } else { table::count(ratio) }
}

/// What a subject's row does not show: that it is missing, or how many messages it lost.
fn note(series: &Series) -> Option<String> {
    let is_lossy = series.subject.has_scheme(|can| !can.reliable);
    let text = match (&series.failure, &series.skipped, series.per_message("lost")) {
        (Some(why), ..) => format!("failed: {why}"),
        (_, Some(why), _) => format!("is left out, because of this machine's limits: {why}"),
        (.., Some(lost)) if lost > 0.0 => {
            format!("lost {} of its messages.", table::percent(lost / (1.0 + lost)))
        }
        (.., Some(_)) if is_lossy => "lost no message.".into(),
        _ => return None,
    };
    Some(format!("{} {text}", series.subject.title()))
}
