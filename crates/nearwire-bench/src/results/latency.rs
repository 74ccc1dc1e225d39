//! Distributions of times.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// Records times without allocating.
pub(crate) struct Recorder(Histogram<u64>);

impl Default for Recorder {
    fn default() -> Self {
        Self(Histogram::new_with_bounds(1, 1 << 40, 2).expect("the bounds are valid"))
    }
}

impl Recorder {
    #[inline]
    pub fn record(&mut self, ns: u64) {
        self.0.saturating_record(ns);
    }

    pub fn finish(self) -> Latency {
        let middle = |bucket_end| self.0.median_equivalent(bucket_end);
        let buckets = self.0.iter_recorded();
        Latency(buckets.map(|it| (middle(it.value_iterated_to()), it.count_at_value())).collect())
    }
}

/// How often each time in nanoseconds occurred, to within 1%.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Latency(BTreeMap<u64, u64>);

impl Latency {
    pub(crate) fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(&ns, count)| *self.0.entry(ns).or_default() += count);
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.values().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// The time that this share of all do not exceed. `None` if there are too few to tell it from
    /// the longest.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let total = self.count() as f64;
        // The 1e-9 keeps a rounding error in the product from adding a whole rank.
        let rank = (share * total - 1e-9).ceil();
        if share > 0.5 && share < 1.0 && rank >= total {
            return None;
        }
        let mut seen = 0.0;
        self.0.iter().find_map(|(&ns, &count)| {
            seen += count as f64;
            (seen >= rank).then_some(ns as f64)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(times: impl Iterator<Item = u64>) -> Latency {
        let mut recorder = Recorder::default();
        times.for_each(|ns| recorder.record(ns));
        recorder.finish()
    }

    #[test]
    fn quantiles_are_by_nearest_rank_and_need_enough_times() {
        let mut latency = of(1..=50);
        assert_eq!(latency.quantile(0.99), None);
        latency.add(&of(51..=100));
        let quantiles = [0.5, 0.99, 0.999, 1.0].map(|share| latency.quantile(share));
        assert_eq!(quantiles, [Some(50.0), Some(99.0), None, Some(100.0)]);
        assert_eq!(Latency::default().quantile(0.5), None);
    }

    #[test]
    fn long_times_are_within_one_percent() {
        for ns in [257, 1000, 123_456, 9_876_543_210] {
            assert!((of([ns].into_iter()).quantile(0.5).unwrap() / ns as f64 - 1.0).abs() < 0.01);
        }
    }
}
