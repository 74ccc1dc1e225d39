//! Runs the subjects of each group in alternating rounds.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use crate::job::Outcome;
use crate::launch::{Interrupted, Launcher};
use crate::results::{Group, Series};
use crate::{experiments, machine, syscalls, table};

/// With 10, the interval of a median leaves out one outlier at each end, and has 98% confidence.
const ROUNDS: usize = 10;
/// No group has more, whatever its precision.
pub const MOST_ROUNDS: usize = 100_000;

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

/// Measures every group, with a progress bar if standard error is a terminal. False after Ctrl-C.
pub fn alternate_all(groups: &mut [Group], rounds: &Rounds) -> Result<bool> {
    let launcher = Launcher::new()?;
    if rounds.syscalls {
        syscalls::check()?;
    }
    let bar =
        ProgressBar::new(groups.iter().map(|group| (group.series.len() * ROUNDS) as u64).sum());
    bar.set_style(ProgressStyle::with_template("{bar:30} {percent:>3}% {elapsed:>3}  {wide_msg}")?);
    let alone = groups.windows(2).all(|pair| pair[0].job().experiment == pair[1].job().experiment);
    let mut rabbit: Option<Result<experiments::broker::Rabbit>> = None;
    let finished = groups.iter_mut().try_for_each(|group| {
        experiments::broker::prepare(group, &mut rabbit);
        let end = bar.position() + (group.series.len() * ROUNDS) as u64;
        let measured = alternate(group, rounds, alone, &launcher, &|series| {
            bar.set_message(format!(
                "{}: {}",
                (experiments::title)(&series.job),
                series.subject.name
            ));
            bar.set_position((bar.position() + 1).min(end));
        });
        bar.set_position(end);
        measured
    });
    bar.finish_and_clear();
    groups
        .iter_mut()
        .flat_map(|group| &mut group.series)
        .for_each(|series| series.job.address.clear());
    Ok(finished.is_ok())
}

/// Every other round runs backwards, so that no subject always follows the same one. A subject
/// that fails is dropped, and the others go on. An experiment that runs `alone` has more time.
fn alternate(
    group: &mut Group,
    rounds: &Rounds,
    alone: bool,
    launcher: &Launcher,
    show: &dyn Fn(&Series),
) -> Result<(), Interrupted> {
    let (start, mut done) = (Instant::now(), 0);
    let experiment = experiments::find(&group.job().experiment);
    let limit = rounds.timeout.unwrap_or(
        experiment.map_or(Duration::ZERO, |found| found.timeout) + group.job().duration * 4,
    );
    let allowed =
        experiment.map_or(Duration::MAX, |found| found.group_time * if alone { 3 } else { 1 });
    while group.series.iter().any(is_running)
        && goes_on(group, rounds, done, start.elapsed(), allowed)
    {
        let mut order: Vec<_> =
            group.series.iter_mut().filter(|series| is_running(series)).collect();
        if done % 2 == 1 {
            order.reverse();
        }
        let round = order.into_iter().try_for_each(|series| {
            show(series);
            measure(series, launcher, limit)
        });
        if round.is_err() {
            // Half a round has no pairs.
            group.series.iter_mut().for_each(|series| series.rounds.truncate(done));
            group.remark = Some("interrupted".into());
            return round;
        }
        done += 1;
    }
    for series in group.series.iter_mut().filter(|series| rounds.syscalls && is_running(series)) {
        show(series);
        match syscalls::count(series, launcher, limit)? {
            Ok(calls) => series.syscalls = Some(calls),
            Err(error) => series.failure = Some(format!("while counting system calls: {error:#}")),
        }
    }
    Ok(())
}

fn is_running(series: &Series) -> bool {
    series.failure.is_none() && series.skipped.is_none()
}

/// Whether to take another round. If not, it says why where that is worth saying.
fn goes_on(
    group: &mut Group,
    rounds: &Rounds,
    done: usize,
    elapsed: Duration,
    allowed: Duration,
) -> bool {
    let fits = |time| done == 0 || elapsed + elapsed / done as u32 <= time;
    let wanted = rounds.count.unwrap_or(ROUNDS);
    let Some(precision) = rounds.precision else {
        let cut = done < wanted && rounds.count.is_none() && !fits(allowed);
        group.remark = cut.then(|| "--rounds takes more".into());
        return done < wanted && !cut;
    };
    let (margin, goal) = (group.margin(), table::percent(precision));
    let patience = rounds.patience.unwrap_or(Duration::from_secs(60));
    group.remark = Some(match margin {
        Some(margin) if done >= wanted && margin <= precision => format!("reached ±{goal}"),
        _ if (done < MOST_ROUNDS && fits(patience))
            || rounds.count.is_some_and(|count| done < count) =>
        {
            return true;
        }
        _ => {
            let margin =
                margin.map_or("unknown".into(), |margin| format!("±{}", table::percent(margin)));
            format!(
                "could not reach ±{goal} within {patience:?} (--patience): the margin is {margin}"
            )
        }
    });
    false
}

fn measure(series: &mut Series, launcher: &Launcher, limit: Duration) -> Result<(), Interrupted> {
    let distance = machine::distance(series.job.cpus);
    match launcher.run(&series.job, series.subject.program.as_deref(), &[], limit)? {
        Ok(Outcome::Done(mut sample)) => {
            sample.figures.extend(distance.map(|ns| ("core_ns".into(), ns)));
            series.latency.add(&sample.latency);
            series.rounds.push(sample.figures);
            return Ok(());
        }
        Ok(Outcome::Skipped(why)) => series.skipped = Some(why),
        Err(error) => series.failure = Some(format!("{error:#}")),
    }
    (series.rounds, series.latency) = Default::default();
    Ok(())
}
