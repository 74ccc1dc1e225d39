//! The logarithmic axes of curves.

use itertools::{Itertools, iproduct};
use nearwire_wire::units::format_size;

use crate::table;

#[derive(Clone, Copy)]
pub struct Axis {
    pub name: &'static str,
    /// The ticks are its powers.
    base: f64,
    /// Whether a short axis also has ticks at 2 and 5 times each power.
    subdivides: bool,
    pub label: fn(f64) -> String,
}

impl Axis {
    pub fn sizes() -> Self {
        let label = |bytes: f64| format_size(bytes.round() as usize);
        Self { name: "message size", base: 4.0, subdivides: false, label }
    }

    pub fn counts(name: &'static str) -> Self {
        Self { name, base: 10.0, subdivides: true, label: |count| trim(table::count(count)) }
    }

    pub fn times(name: &'static str) -> Self {
        Self { label: |ns| trim(table::time(ns)), ..Self::counts(name) }
    }

    pub fn doublings(name: &'static str) -> Self {
        Self { base: 2.0, subdivides: false, ..Self::counts(name) }
    }

    /// The value N on it is the percentile that one message in N exceeds, so 100 is p99.
    pub fn percentiles() -> Self {
        let label = |one_in: f64| format!("p{}", (1e6 - 1e6 / one_in).round() / 1e4);
        Self { name: "percentile", base: 10.0, subdivides: false, label }
    }

    /// Round values that reach from below `low` to above `high`. The small margins keep a rounding
    /// error from adding a tick when an end is itself round.
    pub fn ticks(&self, low: f64, high: f64) -> Vec<f64> {
        let lowest = (low.log(self.base) + 1e-9).floor() as i32;
        let highest = (high.log(self.base) - 1e-9).ceil() as i32;
        let steps = &[1.0, 2.0, 5.0][..if self.subdivides && high / low < 300.0 { 3 } else { 1 }];
        let tick = |(power, step)| step * self.base.powi(power);
        let all = iproduct!(lowest..=highest, steps.iter().copied()).map(tick).collect_vec();
        let first = all.iter().rposition(|&tick| tick <= low * 1.0001).unwrap_or(0);
        let last = all.iter().position(|&tick| tick >= high * 0.9999).unwrap_or(all.len() - 1);
        all[first..=last.max(first)].to_vec()
    }
}

/// `1.00 µs` as `1 µs`.
fn trim(text: String) -> String {
    text.replace(".00", "").replace(".0", "")
}
