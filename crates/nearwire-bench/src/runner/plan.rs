//! What the user asked for, and the groups of jobs that it comes to.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use nearwire::Address;
use nearwire_wire::units::format_size;

use super::peers::{self, Offers};
use crate::machine::cpus;
use crate::machine::facts::Machine;
use crate::results::job::Job;
use crate::results::run::{Group, Run, Series};
use crate::results::subject::{LOANED, Subject};
use crate::worker::payload::STAMPED_LEN;

/// What to measure. An empty list or `None` stands for each experiment's own default.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Their names, or `all`. With none, those that have a short form run in it.
    pub experiments: Vec<String>,
    /// Schemes or other subjects, for all their rows, or addresses with options, for just that one.
    pub only: Vec<String>,
    /// In bytes.
    pub sizes: Vec<usize>,
    /// Lists by name: `counts`, `slots`, `rates`, `subscribers`, `connections`.
    pub numbers: BTreeMap<&'static str, Vec<u64>>,
    /// The parts to run, of an experiment that has some.
    pub parts: Vec<String>,
    /// Brokers that are running already, with workers that echo.
    pub brokers: Vec<Address>,
    /// How long a round measures.
    pub duration: Option<Duration>,
    /// The CPUs of the two sides.
    pub cpus: Option<[usize; 2]>,
}

/// Collects the groups of a run. Each experiment in turn reads the settings and adds its own.
pub(crate) struct Plan<'a> {
    settings: &'a Settings,
    /// The name of the experiment whose turn it is.
    pub experiment: &'static str,
    offers: Offers,
    run: Run,
    /// The options that an experiment has had a use for, such as `--slots` or `--only shm`.
    used: HashSet<String>,
}

impl<'a> Plan<'a> {
    pub fn new(settings: &'a Settings) -> Result<Self> {
        let cpus = settings.cpus.map_or_else(cpus::choose_two, Ok)?;
        let allowed = cpus::allowed()?;
        if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
            bail!("CPU {cpu} is not among those that this process may use: {allowed:?}");
        }
        let mut run = Run::new(Machine::examine(cpus));
        run.is_short = settings.experiments.is_empty();
        let offers = peers::offers().unwrap_or_else(|error| {
            run.notes.push(format!("The peers are left out: {error:#}. Build them again."));
            Vec::new()
        });
        Ok(Self { settings, experiment: "", offers, run, used: HashSet::new() })
    }

    /// Gives the run, with no rounds yet. It fails if it is empty, or if an option had no effect.
    pub fn finish(self) -> Result<Run> {
        let Settings { only, parts, numbers, brokers, .. } = self.settings;
        let is_unused = |option: String| !self.used.contains(&option.to_lowercase());
        if let Some(word) = only.iter().find(|word| is_unused(format!("--only {word}"))) {
            let mistake = format!("--only {word:?} is not a subject of these experiments");
            match Address::parse(word.strip_prefix(LOANED).unwrap_or(word)) {
                Err(error) => bail!("{mistake}; see --list\n{error}"),
                Ok(_) => bail!("{mistake}; give a scheme without a name, or see --list"),
            }
        }
        if let Some(word) = parts.iter().find(|word| is_unused(format!("--parts {word}"))) {
            bail!("--parts {word:?} is not a part of these experiments; see --list");
        }
        let notes = self.run.notes.join("\n");
        ensure!(!self.run.groups.is_empty(), "there is nothing to measure\n{notes}");
        let lists = numbers.iter().filter(|(_, list)| !list.is_empty()).map(|(&name, _)| name);
        let mut given = lists.chain(brokers.first().map(|_| "broker"));
        if let Some(name) = given.find(|name| is_unused(format!("--{name}"))) {
            bail!("these experiments have no use for --{name}; see --list");
        }
        Ok(self.run)
    }

    /// Whether this is the short form, because no experiment was named.
    pub fn is_short(&self) -> bool {
        self.run.is_short
    }

    /// Whether this is the only experiment. Among others, the long ones run a few of their groups.
    pub fn is_alone(&self) -> bool {
        self.settings.experiments.iter().all(|name| name.eq_ignore_ascii_case(self.experiment))
    }

    /// Whether `--parts` chose this part, or without that option, `default`.
    pub fn has_part(&mut self, part: &str, default: bool) -> bool {
        self.used.insert(format!("--parts {part}"));
        let chosen = &self.settings.parts;
        (chosen.is_empty() && default) || chosen.iter().any(|word| word.eq_ignore_ascii_case(part))
    }

    /// The brokers that the user has started.
    pub fn brokers(&mut self) -> &'a [Address] {
        self.used.insert("--broker".into());
        &self.settings.brokers
    }

    /// The chosen sizes, or else these.
    pub fn sizes(&self, default: &[usize]) -> Vec<usize> {
        chosen_or(&self.settings.sizes, default)
    }

    /// Like [`sizes`](Self::sizes), for messages that carry a time. Any too small are left out.
    pub fn stamped_sizes(&mut self, default: &[usize]) -> Vec<usize> {
        let mut sizes = self.sizes(default);
        for size in sizes.extract_if(.., |size| *size < STAMPED_LEN) {
            self.leave_out(&format_size(size), "a message needs 12 bytes for its number and time");
        }
        sizes
    }

    /// The chosen list of this name, or else this one.
    pub fn numbers(&mut self, name: &str, default: &[u64]) -> Vec<u64> {
        self.used.insert(format!("--{name}"));
        chosen_or(self.settings.numbers.get(name).map_or(&[], Vec::as_slice), default)
    }

    /// A job of this experiment, without a subject yet. It lasts `millis`, unless the user chose.
    pub fn job(&self, variant: &str, size: usize, millis: u64) -> Job {
        Job {
            experiment: self.experiment.into(),
            variant: variant.into(),
            size,
            cpus: self.run.machine.cpus,
            duration: self.settings.duration.unwrap_or(Duration::from_millis(millis)),
            ..Job::default()
        }
    }

    /// The subjects that `nearwire-peers` offers for this experiment.
    pub fn peers(&self) -> Vec<Subject> {
        let offers = self.offers.iter().filter(|(experiment, _)| experiment == self.experiment);
        offers.map(|(_, subject)| subject.clone()).collect()
    }

    /// Those of `subjects` that `--only` chose and that are available. If some of `subjects` are
    /// channels, `--only` may also name any other unnamed address.
    pub fn choose(&mut self, subjects: Vec<Subject>) -> Vec<Subject> {
        let takes_channels = subjects.iter().any(|subject| subject.channel().is_some());
        let mut chosen = if self.settings.only.is_empty() { subjects.clone() } else { Vec::new() };
        for word in &self.settings.only {
            let mut found = subjects.iter().filter(|it| it.matches(word)).cloned().collect_vec();
            let other = Subject::named(word);
            if found.is_empty() && takes_channels && other.channel().is_some() {
                found.push(other);
            }
            for subject in found {
                self.used.insert(format!("--only {word}").to_lowercase());
                let repeat = chosen.iter().filter(|earlier| earlier.name == subject.name).count();
                chosen.push(Subject { repeat, ..subject });
            }
        }
        if chosen.is_empty() {
            self.note("it has none of the subjects of --only");
        }
        self.exclude(&chosen, |subject| subject.unavailable.as_deref())
    }

    /// Like [`choose`](Self::choose), for an experiment that cannot send loans.
    pub fn choose_copying(&mut self, subjects: Vec<Subject>) -> Vec<Subject> {
        let chosen = self.choose(subjects);
        self.exclude(&chosen, |it| it.name.starts_with(LOANED).then_some("this experiment copies"))
    }

    /// Gives `subjects` without those for which `reason` gives one, and notes why they are missing.
    pub fn exclude(
        &mut self,
        subjects: &[Subject],
        reason: impl Fn(&Subject) -> Option<&str>,
    ) -> Vec<Subject> {
        let mut kept = Vec::new();
        for subject in subjects {
            match reason(subject) {
                Some(reason) => self.leave_out(&subject.label(), reason),
                None => kept.push(subject.clone()),
            }
        }
        kept
    }

    /// Notes that something is left out of this experiment.
    pub fn leave_out(&mut self, what: &str, why: &str) {
        self.note(&format!("{what} is left out, because {why}"));
    }

    fn note(&mut self, text: &str) {
        let note = format!("{}: {text}.", self.experiment);
        if !self.run.notes.contains(&note) {
            self.run.notes.push(note);
        }
    }

    /// Adds a group in which `subjects` each do `job`.
    pub fn add(&mut self, title: String, job: Job, subjects: &[Subject]) {
        let subjects = self.exclude(subjects, |subject| {
            // A channel that spins yields to a peer on its own CPU. Other subjects do not.
            let never_yields = subject.wait == "spin" && subject.channel().is_none();
            let starves = never_yields && job.cpus[0] == job.cpus[1];
            starves.then_some("it busy-waits, and both sides are on one CPU")
        });
        let mut series = Vec::new();
        for subject in subjects {
            match subject.carrying(job.size) {
                Ok(subject) => {
                    let (name, address) = (subject.name.clone(), subject.address.clone());
                    let job = Job { subject: name, address, ..job.clone() };
                    series.push(Series { job, subject, ..Series::default() });
                }
                Err(limit) => {
                    let what = format!("{} over {}", subject.label(), format_size(limit));
                    self.leave_out(&what, "it has no ?chunk");
                }
            }
        }
        if !series.is_empty() {
            self.run.groups.push(Group::new(title, series));
        }
    }
}

/// The chosen values, or with none, the default: in order and without repeats.
fn chosen_or<T: Copy + Ord>(chosen: &[T], default: &[T]) -> Vec<T> {
    let values = if chosen.is_empty() { default } else { chosen };
    values.iter().copied().sorted().dedup().collect()
}
