//! Plain sentences, drawn from the tables and from what each scheme can do. Every figure in them is
//! a table's cell, so that the two cannot disagree.

use itertools::Itertools;
use nearwire::Capabilities;

use super::column::{self, Column};
use super::section::Section;
use crate::results::run::{Group, Series};

/// Advice names a slower subject if the fastest has this many times its tail or its CPU time.
const MUCH_MORE: f64 = 1.5;

/// The column that shows how fast a subject is, and a phrase with `{}` in the place of its cell.
#[derive(Clone, Copy)]
pub struct Speed(pub Column, pub &'static str);

pub const MEDIAN: Speed = Speed(column::PERCENTILES[0], "a median of {}");

impl Speed {
    pub fn of(self, series: &Series) -> Option<String> {
        let Self(Column(_, cell), phrase) = self;
        Some(phrase.replace("{}", &cell(series)?))
    }
}

/// A column that counts beside speed, in which less is better.
#[derive(Clone, Copy)]
pub struct Cost {
    pub column: Column,
    /// The number in its cell.
    pub value: fn(&Series) -> Option<f64>,
    /// What a user gains by less of it, to follow "For".
    pub aim: &'static str,
}

pub const TAIL: Cost = Cost {
    column: column::PERCENTILES[1],
    value: |series| column::percentile_ns(series, 0.99, "p99_ns"),
    aim: "a shorter tail",
};

impl Cost {
    /// The CPU time of both sides for one message, in the column with this title.
    pub const fn cpu(title: &'static str) -> Self {
        Self { column: column::cpu(title), value: |it| it.median("cpu_ns"), aim: "less CPU time" }
    }

    /// The column's title and a subject's cell.
    pub fn of(&self, series: &Series) -> Option<String> {
        let Column(title, cell) = self.column;
        Some(format!("{title} {}", cell(series)?))
    }

    /// Names the choice that costs least, if `fastest` costs much more.
    fn alternative(&self, fastest: &Series, choices: &[&Series], speed: Speed) -> Option<String> {
        let costs = choices.iter().filter_map(|&series| Some(((self.value)(series)?, series)));
        let (least, cheapest) = costs.min_by(|a, b| a.0.total_cmp(&b.0))?;
        if (self.value)(fastest)? <= least * MUCH_MORE || std::ptr::eq(cheapest, fastest) {
            return None;
        }
        let (name, cost, speed) = (&cheapest.subject.name, self.of(cheapest)?, speed.of(cheapest)?);
        Some(format!(" For {}, use {name}, at {speed} ({cost}).", self.aim))
    }
}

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
    /// Names the fastest, the kinds that tie with it, and the first that does not. For each of
    /// `costs`, it also names a subject that does much better. The group's table must have all
    /// these columns.
    pub fn advise_fastest(&mut self, group: &Group, work: &str, speed: Speed, costs: &[Cost]) {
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
        let Some(figure) = speed.of(best) else { return };

        let mut sentence = format!("For {work}, {} is fastest at {figure}", best.subject.name);
        let own_costs = costs.iter().filter_map(|cost| cost.of(best)).join(", ");
        if !own_costs.is_empty() {
            sentence += &format!(" ({own_costs})");
        }
        let ties = rivals.iter().filter(|rival| is_tied(rival, best));
        let tied = ties.map(|rival| rival.subject.kind()).unique().collect_vec();
        if !tied.is_empty() {
            sentence += &format!(", in a tie with {}", tied.join(", "));
        }
        if let Some(next) = rivals.iter().find(|rival| !tied.contains(&rival.subject.kind()))
            && let Some(figure) = speed.of(next)
        {
            sentence += &format!("; {} is next at {figure}", next.subject.name);
            if next.interval_against(best).is_none() {
                sentence += ", in too few rounds to be sure";
            }
        }
        sentence.push('.');
        sentence.extend(costs.iter().filter_map(|cost| cost.alternative(best, &choices, speed)));
        self.advice.push(sentence);
    }

    /// For each thing that a program may need besides speed, names the fastest scheme that has it.
    pub fn advise_by_need(&mut self, group: &Group, speed: Speed) {
        let choices = choices(group);
        let mut advise = |need: &str, has: fn(Capabilities) -> bool| {
            let mut able = choices.iter().filter(|series| series.subject.has_scheme(has));
            let Some(fastest) = able.find(|series| has_no_options(series)) else { return };
            let sentence = |figure| format!("To {need}, use {} ({figure}).", fastest.subject.name);
            self.advice.extend(speed.of(fastest).map(sentence));
        };
        advise("tell a peer's crash from its close", |can| can.tells_death);
        advise("keep messages while neither side runs", |can| can.persistent);
        advise("share one queue among several receivers", |can| can.many_receivers);
        advise("reach another machine", |can| can.network);
    }
}
