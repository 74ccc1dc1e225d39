//! Round trips on CPUs that other work wants too.

use anyhow::Result;
use itertools::Itertools;
use nearwire_wire::units::format_size;

use super::experiment::Experiment;
use super::pingpong;
use crate::report::{axis::Axis, section::Section};
use crate::results::job::{Job, Sample};
use crate::results::{run::Group, subject::Subject};
use crate::runner::{plan::Plan, rounds::Limits};
use crate::worker::{busy_loop, connection::Connection, follower};

pub(super) const BUSY: Experiment = Experiment {
    name: "busy",
    summary: "Round trips of 32 B (--sizes) beside busy loops: with one on each side's CPU, and with both sides and a loop on one CPU.",
    limits: Limits { group: 15, round: 60 },
    plan,
    explain,
};

const TWO_CPUS: &str = "two CPUs";
/// The variant in which both sides are on the same CPU.
pub const ONE_CPU: &str = "one CPU";

fn place(variant: &str) -> &str {
    if variant == ONE_CPU { "one busy CPU" } else { "two busy CPUs" }
}

fn plan(plan: &mut Plan<'_>) {
    let subjects = match plan.is_short() {
        true => ["shm", "pipe"].map(Subject::named).into(),
        false => [Subject::schemes(), vec![Subject::named("shm?wait=sleep")]].concat(),
    };
    let subjects = plan.choose(subjects);
    for size in plan.sizes(&[32]) {
        // A round must span many of the scheduler's time slices.
        let apart = plan.job(TWO_CPUS, size, 50);
        let together = Job { cpus: [apart.cpus[0]; 2], ..plan.job(ONE_CPU, size, 50) };
        let apart = (apart.cpus != together.cpus).then_some(apart);
        for job in apart.into_iter().chain([together]) {
            let title = format!("Round trip on {}, {}", place(&job.variant), format_size(size));
            plan.add(title, job, &subjects);
        }
    }
}

pub(super) fn measure<C: Connection>(job: &Job) -> Result<Sample> {
    if follower::is_leader() {
        job.cpus.iter().dedup().try_for_each(|&cpu| busy_loop::start(&[cpu]))?;
    }
    pingpong::measure::<C>(job)
}

fn explain(groups: &[&Group], section: &mut Section) {
    section.introduction = Some("Every time is there and back, while a process that never sleeps competes for each CPU in use. Subjects are compared by the mean, which includes the time slices that such a process takes.".into());
    section.rank(groups, &pingpong::COLUMNS);
    for group in groups.iter().filter(|group| group.job().size == groups[0].job().size) {
        section.plot_distribution(group, Axis::times("round trip"), |_| true);
        let (size, place) = (format_size(group.job().size), place(&group.job().variant));
        let work = format!("round trips of {size} on {place}");
        section.advise_fastest(group, &work, pingpong::MEAN, &pingpong::COSTS);
    }
}
