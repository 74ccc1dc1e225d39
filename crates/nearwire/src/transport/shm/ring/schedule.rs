//! How a writer notices that it sends at a steady rate, and when it will send next.
//!
//! The writer knows its times exactly, while the reader sees them blurred by its wake-ups. So the
//! writer predicts, and the reader can then [wake early](crate::wait::early_wake). Times are
//! nanoseconds on the monotonic clock.

/// A message that follows another within this time is part of the same burst. Only the first of a
/// burst is predicted.
const BURST_GAP: u64 = 100_000;
/// An interval is on time if it differs from the period by at most this fraction of it.
const TOLERANCE: u64 = 8;
/// An interval on time adds 1 to the score and any other takes 2 away. From `TRUSTED` on there are
/// predictions, which random intervals practically never reach.
const TRUSTED: u64 = 8;
const BEST: u64 = 24;

#[derive(Debug, Default)]
pub struct Schedule {
    last_message: u64,
    last_burst: u64,
    period: u64,
    score: u64,
    /// When the next burst would start, if the period holds.
    expected: u64,
}

impl Schedule {
    /// Notes that a message was sent `now`, and says when the next burst is due, if that is known.
    pub fn note(&mut self, now: u64) -> Option<u64> {
        if now.saturating_sub(std::mem::replace(&mut self.last_message, now)) >= BURST_GAP {
            self.start_burst(now);
        }
        self.is_trusted().then_some(self.expected)
    }

    pub fn is_trusted(&self) -> bool {
        self.score >= TRUSTED
    }

    fn start_burst(&mut self, now: u64) {
        let interval = now - std::mem::replace(&mut self.last_burst, now);
        let mut phase = now;
        if interval.abs_diff(self.period) <= self.period / TOLERANCE {
            self.score = (self.score + 1).min(BEST);
            // A running mean, which moves less the more intervals have agreed with it.
            self.period = (self.period * self.score + interval) / (self.score + 1);
            // A program that sleeps until fixed times is best predicted from the expected time, and
            // one that sleeps for a fixed length from the real one. The midpoint serves both.
            phase = now.midpoint(self.expected);
        } else {
            self.score = self.score.saturating_sub(2);
            if self.score == 0 {
                self.period = interval;
            }
        }
        self.expected = phase + self.period;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: u64 = 1_000_000;

    /// For each time but the first, by how much it was mispredicted.
    fn errors(times: impl Iterator<Item = u64>) -> Vec<Option<u64>> {
        let (mut schedule, mut due) = (Schedule::default(), None);
        let mut note =
            |now| std::mem::replace(&mut due, schedule.note(now)).map(|d| d.abs_diff(now));
        times.map(|time| note(3_000 * MILLISECOND + time)).skip(1).collect()
    }

    fn after(mut gap: impl FnMut(usize) -> u64) -> impl Iterator<Item = u64> {
        (0..).scan(0, move |time, index| {
            *time += gap(index);
            Some(*time)
        })
    }

    fn all_within(errors: &[Option<u64>], most: u64) -> bool {
        errors.iter().all(|error| error.is_some_and(|error| error <= most))
    }

    #[test]
    fn a_steady_rate_is_predicted_to_within_its_jitter() {
        let mut random = fastrand::Rng::with_seed(1);
        for period in [MILLISECOND, 33 * MILLISECOND, 1000 * MILLISECOND] {
            let fixed_times = errors((0..500).map(|n| n * period + random.u64(..20_000)));
            assert!(all_within(&fixed_times[12..], 25_000));
            let fixed_sleeps = errors(after(|_| period + random.u64(..20_000)).take(500));
            assert!(all_within(&fixed_sleeps[12..], 25_000));
        }
    }

    #[test]
    fn only_the_start_of_a_burst_is_predicted() {
        let errors = errors((0..300).map(|n| n / 3 * MILLISECOND + n % 3 * 5_000));
        assert!(errors[2..].iter().step_by(3).skip(12).all(|&error| error == Some(0)));
    }

    #[test]
    fn a_pause_costs_one_prediction_and_a_new_rate_is_learned() {
        let gap = |index| match index {
            50 => 400 * MILLISECOND,
            ..100 => MILLISECOND,
            _ => 5 * MILLISECOND,
        };
        let errors = errors(after(gap).take(200));
        assert!(all_within(&errors[50..99], 0) && all_within(&errors[125..], 0));
    }

    #[test]
    fn random_gaps_are_not_predicted() {
        let mut random = fastrand::Rng::with_seed(2);
        let exponential = errors(after(|_| (-random.f64().ln() * 1e6) as u64).take(20_000));
        let uniform = errors(after(|_| random.u64(..2 * MILLISECOND)).take(20_000));
        assert_eq!(exponential.iter().chain(&uniform).flatten().count(), 0);
    }
}
