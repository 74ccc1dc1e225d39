//! Waiting out a lack of descriptors or memory, or the absence of a peer.

use std::fmt::Display;
use std::time::{Duration, Instant};

use crate::error::report;

const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(50);
const REPORT_EVERY: Duration = Duration::from_secs(60);

/// Pauses between tries after an `Exhausted` error. Descriptors come back when peers leave, and the
/// peers that wait lose nothing. The library cannot tell when that happens, so a command tries
/// again.
#[derive(Default)]
pub struct Backoff {
    pause: Duration,
    reported: Option<Instant>,
}

impl Backoff {
    /// Reports the error at most once a minute, and sleeps twice as long as the last time.
    pub fn pause_after(&mut self, error: &impl Display) {
        if self.reported.is_none_or(|then| then.elapsed() >= REPORT_EVERY) {
            self.reported = Some(Instant::now());
            report(error);
        }
        self.pause = (2 * self.pause).clamp(MIN_PAUSE, MAX_PAUSE);
        std::thread::sleep(self.pause);
    }

    /// Goes back to short pauses after a message, since more may follow soon.
    pub fn reset(&mut self) {
        self.pause = Duration::ZERO;
    }
}
