//! What is measured: the rows of a table.

use std::path::PathBuf;

use nearwire::{Address, Capabilities, Scheme};
use serde::{Deserialize, Serialize};

/// The start of a subject that writes and reads every payload in a loan.
pub const LOANED: &str = "loaned ";
/// A loan of which only the number is touched.
pub const UNTOUCHED: &str = "untouched loan";
/// Busy-waits with no library, over shared memory and over a mapped file.
pub const FLOORS: [&str; 2] = ["bare memory", "bare file"];

/// One row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Subject {
    /// What its worker is given: an unnamed address, perhaps after `loaned`, or a word of its own.
    pub name: String,
    /// How it waits: `spin`, `sleep`, or `auto`, which spins while that pays.
    pub wait: String,
    /// Whether it only shows what is possible, and is no choice for a real program.
    pub floor: bool,
    /// Counts from 1 among subjects that are the same, and is 0 for the first.
    pub twin: usize,
    /// The end of its name, if that was added so that it can carry its size.
    pub fitting: String,
    /// Where it is or is to be, if the plan says.
    #[serde(skip)]
    pub address: String,
    /// The program that has its worker, if that is not this one.
    #[serde(skip)]
    pub program: Option<PathBuf>,
}

impl Subject {
    /// A subject that is an address, or one of this crate's own words.
    pub fn named(name: &str) -> Self {
        let floor = FLOORS.contains(&name) || name == UNTOUCHED;
        let mut subject = Self { name: name.into(), floor, ..Self::default() };
        let lower = name.to_lowercase();
        let chosen = lower.rsplit(['?', '&']).find_map(|option| option.strip_prefix("wait="));
        subject.wait = match (chosen, subject.address().map(|address| address.scheme())) {
            (Some(wait @ ("spin" | "sleep")), _) => wait,
            (_, Some(Scheme::Shm | Scheme::File)) => "auto",
            (_, None) if floor => {
                if name == UNTOUCHED {
                    "auto"
                } else {
                    "spin"
                }
            }
            _ => "sleep",
        }
        .into();
        subject
    }

    /// Every scheme with its default options, and `shm` with each backing.
    pub fn schemes() -> Vec<Self> {
        let mut names: Vec<_> =
            Scheme::ALL.iter().map(|scheme| scheme.capabilities().name).collect();
        names.splice(1..1, ["shm?memory=posix", "shm?memory=anon"]);
        names.into_iter().map(Self::named).collect()
    }

    /// The same subject with one more option.
    pub fn with(&self, option: &str) -> Self {
        let separator = if self.name.contains('?') { '&' } else { '?' };
        Self { twin: self.twin, ..Self::named(&format!("{}{separator}{option}", self.name)) }
    }

    /// The same subject, sending loans.
    pub fn loaned(&self) -> Self {
        Self::named(&format!("{LOANED}{}", self.name))
    }

    /// Its address, if it is one of Nearwire's channels.
    pub fn address(&self) -> Option<Address> {
        let name = self.name.strip_prefix(LOANED).unwrap_or(&self.name);
        Address::parse(name).ok().filter(|address| address.name().is_empty())
    }

    /// What its scheme can do, if it has one.
    pub fn can(&self) -> Option<Capabilities> {
        self.address().map(|address| address.scheme().capabilities())
    }

    /// Whether `word`, from `--only`, stands for it: its name without options, or its scheme.
    pub fn is_of(&self, word: &str) -> bool {
        let family = self.name.split('?').next().unwrap_or_default();
        [family, self.can().map_or("", |can| can.name), &self.name]
            .iter()
            .any(|name| name.eq_ignore_ascii_case(word))
    }

    /// Its name without `wait`, which has a column of its own.
    pub fn label(&self) -> String {
        self.without(&["wait="])
    }

    /// Its name without what only some sizes need, for a line that runs through them all.
    pub fn curve(&self) -> String {
        Self { name: self.name.replace(&self.fitting, ""), ..self.clone() }.title()
    }

    /// Its whole name.
    pub fn title(&self) -> String {
        self.without(&[])
    }

    fn without(&self, dropped: &[&str]) -> String {
        let (family, options) = self.name.split_once('?').unwrap_or((&self.name, ""));
        let kept = |option: &&str| {
            !option.is_empty() && !dropped.iter().any(|start| option.starts_with(start))
        };
        let options = options.split('&').filter(kept).collect::<Vec<_>>().join("&");
        let twin = if self.twin > 0 {
            format!(" ({})", self.twin.saturating_add(1))
        } else {
            String::new()
        };
        format!("{family}{}{options}{twin}", if options.is_empty() { "" } else { "?" })
    }

    /// The same subject with what it needs to carry `size` bytes. `Err` has the limit if it cannot.
    pub fn fitted(&self, size: usize) -> Result<Self, usize> {
        let (Some(address), Some(can)) = (self.address(), self.can()) else {
            return Ok(self.clone());
        };
        // A limit that the user set stands, and a failure to open shows when the subject runs.
        let limit = nearwire::channel(&address).map(|(tx, _)| tx.max_message());
        let limit = limit.ok().filter(|&limit| limit < size && !self.name.contains("max_message"));
        let Some(limit) = limit else { return Ok(self.clone()) };
        let raised = match size > address.message_limit() {
            true => self.with(&format!("max_message={size}")),
            false => self.clone(),
        };
        let fitted = match address.scheme() {
            Scheme::Udp => return Err(limit),
            Scheme::File => raised
                .with(&format!("capacity={}MiB", (2 * size).next_power_of_two().div_ceil(1 << 20))),
            _ if can.options.contains(&"chunk") => raised.with("chunk"),
            _ => raised,
        };
        Ok(Self { fitting: fitted.name[self.name.len()..].into(), ..fitted })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_says_how_it_waits_and_what_it_needed() {
        let shown = |subject: Subject| format!("{} {}", subject.label(), subject.wait);
        assert_eq!(
            shown(Subject::named("shm?wait=sleep&memory=posix").loaned()),
            "loaned shm?memory=posix sleep"
        );
        assert_eq!(shown(Subject::named("unix?wait=auto")), "unix sleep");
        assert_eq!(shown(Subject::named("mq?wait=spin").fitted(1 << 20).unwrap()), "mq?chunk spin");
        assert_eq!(
            shown(Subject::named("file").fitted(16 << 20).unwrap()),
            "file?capacity=32MiB auto"
        );
        assert_eq!(Subject::named("udp").fitted(1 << 16), Err(65_507));
    }
}
