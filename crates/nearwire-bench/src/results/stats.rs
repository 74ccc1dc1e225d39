//! Summaries of rounds, and how sure they are.
//!
//! A round's time is far from normal: it has outliers, and on a virtual machine two modes. So
//! intervals come from ranks wherever there are enough rounds for that.

use itertools::{Itertools, iproduct};

/// A middle value with a range around it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    /// The lower end.
    pub low: f64,
    /// The median.
    pub median: f64,
    /// The upper end.
    pub high: f64,
}

impl Spread {
    /// Half of the range, as a share of the median.
    pub fn margin(&self) -> f64 {
        (self.high - self.low) / 2.0 / self.median
    }

    /// For the interval of a ratio: whether it leaves open which side is ahead.
    pub fn is_tie(&self) -> bool {
        self.low <= 1.0 && 1.0 <= self.high
    }
}

/// Student's t for 95%, with 1 to 4 degrees of freedom.
const STUDENT: [f64; 4] = [12.706, 4.303, 3.182, 2.776];

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    values.into_iter().sorted_by(f64::total_cmp).collect()
}

/// The quartiles of `values`, interpolated. `None` if there are no values.
pub fn spread(values: impl IntoIterator<Item = f64>) -> Option<Spread> {
    let sorted = sorted(values);
    let last = sorted.len().checked_sub(1)?;
    let quantile = |q: f64| {
        let at = q * last as f64;
        let (below, above) = (sorted[at.floor() as usize], sorted[at.ceil() as usize]);
        below + (above - below) * at.fract()
    };
    Some(Spread { low: quantile(0.25), median: quantile(0.5), high: quantile(0.75) })
}

/// The median of `values`.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    spread(values).map(|spread| spread.median)
}

pub(crate) fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// The median of positive `values`, with its 95% confidence interval. From 6 values on that is the
/// sign test's. For 2 to 5 it is Student's, on their logarithms.
pub fn interval(values: &[f64]) -> Option<Spread> {
    let (sorted, count) = (sorted(values.iter().copied()), values.len());
    let median = median(values.iter().copied())?;
    if let Some(outside) = sign_rank(count).checked_sub(1) {
        return Some(Spread { low: sorted[outside], median, high: sorted[count - 1 - outside] });
    }
    let logs: Vec<_> = values.iter().map(|value| value.ln()).collect();
    let (centre, n) = (mean(&logs)?, count as f64);
    let variance = logs.iter().map(|log| (log - centre).powi(2)).sum::<f64>() / (n - 1.0);
    let reach = STUDENT.get(count.checked_sub(2)?)? * (variance / n).sqrt();
    Some(Spread { low: (centre - reach).exp(), median, high: (centre + reach).exp() })
}

/// The [`interval`] of paired ratios, unless they are too few to tell even a factor of 2 from a tie.
pub fn verdict(ratios: &[f64]) -> Option<Spread> {
    interval(ratios)
        .filter(|found| ratios.len() >= 6 || !found.is_tie() || found.high < 4.0 * found.low)
}

/// The largest k for which fewer than k heads in `count` tosses has a chance of at most 2.5%.
fn sign_rank(count: usize) -> usize {
    let (mut log_chance, mut tail) = (-(count as f64) * std::f64::consts::LN_2, 0.0);
    let within = |&heads: &usize| {
        tail += log_chance.exp();
        log_chance += ((count - heads) as f64 / (heads + 1) as f64).ln();
        tail <= 0.025
    };
    (0..count).take_while(within).count()
}

/// `a / b`, round by round.
pub fn ratios(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a / b).collect()
}

/// `a / b` for rounds that were not taken in pairs, with its 95% confidence interval: the median
/// of all ratios between them, and the Mann-Whitney test's bounds. `None` with too few rounds.
pub fn unpaired_ratio(a: &[f64], b: &[f64]) -> Option<Spread> {
    // Every pair is formed, so long series are thinned.
    let thin = |all: &[f64]| all.iter().copied().step_by(all.len() / 1000 + 1).collect_vec();
    let (a, b) = (thin(a), thin(b));
    let all = sorted(iproduct!(&a, &b).map(|(a, b)| a / b));
    let pairs = all.len() as f64;
    let rank = pairs / 2.0 - 1.96 * (pairs * (a.len() + b.len() + 1) as f64 / 12.0).sqrt();
    let outside = (rank as usize).checked_sub(1)?;
    Some(Spread { low: all[outside], high: all[all.len() - 1 - outside], median: median(all)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_match_known_values() {
        let quartiles = Spread { low: 1.75, median: 2.5, high: 3.25 };
        assert_eq!(spread([4.0, 1.0, 3.0, 2.0]), Some(quartiles));
        assert_eq!(spread([7.0]), Some(Spread { low: 7.0, median: 7.0, high: 7.0 }));
        assert_eq!((spread([]), mean(&[]), mean(&[1.0, 2.0, 6.0])), (None, None, Some(3.0)));
    }

    #[test]
    fn the_medians_interval_has_the_ranks_of_the_sign_tests_table() {
        let small = [(6, 1, 6), (8, 1, 8), (9, 2, 8), (12, 3, 10), (20, 6, 15)];
        for (count, low, high) in small.into_iter().chain([(100, 40, 61), (10_000, 4902, 5099)]) {
            let found = interval(&(1..=count).rev().map(f64::from).collect::<Vec<_>>()).unwrap();
            assert_eq!((found.low, found.high), (low.into(), high.into()), "{count} values");
        }
    }

    #[test]
    fn few_rounds_get_students_interval_and_one_gets_none() {
        // The logarithms are 1, 2 and 3: their mean is 2, and its standard error 1/√3.
        let found = interval(&[1.0, 2.0, 3.0].map(f64::exp)).unwrap();
        assert!((found.low.ln() + 0.4843).abs() < 1e-3 && (found.high.ln() - 4.4843).abs() < 1e-3);
        assert_eq!((interval(&[1.0]), interval(&[]), verdict(&[15.0, 40.0])), (None, None, None));
        assert!(verdict(&[0.99, 1.01]).unwrap().is_tie());
        assert!(!verdict(&[39.0, 40.0]).unwrap().is_tie());
    }

    #[test]
    fn the_unpaired_interval_has_the_ranks_of_the_mann_whitney_table() {
        // The critical values of U are 0, 2, 8 and 23. Here the ratios are 1, 2, 3 and so on.
        for (count, critical) in [(4, 0), (5, 2), (7, 8), (10, 23)] {
            let a: Vec<_> = (0..count).map(|i| f64::from(i * count).exp2()).collect();
            let b: Vec<_> = (0..count).map(|j| f64::from(-j).exp2()).collect();
            let found = unpaired_ratio(&a, &b).unwrap();
            assert_eq!(found.low.log2(), f64::from(critical));
            assert_eq!(found.high.log2(), f64::from(count * count - 1 - critical));
        }
        assert_eq!(unpaired_ratio(&[1.0; 3], &[1.0; 3]), None);
    }

    #[test]
    fn equal_subjects_tie_at_least_19_times_in_20_and_unequal_ones_do_not() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut ties = |rounds, slower: f64| {
            let mut time = |mode: f64| mode * (1.0 + random.f64() / 10.0);
            let modes = || [1.0, 4.0].into_iter().cycle().take(rounds);
            let mut ratios = || modes().map(|mode| time(mode) * slower / time(mode)).collect_vec();
            (0..2000).filter(|_| interval(&ratios()).unwrap().is_tie()).count()
        };
        assert!([3, 7, 30].iter().all(|&rounds| ties(rounds, 1.0) > 1880));
        assert_eq!(ties(7, 1.2), 0);
    }
}
