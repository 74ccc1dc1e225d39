//! Summaries of rounds.

use serde::Serialize;

/// The middle of some values, and the range of their middle half.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    /// The first quartile.
    pub low: f64,
    /// The median.
    pub median: f64,
    /// The third quartile.
    pub high: f64,
}

/// The quartiles of `values`, interpolated. `None` if there are no values.
pub fn spread(values: impl IntoIterator<Item = f64>) -> Option<Spread> {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    let quantile = |q: f64| {
        let at = q * last as f64;
        let (below, above) = (sorted[at.floor() as usize], sorted[at.ceil() as usize]);
        below + (above - below) * at.fract()
    };
    Some(Spread { low: quantile(0.25), median: quantile(0.5), high: quantile(0.75) })
}

/// The spread of `a / b`, taken round by round.
pub fn paired_ratio(a: &[f64], b: &[f64]) -> Option<Spread> {
    spread(a.iter().zip(b).map(|(a, b)| a / b))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_match_known_values() {
        assert_eq!(
            spread([4.0, 1.0, 3.0, 2.0]),
            Some(Spread { low: 1.75, median: 2.5, high: 3.25 })
        );
        assert_eq!(spread([7.0]), Some(Spread { low: 7.0, median: 7.0, high: 7.0 }));
        assert_eq!(spread([]), None);
    }
}
