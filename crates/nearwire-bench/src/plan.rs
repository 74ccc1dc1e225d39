//! What the user asked for, and the groups of jobs that it comes to.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nearwire::Address;
use nearwire_wire::units::format_size;

use crate::Job;
use crate::experiments::{self, Experiment};
use crate::machine::{self, Machine};
use crate::peers::Peers;
use crate::results::{Group, Run, Series};
use crate::rounds::{Rounds, alternate_all};
use crate::subject::{LOANED, Subject};

/// What to measure. An empty list or `None` stands for each experiment's own default.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// With none, a short form of the experiments that have one.
    pub experiments: Vec<&'static Experiment>,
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
    /// How often to measure.
    pub rounds: Rounds,
}

/// Collects the groups of a run. Each experiment adds its own.
pub struct Plan<'a> {
    settings: &'a Settings,
    experiment: &'static Experiment,
    cpus: [usize; 2],
    peers: Peers,
    groups: Vec<Group>,
    notes: Vec<String>,
    /// For each word of `only`, whether any subject answered to it.
    matched: Vec<bool>,
    /// The lists that were given and that no experiment has asked for.
    unread: Vec<&'static str>,
    /// The names of the experiments' parts.
    parts: Vec<&'static str>,
}

impl Settings {
    /// Checks the settings, and lists what they would run.
    pub fn plan(&self) -> Result<Run> {
        let cpus = self.cpus.map_or_else(machine::two_cpus, machine::allow)?;
        let mut run = Run::new(Machine::examine(cpus));
        let chosen = match self.experiments.is_empty() {
            true => experiments::ALL
                .iter()
                .copied()
                .filter(|experiment| experiment.by_default)
                .collect(),
            false => distinct(&self.experiments),
        };
        let (peers, notes) = Peers::find();
        let unread = self
            .numbers
            .iter()
            .filter(|(_, list)| !list.is_empty())
            .map(|(&name, _)| name)
            .chain((!self.brokers.is_empty()).then_some("broker"))
            .collect();
        let matched = vec![false; self.only.len()];
        let mut plan = Plan {
            settings: self,
            experiment: chosen[0],
            cpus,
            peers,
            groups: Vec::new(),
            notes,
            matched,
            unread,
            parts: Vec::new(),
        };
        for experiment in chosen {
            plan.experiment = experiment;
            (experiment.plan)(&mut plan);
        }
        if let Some((word, _)) = self.only.iter().zip(&plan.matched).find(|(_, matched)| !**matched)
        {
            if let Err(error) = Address::parse(word.strip_prefix(LOANED).unwrap_or(word)) {
                bail!("--only {word:?} is not a subject of these experiments; see --list\n{error}");
            }
            bail!(
                "--only {word:?} is not a subject of these experiments; give a scheme without a name, or see --list"
            );
        }
        if let Some(word) = self
            .parts
            .iter()
            .find(|word| !plan.parts.iter().any(|part| part.eq_ignore_ascii_case(word)))
        {
            bail!("--parts {word:?} is not a part of these experiments; see --list");
        }
        ensure!(!plan.groups.is_empty(), "there is nothing to measure\n{}", plan.notes.join("\n"));
        if let Some(name) = plan.unread.first() {
            bail!("these experiments have no use for --{name}; see --list");
        }
        (run.groups, run.notes) = (plan.groups, plan.notes);
        Ok(run)
    }

    /// Runs what [`plan`](Self::plan) gave. After Ctrl-C it has the groups that were finished.
    pub fn run(&self, mut run: Run) -> Result<Run> {
        run.interrupted = !alternate_all(&mut run.groups, &self.rounds)?;
        run.groups.retain(|group| {
            group.series.iter().any(|series| {
                !series.rounds.is_empty() || series.failure.is_some() || series.skipped.is_some()
            })
        });
        let distances = run
            .groups
            .iter()
            .flat_map(|group| &group.series)
            .flat_map(|series| series.figures("core_ns"));
        run.machine.note_distances(distances.collect());
        Ok(run)
    }
}

impl Plan<'_> {
    /// Whether this is the short form, because no experiment was named.
    pub fn is_short(&self) -> bool {
        self.settings.experiments.is_empty()
    }

    /// Whether this is the only experiment. Among others, the long ones run a few of their groups.
    pub fn is_alone(&self) -> bool {
        self.settings.experiments.iter().all(|&other| other == self.experiment)
    }

    /// Whether this part was chosen, or with no choice, `default`.
    pub fn has_part(&mut self, part: &'static str, default: bool) -> bool {
        self.parts.push(part);
        let chosen = &self.settings.parts;
        (chosen.is_empty() && default) || chosen.iter().any(|word| word.eq_ignore_ascii_case(part))
    }

    /// The brokers that the user has started.
    pub fn brokers(&mut self) -> Vec<Address> {
        self.unread.retain(|&unread| unread != "broker");
        self.settings.brokers.clone()
    }

    /// The chosen sizes, or else these.
    pub fn sizes(&self, default: impl IntoIterator<Item = usize>) -> Vec<usize> {
        or_default(&self.settings.sizes, default)
    }

    /// Like [`sizes`](Self::sizes), for messages that carry a time. Any too small are left out.
    pub fn stamped_sizes(&mut self, default: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let (small, sizes): (Vec<_>, _) =
            self.sizes(default).into_iter().partition(|&size| size < 12);
        for size in small {
            self.leave_out(&format_size(size), "a message needs 12 bytes for its number and time");
        }
        sizes
    }

    /// The chosen list of this name, or else this one.
    pub fn numbers(&mut self, name: &str, default: impl IntoIterator<Item = u64>) -> Vec<u64> {
        self.unread.retain(|&unread| unread != name);
        or_default(self.settings.numbers.get(name).map_or(&[], Vec::as_slice), default)
    }

    /// A job of this experiment, without a subject yet.
    pub fn job(&self, variant: &str, size: usize, default_duration: Duration) -> Job {
        Job {
            experiment: self.experiment.name.into(),
            variant: variant.into(),
            size,
            cpus: self.cpus,
            duration: self.settings.duration.unwrap_or(default_duration),
            ..Job::default()
        }
    }

    /// The subjects that the peers' program offers for this experiment.
    pub fn peers(&self) -> Vec<Subject> {
        self.peers.of(self.experiment.name)
    }

    /// Those of `subjects` that `--only` chose, and any other address that it names.
    pub fn choose(&mut self, subjects: Vec<Subject>) -> Vec<Subject> {
        if self.settings.only.is_empty() {
            return subjects;
        }
        let takes_addresses = subjects.iter().any(|subject| subject.address().is_some());
        let mut chosen: Vec<Subject> = Vec::new();
        for (word, matched) in self.settings.only.iter().zip(&mut self.matched) {
            let mut found: Vec<_> =
                subjects.iter().filter(|subject| subject.is_of(word)).cloned().collect();
            if found.is_empty() && takes_addresses {
                found.extend(
                    Some(Subject::named(word)).filter(|subject| subject.address().is_some()),
                );
            }
            *matched |= !found.is_empty();
            for subject in found {
                let twin = chosen.iter().filter(|other| other.name == subject.name).count();
                chosen.push(Subject { twin, ..subject });
            }
        }
        if chosen.is_empty() {
            self.notes
                .push(format!("{}: it has none of the subjects of --only.", self.experiment.name));
        }
        chosen
    }

    /// Says that something is left out of this experiment.
    pub fn leave_out(&mut self, what: &str, why: &str) {
        let note = format!("{}: {what} is left out, because {why}.", self.experiment.name);
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Keeps the subjects for which `objection` gives no reason to leave them out.
    pub fn able(
        &mut self,
        subjects: &[Subject],
        objection: impl Fn(&Subject) -> Option<&'static str>,
    ) -> Vec<Subject> {
        let able = |subject: &&Subject| {
            objection(subject).map(|why| self.leave_out(&subject.label(), why)).is_none()
        };
        subjects.iter().filter(able).cloned().collect()
    }

    /// Adds a group in which `subjects` each do `job`.
    pub fn add(&mut self, job: Job, subjects: &[Subject]) {
        let mut series = Vec::new();
        for subject in subjects {
            // A channel that spins yields to a peer on its own CPU, and the others do not.
            if job.cpus[0] == job.cpus[1] && subject.wait == "spin" && subject.address().is_none() {
                self.leave_out(&subject.label(), "it busy-waits, and both sides are on one CPU");
                continue;
            }
            match subject.fitted(job.size) {
                Ok(subject) => series.push(Series {
                    job: Job {
                        subject: subject.name.clone(),
                        address: subject.address.clone(),
                        ..job.clone()
                    },
                    subject,
                    ..Series::default()
                }),
                Err(limit) => self.leave_out(
                    &format!("{} over {}", subject.label(), format_size(limit)),
                    "it has no ?chunk",
                ),
            }
        }
        if !series.is_empty() {
            self.groups.push(Group { title: (self.experiment.title)(&job), series, remark: None });
        }
    }
}

fn distinct<T: Clone + PartialEq>(values: &[T]) -> Vec<T> {
    let firsts =
        values.iter().enumerate().filter(|&(index, value)| !values[..index].contains(value));
    firsts.map(|(_, value)| value.clone()).collect()
}

/// The chosen values in order and without repeats, or with none, the default.
fn or_default<T: Clone + Ord>(chosen: &[T], default: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values =
        if chosen.is_empty() { default.into_iter().collect() } else { distinct(chosen) };
    values.sort();
    values
}
