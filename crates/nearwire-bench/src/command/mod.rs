//! The steps of `nearwire bench`: plan a run, measure it, and explain it. Also `nearwire doctor`.

pub mod doctor;

use anyhow::Result;
use itertools::Itertools;

use crate::experiments::{self, ALL, SHORT};
use crate::report::section::Section;
use crate::report::{Report, column};
use crate::results::job::Job;
use crate::results::run::{Group, Run, Series};
use crate::results::subject::family;
use crate::runner::plan::{Plan, Settings};
use crate::runner::rounds::{self, Limits, Rounds};

/// Checks the settings, and gives the run that they come to, with no rounds yet.
pub fn plan(settings: &Settings) -> Result<Run> {
    let named = |name: &String| experiments::find(name).map_or(ALL.to_vec(), |one| vec![one]);
    let chosen = settings.experiments.iter().flat_map(named).unique_by(|it| it.name).collect_vec();
    let mut plan = Plan::new(settings)?;
    let short = SHORT.map(|(experiment, _)| experiment);
    for experiment in if plan.is_short() { &short[..] } else { &chosen } {
        plan.experiment = experiment.name;
        (experiment.plan)(&mut plan);
    }
    plan.finish()
}

/// Takes the rounds of a planned run. After Ctrl-C, it keeps those that were finished.
pub fn measure(run: &mut Run, rounds: &Rounds) -> Result<()> {
    let limits = if run.is_short { short_limits } else { full_limits };
    run.interrupted = !rounds::run(&mut run.groups, rounds, limits)?;
    let has_run = |series: &Series| !series.rounds.is_empty() || !series.is_running();
    run.groups.retain(|group| group.series.iter().any(has_run));
    let round_trips = run.series().flat_map(|series| series.figures("core_ns")).collect();
    run.machine.record_round_trips(round_trips);
    Ok(())
}

/// Takes alternating rounds of each group's subjects. It gives false after Ctrl-C.
pub fn alternate(groups: &mut [Group], rounds: &Rounds) -> Result<bool> {
    rounds::run(groups, rounds, full_limits)
}

fn full_limits(job: &Job) -> Limits {
    experiments::find(&job.experiment).map_or(Limits::default(), |experiment| experiment.limits)
}

fn short_limits(job: &Job) -> Limits {
    let found = SHORT.iter().find(|(experiment, _)| experiment.name == job.experiment);
    found.map_or(Limits::default(), |&(experiment, group)| Limits { group, ..experiment.limits })
}

/// Has each experiment explain its groups. One that this release lacks gets a table of times.
pub fn explain(run: &Run) -> Report<'_> {
    let groups = run.groups.iter().collect_vec();
    let mut sections = Vec::new();
    for groups in groups.chunk_by(|a, b| a.job().experiment == b.job().experiment) {
        let mut section =
            Section { name: groups[0].job().experiment.clone(), ..Section::default() };
        match experiments::find(&section.name) {
            Some(experiment) => (experiment.explain)(groups, &mut section),
            None => section.rank(groups, &[column::mean("time")]),
        }
        sections.push(section);
    }
    Report { run, sections }
}

/// What there is to run: each experiment with its subjects.
pub fn list() -> String {
    let indented = textwrap::Options::new(100).initial_indent("    ").subsequent_indent("    ");
    let mut entries = ALL.iter().map(|experiment| {
        let settings = Settings { experiments: vec![experiment.name.into()], ..Default::default() };
        let run = plan(&settings).unwrap_or_default();
        let subjects = run.series().map(|series| family(&series.subject.name)).unique().join(", ");
        let text = format!("{}\nSubjects: {subjects}", experiment.summary);
        format!("{}\n{}\n", experiment.name, textwrap::fill(&text, &indented))
    });
    entries.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_limits_of_the_default_run_add_up_to_under_a_minute() {
        let run = plan(&Settings::default()).unwrap();
        let seconds: u64 = run.groups.iter().map(|group| short_limits(group.job()).group).sum();
        assert!(run.is_short && (1..60).contains(&seconds), "{seconds}");
    }
}
