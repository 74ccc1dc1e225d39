//! What the grid of slots and items shows.

use nearwire_wire::units::{format_count, format_size};

use super::{MUTEX, PROCESSES, SEMAPHORES};
use crate::report::{Axis, Heat, Report, Table, column};
use crate::results::{Group, Series};
use crate::{stats, table};

pub fn explain(groups: &[&Group], report: &mut Report) {
    report.text(
        "Every figure is one way. Set-up makes the buffer and the consumer; the transfer runs from the first item in to the last one out, with no warm-up. The baselines sleep. The ring spins while that pays; it is a topic's, which holds an exact number of items. Between threads, its set-up includes registering for membarrier, which a process does once.",
    );
    let columns = [
        column("set-up", |series| series.median("setup_ns").map(table::time)),
        column("transfer", |series| series.median("transfer_ns").map(table::time)),
        column::rate("items/s"),
        column::cpu("CPU/item"),
    ];
    for of_size in groups.chunk_by(|a, b| a.job().size == b.job().size) {
        let size = format_size(of_size[0].job().size);
        let rows: Vec<_> =
            of_size.chunk_by(|a, b| a.job().number("count") == b.job().number("count")).collect();
        // The longest transfers have the fewest rounds, and after Ctrl-C only some of the slots.
        let whole = || rows.iter().rev().filter(|row| row.len() == rows[0].len());
        let longest = whole().next().unwrap_or(&rows[0]);
        rates(longest, &size, report);
        best_slots(
            whole().find(|row| row.iter().all(|group| group.rounds() >= 3)).unwrap_or(longest),
            &size,
            report,
        );
        for threads in [MUTEX, SEMAPHORES] {
            savings(&rows, threads, &size, report);
        }
        of_size.iter().for_each(|group| report.group(group, &columns, groups.len() <= 4));
    }
}

fn slots(group: &Group) -> u64 {
    group.job().number("slots")
}

fn items(groups: &[&Group]) -> String {
    format_count(groups[0].job().number("count"))
}

fn rates(groups: &[&Group], size: &str, report: &mut Report) {
    let title = format!("Items a second by slots, {} items of {size}", items(groups));
    let names = groups[0].series.iter().map(|series| {
        series
            .subject
            .label()
            .replace("semaphores", "sem.")
            .replace("process ring?memory=", "ring, ")
    });
    let mut rows =
        vec![["slots".into()].into_iter().chain(names).chain(["rounds".into()]).collect()];
    for group in groups {
        let rate =
            |series: &Series| series.median("ns").map_or("-".into(), |ns| table::count(1e9 / ns));
        let cells = group.series.iter().map(rate).chain([group.rounds().to_string()]);
        rows.push([format_count(slots(group))].into_iter().chain(cells).collect());
    }
    report.table(Table::new(&title, rows));
    report.curves(&title, groups, [&Axis::counts("slots"), &Axis::counts("items/s")], |series| {
        Some((
            series.job.number("slots") as f64,
            series.figures("ns").iter().map(|ns| 1e9 / ns).collect(),
        ))
    });
}

fn best_slots(groups: &[&Group], size: &str, report: &mut Report) {
    let mut rows =
        vec![["", "best slots", "items/s", "within 10% from", "set-up"].map(String::from).to_vec()];
    let (mut best, rounds) =
        (Vec::new(), groups.iter().map(|group| group.rounds()).min().unwrap_or(0));
    for first in &groups[0].series {
        let all = || {
            groups
                .iter()
                .flat_map(|group| &group.series)
                .filter(|series| series.subject == first.subject)
        };
        let times: Vec<_> = all()
            .filter_map(|series| Some((series.median("ns")?, series.job.number("slots"))))
            .collect();
        let Some(&(ns, slots)) = times.iter().min_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
        let enough =
            times.iter().find(|&&(other, _)| other <= ns * 1.1).map_or(slots, |&(_, slots)| slots);
        let setup = stats::median(all().flat_map(|series| series.figures("setup_ns")));
        let setup = setup.map_or("-".into(), table::time);
        rows.push(vec![
            first.subject.label(),
            format_count(slots),
            table::count(1e9 / ns),
            format_count(enough),
            setup,
        ]);
        best.push((ns, slots, first.subject.label()));
    }
    report.table(Table::new(
        &format!(
            "The best number of slots for {} items of {size}, from {rounds} or more rounds each",
            items(groups)
        ),
        rows,
    ));
    if let Some((ns, slots, name)) =
        best.iter().min_by(|a, b| a.0.total_cmp(&b.0)).filter(|_| rounds >= 3)
    {
        report.advise(format!("The fastest bounded buffer of {size} items was {name} with {} slots, at {} items a second.", format_count(*slots), table::count(1e9 / ns)));
    }
}

/// The whole time of `threads` against that of processes, round by round.
fn ratios(group: &Group, threads: &str) -> Vec<f64> {
    let total = |name| {
        group
            .series
            .iter()
            .find(|series| series.subject.name == name)
            .map(|series| series.figures("total_ns"))
    };
    total(threads)
        .zip(total(PROCESSES))
        .map_or_else(Vec::new, |(threads, processes)| stats::ratios(&threads, &processes))
}

fn savings(rows: &[&[&Group]], threads: &str, size: &str, report: &mut Report) {
    if rows.iter().flat_map(|row| *row).all(|group| ratios(group, threads).is_empty()) {
        return;
    }
    let cell = |group: &&Group| {
        let ratios = ratios(group, threads);
        let sure = stats::verdict(&ratios).is_some_and(|ratio| !ratio.is_tie());
        stats::median(ratios).map(|ratio| (1.0 - ratio, sure))
    };
    let heat = Heat {
        title: format!("Time that {threads} saves against {PROCESSES}, {size}"),
        x: ("slots", rows[0].iter().map(|group| format_count(slots(group))).collect()),
        y: ("items", rows.iter().map(|row| items(row)).collect()),
        cells: rows.iter().map(|row| row.iter().map(cell).collect()).collect(),
    };
    let mut verdicts = vec![
        ["items", "threads overtake processes", "ahead", "tied", "behind", "unknown"]
            .map(String::from)
            .to_vec(),
    ];
    for (row, cells) in rows.iter().zip(&heat.cells) {
        let signs: Vec<_> = cells
            .iter()
            .map(|cell| cell.filter(|&(_, sure)| sure).map(|(saved, _)| saved > 0.0))
            .collect();
        let verdict = match overtaking(&signs) {
            Some(0) => "from the start".into(),
            Some(index) => format!("at {} slots", format_count(slots(row[index]))),
            None if row.iter().all(|group| group.rounds() < 2) => "unknown with one round".into(),
            None => "no".into(),
        };
        let unknown =
            row.iter().filter(|group| stats::verdict(&ratios(group, threads)).is_none()).count();
        let [ahead, unsure, behind] = [Some(true), None, Some(false)]
            .map(|sign| signs.iter().filter(|&&other| other == sign).count());
        let counts = [ahead, unsure - unknown, behind, unknown].map(|count| count.to_string());
        verdicts.push([items(row), verdict].into_iter().chain(counts).collect());
    }
    report.heat(heat);
    report.table(Table::new(
        &format!("Slot counts at which {threads} is ahead, set-up included"),
        verdicts,
    ));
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
        assert_eq!(
            [overtaking(&[ahead, behind]), overtaking(&[tie, tie]), overtaking(&[])],
            [None; 3]
        );
    }
}
