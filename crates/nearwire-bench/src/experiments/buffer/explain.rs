//! What the grid of slots and items shows. A *row* of it is the groups with one number of items.

use itertools::{Itertools, chain};
use nearwire_wire::units::{format_count, format_size};

use super::round::{PROCESS_SEMAPHORES, THREAD_MUTEX, THREAD_SEMAPHORES};
use crate::report::column::{self, Column};
use crate::report::table::{Table, or_dash};
use crate::report::{axis::Axis, heat_map::HeatMap, section::Section};
use crate::results::run::{Group, Series};
use crate::results::stats;
use crate::table;

const COLUMNS: [Column; 4] = [
    Column("set-up", |series| series.median("setup_ns").map(table::time)),
    Column("transfer", |series| series.median("transfer_ns").map(table::time)),
    column::rate("items/s"),
    column::cpu("CPU/item"),
];

pub fn explain(groups: &[&Group], section: &mut Section) {
    section.introduction = Some("Every figure is one way. Set-up makes the buffer and the consumer; the transfer runs from the first item in to the last one out, with no warm-up. The baselines sleep. The ring spins while that pays; it is a topic's, which holds an exact number of items. Between threads, its set-up includes registering for membarrier, which a process does once.".into());
    let is_detail = groups.len() > 4;
    for groups in groups.chunk_by(|a, b| a.job().size == b.job().size) {
        let size = format_size(groups[0].job().size);
        let rows = groups.chunk_by(|a, b| items(a) == items(b)).collect_vec();
        // The rows with the most items are the most exact, but they have the fewest rounds, and
        // after Ctrl-C only some of the slots.
        let complete = || rows.iter().rev().filter(|row| row.len() == rows[0].len());
        let longest = complete().next().unwrap_or(&rows[0]);
        let repeated = complete().find(|row| row.iter().all(|group| group.rounds() >= 3));
        rates(longest, &size, section);
        best_slots(repeated.unwrap_or(longest), &size, section);
        savings(&rows, THREAD_MUTEX, &size, section);
        savings(&rows, THREAD_SEMAPHORES, &size, section);
        let ranking = |group: &&Group| Table { is_detail, ..column::ranking(group, &COLUMNS) };
        section.tables.extend(groups.iter().map(ranking));
    }
}

fn slots(group: &Group) -> String {
    format_count(group.job().number("slots"))
}

fn items(group: &Group) -> String {
    format_count(group.job().number("count"))
}

/// A table and a plot of each subject's rate by slots.
fn rates(row: &[&Group], size: &str, section: &mut Section) {
    let title = format!("Items a second by slots, {} items of {size}", items(row[0]));
    let shorten =
        |it: String| it.replace("semaphores", "sem.").replace("process ring?memory=", "ring, ");
    let names = row[0].series.iter().map(|series| shorten(series.subject.label()));
    let mut table = Table::new(&title, chain!(["slots".into()], names, ["rounds".into()]));
    for group in row {
        let rates = group.series.iter().map(|series| or_dash(series.median("ns").map(table::rate)));
        table.push(slots(group), chain(rates, [group.rounds().to_string()]));
    }
    section.tables.push(table);
    let axes = [Axis::counts("slots"), Axis::counts("items/s")];
    section.plot_curves(&title, row, axes, |it| Some((it.job.number("slots"), it.rates())));
}

/// A table of each subject's best number of slots, and advice that names the best of all.
fn best_slots(row: &[&Group], size: &str, section: &mut Section) {
    let (items, rounds) = (items(row[0]), row.iter().map(|it| it.rounds()).min().unwrap_or(0));
    let title = format!(
        "The best number of slots for {items} items of {size}, from {rounds} or more rounds each"
    );
    let mut table = Table::new(&title, ["", "best slots", "items/s", "within 10% from", "set-up"]);
    let mut winners = Vec::new();
    for Series { subject, .. } in &row[0].series {
        let all = row.iter().flat_map(|group| &group.series).filter(|it| it.subject == *subject);
        let times = all.clone().filter_map(|it| Some((it.median("ns")?, it.job.number("slots"))));
        let Some((ns, best)) = times.clone().min_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
        let enough = times.filter(|&(other, _)| other <= ns * 1.1).map(|(_, slots)| slots).min();
        let setup = stats::median(all.flat_map(|series| series.figures("setup_ns")));
        let (best, enough) = (format_count(best), format_count(enough.unwrap_or(best)));
        let cells = [best.clone(), table::rate(ns), enough, or_dash(setup.map(table::time))];
        table.push(subject.label(), cells);
        winners.push((ns, best, subject.label()));
    }
    section.tables.push(table);
    let fastest = winners.iter().min_by(|a, b| a.0.total_cmp(&b.0));
    if let Some((ns, slots, name)) = fastest.filter(|_| rounds >= 3) {
        section.advice.push(format!("The fastest bounded buffer of {size} items was {name} with {slots} slots, at {} items a second.", table::rate(*ns)));
    }
}

/// A heat map of the time that the subject `threads` saves against processes, and a table of where
/// it overtakes them.
fn savings(rows: &[&[&Group]], threads: &str, size: &str, section: &mut Section) {
    let ratios = |group: &Group| group.ratios([threads, PROCESS_SEMAPHORES], "total_ns");
    if rows.iter().flat_map(|row| *row).all(|group| ratios(group).is_empty()) {
        return;
    }
    let cell = |group: &&Group| {
        let is_sure = stats::verdict(&ratios(group)).is_some_and(|ratio| !ratio.is_tie());
        stats::median(ratios(group)).map(|ratio| (1.0 - ratio, is_sure))
    };
    let map = HeatMap {
        x: ("slots", rows[0].iter().map(|group| slots(group)).collect()),
        y: ("items", rows.iter().map(|row| items(row[0])).collect()),
        cells: rows.iter().map(|row| row.iter().map(cell).collect()).collect(),
    };
    let title = format!("Slot counts at which {threads} is ahead, set-up included");
    let header = ["items", "threads overtake processes", "ahead", "tied", "behind", "unknown"];
    let mut table = Table::new(&title, header);
    for (row, cells) in rows.iter().zip(&map.cells) {
        let sure_cells = cells.iter().map(|cell| cell.filter(|&(_, is_sure)| is_sure));
        let is_ahead = sure_cells.map(|cell| cell.map(|(saved, _)| saved > 0.0)).collect_vec();
        let verdict = match overtaking(&is_ahead) {
            Some(0) => "from the start".into(),
            Some(index) => format!("at {} slots", slots(row[index])),
            None if row.iter().all(|group| group.rounds() < 2) => "unknown with one round".into(),
            None => "no".into(),
        };
        let count = |wanted| is_ahead.iter().filter(|&&found| found == wanted).count();
        let unknown = row.iter().filter(|group| stats::verdict(&ratios(group)).is_none()).count();
        let counts = [count(Some(true)), count(None) - unknown, count(Some(false)), unknown];
        table.push(items(row[0]), chain([verdict], counts.map(|count| count.to_string())));
    }
    let title = format!("Time that {threads} saves against {PROCESS_SEMAPHORES}, {size}");
    section.plot_heat_map(title, map);
    section.tables.push(table);
}

/// The first place where threads are ahead, and after which they are never behind. `None` in
/// `ahead` is a tie.
fn overtaking(ahead: &[Option<bool>]) -> Option<usize> {
    let after = ahead.iter().rposition(|&sign| sign == Some(false)).map_or(0, |behind| behind + 1);
    (after..ahead.len()).find(|&index| ahead[index] == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_overtake_only_where_they_stay_ahead() {
        let (ahead, tie, behind) = (Some(true), None, Some(false));
        assert_eq!(overtaking(&[ahead, behind, tie, ahead, tie]), Some(3));
        assert_eq!(overtaking(&[ahead, tie]), Some(0));
        assert_eq!([&[ahead, behind][..], &[tie, tie], &[]].map(overtaking), [None; 3]);
    }
}
