//! What is measured: the rows of a table.

use std::path::PathBuf;

use itertools::Itertools;
use nearwire::{Address, Capabilities, Scheme};
use serde::{Deserialize, Serialize};

/// The start of the name of a subject that writes and reads every payload in a loan.
pub const LOANED: &str = "loaned ";
/// A loan of which only the message's number is written and read.
pub const UNTOUCHED: &str = "untouched loan";
/// A ring in shared memory that busy-waits and uses no library.
pub const BARE_MEMORY: &str = "bare memory";
/// The same ring in a mapped file.
pub const BARE_FILE: &str = "bare file";
/// The same ring in shared memory, with a reader that sleeps on a futex.
pub const BARE_FUTEX: &str = "bare futex";

/// One row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Subject {
    /// An unnamed address, perhaps after `loaned`, or a name that its experiment knows.
    pub name: String,
    /// How it waits: `spin`, `sleep`, or `auto`, which spins while that pays.
    pub wait: String,
    /// Whether it only shows what is possible, and is no choice for a real program.
    #[serde(rename = "floor")]
    pub is_lower_bound: bool,
    /// How many subjects of the same name come before it in its table.
    #[serde(rename = "twin")]
    pub repeat: usize,
    /// The options at the end of its name that were added so that it can carry its size.
    #[serde(rename = "fitting")]
    pub added_options: String,
    /// Why it cannot run on this machine. Such a subject is left out of the plan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unavailable: Option<String>,
    /// What becomes its jobs' [`address`](super::job::Job::address).
    #[serde(skip)]
    pub address: String,
    /// The program that has its worker, if that is not this one.
    #[serde(skip)]
    pub program: Option<PathBuf>,
    /// Whether it needs a server that is so slow to start that one must serve the whole run.
    #[serde(skip)]
    pub shares_server: bool,
}

/// A subject's name without its options.
pub fn family(name: &str) -> &str {
    name.split_once('?').map_or(name, |(family, _)| family)
}

/// The options in a subject's name, without the `?`.
pub fn options(name: &str) -> &str {
    name.split_once('?').map_or("", |(_, options)| options)
}

impl Subject {
    /// The subject of this name, with the way of waiting that the name implies.
    pub fn named(name: &str) -> Self {
        let is_lower_bound = [BARE_MEMORY, BARE_FILE, BARE_FUTEX, UNTOUCHED].contains(&name);
        let subject = Self { name: name.into(), is_lower_bound, ..Self::default() };
        let lower = name.to_lowercase();
        let chosen = lower.rsplit(['?', '&']).find_map(|option| option.strip_prefix("wait="));
        let wait = match (chosen, subject.channel().map(|address| address.scheme())) {
            (Some(wait @ ("spin" | "sleep")), _) => wait,
            (_, Some(Scheme::Shm | Scheme::File)) => "auto",
            _ if name == UNTOUCHED => "auto",
            _ if is_lower_bound && name != BARE_FUTEX => "spin",
            _ => "sleep",
        };
        subject.waiting(wait)
    }

    /// The same subject, shown as waiting in this way.
    pub fn waiting(self, wait: &str) -> Self {
        Self { wait: wait.into(), ..self }
    }

    /// Every scheme with its default options, and `shm` with each backing.
    pub(crate) fn schemes() -> Vec<Self> {
        let mut names = Scheme::ALL.iter().map(|scheme| scheme.capabilities().name).collect_vec();
        names.splice(1..1, ["shm?memory=posix", "shm?memory=anon"]);
        names.into_iter().map(Self::named).collect()
    }

    /// The same subject with one more option.
    pub(crate) fn with(&self, option: &str) -> Self {
        let separator = if self.name.contains('?') { '&' } else { '?' };
        Self { repeat: self.repeat, ..Self::named(&format!("{}{separator}{option}", self.name)) }
    }

    /// Its unnamed address, if it is one of Nearwire's channels.
    pub(crate) fn channel(&self) -> Option<Address> {
        let name = self.name.strip_prefix(LOANED).unwrap_or(&self.name);
        Address::parse(name).ok().filter(|address| address.name().is_empty())
    }

    /// Whether it is a channel, and `test` holds for what its scheme can do.
    pub(crate) fn has_scheme(&self, test: impl Fn(Capabilities) -> bool) -> bool {
        self.channel().is_some_and(|address| test(address.scheme().capabilities()))
    }

    /// Its scheme's name, or if it has none, its [`family`].
    pub(crate) fn kind(&self) -> &str {
        self.channel().map_or(family(&self.name), |address| address.scheme().capabilities().name)
    }

    /// Whether `word`, from `--only`, chooses it.
    pub(crate) fn matches(&self, word: &str) -> bool {
        let names = [&self.name, family(&self.name), self.kind()];
        names.iter().any(|name| name.eq_ignore_ascii_case(word))
    }

    /// Its whole name, and its number if it is a repeat.
    pub(crate) fn title(&self) -> String {
        self.numbered(&self.name)
    }

    /// Its title without `wait`, which has a column of its own.
    pub(crate) fn label(&self) -> String {
        let all = options(&self.name).split('&');
        let shown =
            all.filter(|option| !option.is_empty() && !option.starts_with("wait=")).join("&");
        self.numbered(format!("{}?{shown}", family(&self.name)).trim_end_matches('?'))
    }

    /// Its title without the options that only some sizes need, for a curve through all sizes.
    pub(crate) fn curve(&self) -> String {
        self.numbered(&self.name.replace(&self.added_options, ""))
    }

    fn numbered(&self, name: &str) -> String {
        match self.repeat {
            0 => name.into(),
            repeat => format!("{name} ({})", repeat.saturating_add(1)),
        }
    }

    /// The same subject with the options that it needs to carry `size` bytes. If there are none
    /// that would do, the error is its limit.
    pub(crate) fn carrying(&self, size: usize) -> Result<Self, usize> {
        let Some(address) = self.channel() else { return Ok(self.clone()) };
        // A channel that cannot be opened fails again in its round, where the reason is reported.
        let limit = nearwire::channel(&address).map_or(size, |(tx, _)| tx.max_message());
        if size <= limit || self.name.contains("max_message") {
            return Ok(self.clone());
        }
        let mut enlarged = self.clone();
        if size > address.message_limit() {
            enlarged = enlarged.with(&format!("max_message={size}"));
        }
        let ring_mib = (2 * size).next_power_of_two().div_ceil(1 << 20);
        let enlarged = match address.scheme() {
            Scheme::Udp => return Err(limit),
            Scheme::File => enlarged.with(&format!("capacity={ring_mib}MiB")),
            scheme if scheme.capabilities().options.contains(&"chunk") => enlarged.with("chunk"),
            _ => enlarged,
        };
        Ok(Self { added_options: enlarged.name[self.name.len()..].into(), ..enlarged })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_says_how_it_waits_and_what_it_needed() {
        let shown = |subject: Subject| format!("{} {}", subject.label(), subject.wait);
        let carrying = |name, size| Subject::named(name).carrying(size).map(shown);
        let loaned = Subject::named("loaned shm?wait=sleep&memory=posix");
        assert_eq!(shown(loaned), "loaned shm?memory=posix sleep");
        assert_eq!(shown(Subject::named("unix?wait=auto")), "unix sleep");
        assert_eq!(carrying("mq?wait=spin", 1 << 20).unwrap(), "mq?chunk spin");
        assert_eq!(carrying("file", 16 << 20).unwrap(), "file?capacity=32MiB auto");
        assert_eq!(carrying("udp", 1 << 16), Err(65_507));
    }
}
