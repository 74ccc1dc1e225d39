//! A report for a terminal.

use itertools::chain;

use super::document::{READING, Report};
use super::table::{Table, wrap};

impl Report<'_> {
    /// The report in 100 columns. With `details`, it has every table.
    pub fn to_text(&self, details: bool) -> String {
        let mut parts = vec![wrap(&self.title(), "")];
        if details {
            let mut facts = Table { title: "The machine".into(), left: 2, ..Table::default() };
            self.run
                .machine
                .facts
                .iter()
                .for_each(|(name, value)| facts.push(name, [value.clone()]));
            parts.push(facts.to_text());
        }
        let is_shown = |table: &&Table| details || !table.is_detail;
        for section in &self.sections {
            parts.push(wrap(&format!("== {}", section.name), ""));
            parts.extend(section.introduction.iter().map(|text| wrap(text, "")));
            for table in &section.tables {
                let more = || table.more.iter().filter(is_shown);
                if is_shown(&table) || more().next().is_some() {
                    parts.extend(chain([table], more()).map(Table::to_text));
                }
            }
        }
        parts.push(wrap(READING, ""));
        // The advice comes last, so that it is still on the screen.
        for (title, lines) in self.lists().iter().rev() {
            let items: String = lines.iter().map(|line| wrap(line, "- ")).collect();
            parts.push(format!("{title}\n{items}"));
        }
        parts.join("\n")
    }
}
