//! The time, read once for each batch of completions.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

use http::HeaderValue;

use crate::protocol::response::text;

pub struct Clock {
    pub batch: u64,
    pub instant: Instant,
    time: SystemTime,
    /// For the `Date` header.
    pub date: HeaderValue,
}

impl Clock {
    pub fn new() -> Self {
        let time = SystemTime::now().max(UNIX_EPOCH);
        Self { batch: 0, instant: Instant::now(), time, date: date(time) }
    }

    pub fn begin_batch(&mut self) {
        let time = SystemTime::now().max(UNIX_EPOCH);
        let second =
            |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        if second(time) != second(self.time) {
            self.date = date(time);
        }
        self.batch += 1;
        self.instant = Instant::now();
        self.time = time;
    }
}

fn date(time: SystemTime) -> HeaderValue {
    text(httpdate::fmt_http_date(time))
}
