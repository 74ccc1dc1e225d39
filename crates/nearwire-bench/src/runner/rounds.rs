//! Runs the subjects of each group in alternating rounds.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;

use super::launcher::{Interrupted, Launcher, Worker};
use super::syscalls;
use crate::machine::cpus;
use crate::results::job::{Job, Outcome, START_SERVER, Sample};
use crate::results::run::{Group, Series};
use crate::table;

/// With 10, the interval of a median leaves out one outlier at each end, and has 98% confidence.
const ROUNDS: usize = 10;
/// No group has more, whatever its precision.
pub const MOST_ROUNDS: usize = 100_000;
/// How long a shared server may take to start.
const SERVER_TIMEOUT: Duration = Duration::from_secs(120);

/// How often to measure.
#[derive(Clone, Debug, Default)]
pub struct Rounds {
    /// By default 10, or as many as fit the experiment's time for a group.
    pub count: Option<usize>,
    /// Goes on until every ratio's margin is within this share.
    pub precision: Option<f64>,
    /// How long a group may go on for that. By default a minute.
    pub patience: Option<Duration>,
    /// When a round counts as hung. By default, the experiment's own limit.
    pub timeout: Option<Duration>,
    /// Whether a further pass counts system calls.
    pub syscalls: bool,
}

/// An experiment's limits on time, in seconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Limits {
    /// How long a group may take before its rounds are cut short, unless their number was given.
    pub group: u64,
    /// How long past its duration a round may take before it counts as hung.
    pub round: u64,
}

struct Runner<'a> {
    rounds: &'a Rounds,
    launcher: Launcher,
    bar: ProgressBar,
    /// The shared servers by subject: each one's address and process group, or why it did not start.
    servers: HashMap<String, Result<(String, Worker)>>,
}

/// Measures every group, with a progress bar if standard error is a terminal. False after Ctrl-C.
pub(crate) fn run(
    groups: &mut [Group],
    rounds: &Rounds,
    limits: fn(&Job) -> Limits,
) -> Result<bool> {
    let launcher = Launcher::new()?;
    if rounds.syscalls {
        syscalls::check_strace()?;
    }
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {elapsed:>3}  {wide_msg}")?;
    let bar = ProgressBar::new(groups.iter().map(steps).sum()).with_style(style);
    // An experiment that runs alone can afford longer groups.
    let factor = if groups.iter().map(|group| &group.job().experiment).all_equal() { 3 } else { 1 };
    let mut runner = Runner { rounds, launcher, bar, servers: HashMap::new() };
    let finished = groups.iter_mut().try_for_each(|group| {
        let limits = limits(group.job());
        runner.alternate(group, Limits { group: limits.group * factor, ..limits })
    });
    runner.bar.finish_and_clear();
    for series in groups.iter_mut().flat_map(|group| &mut group.series) {
        series.job.address.clear();
    }
    Ok(finished.is_ok())
}

/// A group's share of the progress bar.
fn steps(group: &Group) -> u64 {
    (group.series.len() * ROUNDS) as u64
}

impl Runner<'_> {
    /// Every other round runs backwards, so that no subject always follows the same one. A subject
    /// that fails is dropped, and the others go on.
    fn alternate(&mut self, group: &mut Group, limits: Limits) -> Result<(), Interrupted> {
        for series in group.series.iter_mut().filter(|series| series.subject.shares_server) {
            self.find_server(series)?;
        }
        let usual_timeout = Duration::from_secs(limits.round) + group.job().duration * 4;
        let timeout = self.rounds.timeout.unwrap_or(usual_timeout);
        let last_step = self.bar.position() + steps(group);
        let (start, mut done) = (Instant::now(), 0);
        while group.series.iter().any(Series::is_running)
            && self.goes_on(group, done, start, limits)
        {
            let mut order = group.series.iter_mut().filter(|it| it.is_running()).collect_vec();
            if done % 2 == 1 {
                order.reverse();
            }
            let mut samples = Vec::new();
            for series in order {
                self.bar.set_message(format!("{}: {}", group.title, series.subject.name));
                self.bar.set_position(last_step.min(self.bar.position() + 1));
                let Ok(sample) = self.measure(series, timeout) else {
                    group.remark = Some("interrupted".into());
                    return Err(Interrupted);
                };
                samples.extend(sample.map(|sample| (series, sample)));
            }
            // A round counts only once every subject has had it, because its figures are paired.
            for (series, sample) in samples {
                series.latency.add(&sample.latency);
                series.rounds.push(sample.figures);
            }
            done += 1;
        }
        for series in group.series.iter_mut().filter(|it| self.rounds.syscalls && it.is_running()) {
            self.bar.set_message(format!("{}: {}", group.title, series.subject.name));
            let calls = syscalls::count(series, &self.launcher, timeout);
            self.launcher.check()?;
            match calls {
                Ok(calls) => series.syscalls = calls,
                Err(why) => series.failure = Some(format!("while counting system calls: {why:#}")),
            }
        }
        self.bar.set_position(last_step);
        Ok(())
    }

    /// Whether to take another round. If not, it leaves a remark where the reason is worth saying.
    fn goes_on(&self, group: &mut Group, done: usize, start: Instant, limits: Limits) -> bool {
        let Rounds { count, precision, patience, .. } = *self.rounds;
        let elapsed = start.elapsed();
        let next_ends_within = |time| done == 0 || elapsed + elapsed / done as u32 <= time;
        let has_enough = done >= count.unwrap_or(ROUNDS);
        let Some(precision) = precision else {
            let has_time = count.is_some() || next_ends_within(Duration::from_secs(limits.group));
            group.remark = (!has_enough && !has_time).then(|| "--rounds takes more".into());
            return !has_enough && has_time;
        };
        let (margin, goal) = (group.margin(), table::percent(precision));
        if has_enough && margin.is_some_and(|margin| margin <= precision) {
            group.remark = Some(format!("reached ±{goal}"));
            return false;
        }
        let patience = patience.unwrap_or(Duration::from_secs(60));
        if done < count.unwrap_or(0) || (done < MOST_ROUNDS && next_ends_within(patience)) {
            return true;
        }
        let margin = margin.map_or("unknown".into(), |it| format!("±{}", table::percent(it)));
        let failure = format!("could not reach ±{goal} within {patience:?} (--patience)");
        group.remark = Some(format!("{failure}: the margin is {margin}"));
        false
    }

    /// Takes one round of one subject. If that gives no sample, its earlier rounds are dropped too.
    fn measure(&self, series: &mut Series, limit: Duration) -> Result<Option<Sample>, Interrupted> {
        let core_ns = cpus::round_trip(series.job.cpus);
        let worker = Worker::start(&series.job, series.subject.program.as_deref(), &[]);
        let outcome = worker.and_then(|mut worker| self.launcher.wait(&mut worker, limit));
        self.launcher.check()?;
        match outcome {
            Ok(Outcome::Done(sample)) => return Ok(Some(sample.with("core_ns", core_ns))),
            Ok(Outcome::Skipped(why)) => series.skipped = Some(why),
            Err(error) => series.failure = Some(format!("{error:#}")),
        }
        (series.rounds, series.latency) = Default::default();
        Ok(None)
    }

    /// Gives a job the address of its subject's shared server, which is started on first use.
    fn find_server(&mut self, series: &mut Series) -> Result<(), Interrupted> {
        let server = self.servers.entry(series.subject.name.clone()).or_insert_with(|| {
            let job = Job { variant: START_SERVER.into(), ..series.job.clone() };
            let mut worker = Worker::start(&job, series.subject.program.as_deref(), &[])?;
            let figures = match self.launcher.wait(&mut worker, SERVER_TIMEOUT)? {
                Outcome::Done(sample) => sample.figures,
                Outcome::Skipped(why) => bail!(why),
            };
            Ok((["port", "pid"].iter().filter_map(|&name| figures.get(name)).join(" "), worker))
        });
        self.launcher.check()?;
        match server {
            Ok((address, _)) => series.job.address.clone_from(address),
            Err(error) => series.failure = Some(format!("{error:#}")),
        }
        Ok(())
    }
}
