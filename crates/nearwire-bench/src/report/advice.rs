//! Plain sentences, drawn from the figures and from what each scheme can do.

use itertools::Itertools;
use nearwire::Capabilities;

use super::section::Section;
use crate::results::run::{Group, Series};
use crate::results::stats;
use crate::table;

/// The subjects that a real program could choose and that lose nothing, fastest first.
fn choices(group: &Group) -> Vec<&Series> {
    let mut ranked = group.ranked();
    ranked.retain(|it| !it.subject.is_lower_bound && !it.subject.has_scheme(|can| !can.reliable));
    ranked
}

fn has_no_options(series: &Series) -> bool {
    series.subject.name == series.subject.kind()
}

fn is_tied(series: &Series, other: &Series) -> bool {
    series.interval_against(other).is_some_and(|ratio| ratio.is_tie())
}

impl Section {
    /// Names the fastest, the kinds that tie with it, and the first that does not. `figure` puts a
    /// time in words.
    pub fn advise_fastest(&mut self, group: &Group, work: &str, figure: impl Fn(f64) -> String) {
        let choices = choices(group);
        let [fastest, _, ..] = choices[..] else { return };
        let (same_kind, rivals): (Vec<&Series>, Vec<_>) =
            choices.iter().partition(|series| series.subject.kind() == fastest.subject.kind());
        // Options are worth advising only if they make a sure difference: if the subject without
        // them is slower than with them, or than a rival.
        let plain = same_kind.into_iter().find(|it| has_no_options(it) && is_tied(it, fastest));
        let beats = |a: &Series, b| a.interval_against(b).is_some_and(|ratio| ratio.high < 1.0);
        let is_beaten = |plain| rivals.iter().any(|rival| beats(rival, plain));
        let best = plain.filter(|plain| !is_beaten(plain)).unwrap_or(fastest);
        let Some(ns) = best.median("ns") else { return };

        let mut sentence =
            format!("For {work}, {} is fastest at {}", best.subject.name, figure(ns));
        let ties = rivals.iter().filter(|rival| is_tied(rival, best));
        let tied = ties.map(|rival| rival.subject.kind()).unique().collect_vec();
        if !tied.is_empty() {
            sentence += &format!(", in a tie with {}", tied.join(", "));
        }
        if let Some(next) = rivals.iter().find(|rival| !tied.contains(&rival.subject.kind()))
            && let Some(ratio) = stats::median(next.ratios(best, "ns")).map(table::count)
        {
            sentence += &format!("; {} takes {ratio} times as long", next.subject.name);
            if next.interval_against(best).is_none() {
                sentence += ", in too few rounds to be sure";
            }
        }
        self.advice.push(sentence + ".");
    }

    /// For each thing that a program may need besides speed, names the fastest scheme that has it.
    pub fn advise_by_need(&mut self, group: &Group, figure: impl Fn(f64) -> String) {
        let choices = choices(group);
        let mut advise = |need: &str, has: fn(Capabilities) -> bool| {
            let mut able = choices.iter().filter(|series| series.subject.has_scheme(has));
            let Some(fastest) = able.find(|series| has_no_options(series)) else { return };
            let sentence =
                |ns| format!("To {need}, use {} ({}).", fastest.subject.name, figure(ns));
            self.advice.extend(fastest.median("ns").map(sentence));
        };
        advise("tell a peer's crash from its close", |can| can.tells_death);
        advise("keep messages while neither side runs", |can| can.persistent);
        advise("share one queue among several receivers", |can| can.many_receivers);
        advise("reach another machine", |can| can.network);
    }
}
