//! When a named receiver is `Closed`.

use crate::options::Options;

/// The senders that have gone since `Closed` was last reported.
#[derive(Debug)]
pub struct Departures {
    /// What `?senders` asks for.
    expected: Option<usize>,
    count: usize,
    any_was_clean: bool,
}

impl Departures {
    pub fn new(options: &Options) -> Self {
        Self { expected: options.senders, count: 0, any_was_clean: false }
    }

    pub fn note(&mut self, was_clean: bool) {
        self.count += 1;
        self.any_was_clean |= was_clean;
    }

    /// Whether `Closed` is due, once no sender is connected or waits to be accepted.
    pub fn are_complete(&self) -> bool {
        self.expected.map_or(self.any_was_clean, |expected| self.count >= expected)
    }

    /// Starts counting again, after `Closed` was reported.
    pub fn reset(&mut self) {
        (self.count, self.any_was_clean) = (0, false);
    }
}
