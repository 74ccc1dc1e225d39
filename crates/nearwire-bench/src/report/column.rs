//! The table of one group.

use super::Table;
use crate::results::{Group, Series};
use crate::{stats, table};

/// A title, and how to fill a subject's cell.
#[derive(Clone, Copy)]
pub struct Column(&'static str, fn(&Series) -> Option<String>);

pub const fn column(title: &'static str, cell: fn(&Series) -> Option<String>) -> Column {
    Column(title, cell)
}

pub const TIME: Column = Column("time", |series| series.median("ns").map(table::time));

/// Of the single messages of all rounds together.
pub const PERCENTILES: [Column; 4] = [
    Column("p50", |series| percentile(series, 0.5, "p50_ns")),
    Column("p99", |series| percentile(series, 0.99, "p99_ns")),
    Column("p99.9", |series| percentile(series, 0.999, "p999_ns")),
    Column("max", |series| percentile(series, 1.0, "max_ns")),
];

fn percentile(series: &Series, share: f64, figure: &str) -> Option<String> {
    // A run of format version 1 has only each round's figures.
    series.latency.quantile(share).or_else(|| series.median(figure)).map(table::time)
}

pub const fn rate(title: &'static str) -> Column {
    Column(title, |series| Some(table::count(1e9 / series.median("ns")?)))
}

pub const fn cpu(title: &'static str) -> Column {
    Column(title, |series| series.median("cpu_ns").map(table::time))
}

const COUNTERS: [Column; 6] = [
    cpu("CPU/msg"),
    Column("switches", |series| per_thousand(series, "switches")),
    Column("migrations", |series| per_thousand(series, "migrations")),
    Column("minor faults", |series| per_thousand(series, "minor_faults")),
    Column("major faults", |series| per_thousand(series, "major_faults")),
    Column("core trip", |series| series.median("core_ns").map(table::time)),
];

const SYSCALLS: [Column; 5] = [
    Column("calls", |series| calls(series, "").map(|[count, _]| small(count))),
    Column("time", |series| calls(series, "").map(|[_, ns]| table::time(ns))),
    Column("futex", |series| calls(series, "futex").map(|[count, _]| small(count))),
    Column("futex time", |series| calls(series, "futex").map(|[_, ns]| table::time(ns))),
    Column("most made", |series| {
        let mut all: Vec<_> = series.syscalls.as_ref()?.iter().collect();
        all.sort_by(|a, b| b.1[0].total_cmp(&a.1[0]));
        Some(all.iter().take(2).map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", "))
    }),
];

fn small(count: f64) -> String {
    if count > 0.0 && count < 0.01 { "<0.01".into() } else { table::count(count) }
}

fn per_thousand(series: &Series, name: &str) -> Option<String> {
    series.per_message(name).map(|count| small(count * 1000.0))
}

/// The count and time of the system calls whose names start so, for one message.
fn calls(series: &Series, start: &str) -> Option<[f64; 2]> {
    let chosen = series.syscalls.as_ref()?.iter().filter(|(name, _)| name.starts_with(start));
    Some(chosen.fold([0.0; 2], |[count, ns], (_, more)| [count + more[0], ns + more[1]]))
}

pub fn table(group: &Group, columns: &[Column]) -> Table {
    let (ranked, best) = (group.ranked(), group.best());
    let plain = |title: &str, columns: &[Column]| {
        let titles = ["", "wait"].into_iter().chain(columns.iter().map(|column| column.0));
        let row = |series: &&Series| {
            let cells = columns.iter().map(|column| column.1(series).unwrap_or("-".into()));
            [series.subject.label(), series.subject.wait.clone()].into_iter().chain(cells).collect()
        };
        let rows = [titles.map(String::from).collect()]
            .into_iter()
            .chain(ranked.iter().map(row))
            .collect();
        Table { left: 2, ..Table::new(title, rows) }
    };
    let rounds = match group.rounds() {
        1 => "1 round".into(),
        count => format!("{count} rounds"),
    };
    let remark = group.remark.as_ref().map_or(String::new(), |remark| format!("; {remark}"));
    let mut table = plain(&format!("{} ({rounds}{remark})", group.title), columns);
    let verdicts =
        ranked.iter().map(|series| best.map_or(String::new(), |best| verdict(series, best)));
    table
        .rows
        .iter_mut()
        .zip(["against best".into()].into_iter().chain(verdicts))
        .for_each(|(row, cell)| row.push(cell));
    table.notes = group.series.iter().filter_map(note).collect();
    table.more.push(Table {
        prominent: false,
        ..plain("Context switches, CPU migrations and page faults, for 1,000 messages", &COUNTERS)
    });
    if ranked.iter().any(|series| series.syscalls.is_some()) {
        table.more.push(plain(
            "System calls for one message, under strace and with counts cut to 5,000; their time includes waiting",
            &SYSCALLS,
        ));
    }
    table
}

fn verdict(series: &Series, best: &Series) -> String {
    let ratio = |ratio: f64| {
        if ratio < 0.1 { format!("1/{:.0}", 1.0 / ratio) } else { table::count(ratio) }
    };
    match series.interval_against(best) {
        _ if std::ptr::eq(series, best) => "best".into(),
        Some(found) if found.high < 0.1 => ratio(found.median),
        Some(found) => {
            // A narrow interval needs more digits to show at all.
            let bound = |bound| {
                if found.margin() < 0.01 && found.high < 10.0 {
                    format!("{bound:.3}")
                } else {
                    ratio(bound)
                }
            };
            let middle = if found.is_tie() { "tie".into() } else { bound(found.median) };
            format!("{middle} ({}-{})", bound(found.low), bound(found.high))
        }
        None => stats::median(series.against(best))
            .map_or("-".into(), |only| format!("{} (unsure)", ratio(only))),
    }
}

fn note(series: &Series) -> Option<String> {
    let name = series.subject.title();
    match (&series.failure, &series.skipped, series.per_message("lost")) {
        (Some(why), ..) => Some(format!("{name} failed: {why}")),
        (_, Some(why), _) => {
            Some(format!("{name} is left out, because of this machine's limits: {why}"))
        }
        (.., Some(lost)) if lost > 0.0 => {
            Some(format!("{name} lost {} of its messages.", table::percent(lost / (1.0 + lost))))
        }
        (.., Some(_)) if series.subject.can().is_some_and(|can| !can.reliable) => {
            Some(format!("{name} lost no message."))
        }
        _ => None,
    }
}
