//! Waiting out a lack of descriptors or memory.

use std::time::{Duration, Instant};

use crate::complain;

/// The first and the longest pause.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(50)];
const REPORT_EVERY: Duration = Duration::from_secs(60);

/// Peers that leave give descriptors back, and those that wait lose nothing. The library gives no
/// notice of that, so a command pauses and asks again.
#[derive(Default)]
pub struct Shortage {
    pause: Duration,
    reported: Option<Instant>,
}

impl Shortage {
    pub fn endure(&mut self, error: &nearwire::Error) {
        if self.reported.is_none_or(|then| then.elapsed() >= REPORT_EVERY) {
            self.reported = Some(Instant::now());
            complain(error);
        }
        self.pause = (2 * self.pause).clamp(PAUSES[0], PAUSES[1]);
        std::thread::sleep(self.pause);
    }

    /// A message has come, so the peers that are connected may have more soon.
    pub fn ease(&mut self) {
        self.pause = Duration::ZERO;
    }
}
