//! Telling the user how many messages a subscriber has missed.

use std::time::{Duration, Instant};

use nearwire::Subscriber;
use nearwire_wire::units::counted;

use crate::error::report;

#[derive(Default)]
pub struct Losses {
    reported: u64,
    last: Option<Instant>,
}

impl Losses {
    /// A subscriber that keeps missing messages says so this often.
    pub const REPORT_EVERY: Duration = Duration::from_secs(1);

    /// Whether some have not been reported yet.
    pub fn is_behind(&self, subscriber: &Subscriber) -> bool {
        subscriber.missed() > self.reported
    }

    pub fn report_if_due(&mut self, subscriber: &Subscriber) {
        if self.last.is_none_or(|last| last.elapsed() > Self::REPORT_EVERY) {
            self.report(subscriber);
        }
    }

    pub fn report(&mut self, subscriber: &Subscriber) {
        let total = subscriber.missed();
        let missed = total - self.reported;
        self.reported = total;
        if missed > 0 {
            let first = self.last.replace(Instant::now()).is_none();
            let remedy =
                if first { "\n  raise ?depth, or miss none with ?overflow=block" } else { "" };
            let address = subscriber.address().redacted();
            report(format_args!("{address}: missed {}{remedy}", counted(missed, "message")));
        }
    }
}
