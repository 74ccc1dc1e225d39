//! One experiment's part of a report.

use itertools::{Itertools, chain};

use super::column::{self, Column};
use super::plot::Plot;
use super::table::{Table, or_dash};
use crate::results::run::Group;
use crate::results::stats;

#[derive(Default)]
pub struct Section {
    /// The experiment's name.
    pub name: String,
    /// What its figures mean.
    pub introduction: Option<String>,
    pub tables: Vec<Table>,
    pub plots: Vec<Plot>,
    pub advice: Vec<String>,
}

impl Section {
    /// Adds a table for each group, with a row for each subject, fastest first.
    pub fn rank(&mut self, groups: &[&Group], columns: &[Column]) {
        self.tables.extend(groups.iter().map(|group| column::ranking(group, columns)));
    }

    /// Adds a table with a row for each group, of how many times as fast `ours` is as others. Each
    /// column has its title, the other subject, and the figure that the two are compared by.
    pub fn speedups(&mut self, groups: &[&Group], ours: &str, columns: &[[&str; 3]]) {
        let others = columns.iter().map(|[_, other, _]| *other).all_equal_value();
        let title =
            format!("How many times as fast {ours} is as {}", others.unwrap_or("the others"));
        let mut table = Table::new(&title, chain([""], columns.iter().map(|[title, ..]| *title)));
        for group in groups {
            let cell =
                |&[_, other, figure]: &[&str; 3]| speedup(group.ratios([other, ours], figure));
            let cells = columns.iter().map(cell).collect_vec();
            if cells.iter().any(Option::is_some) {
                table.push(&group.title, cells.into_iter().map(or_dash));
            }
        }
        self.tables.extend((table.rows.len() > 1).then_some(table));
    }
}

fn speedup(ratios: Vec<f64>) -> Option<String> {
    match stats::verdict(&ratios) {
        Some(it) => Some(format!("{:.2} ({:.2}-{:.2})", it.median, it.low, it.high)),
        None => stats::median(ratios).map(|median| format!("{median:.2} (unsure)")),
    }
}
