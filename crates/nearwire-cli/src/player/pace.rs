//! When each message of a replay is due, and waiting for that moment.

use std::time::Duration;

use anyhow::Result;
use nearwire_sys::clock::monotonic;

use crate::stop;

const MILLISECOND: u64 = 1_000_000;
/// A sleep ends this long before a message is due, since waking takes up to about that long.
const SPIN: u64 = MILLISECOND / 4;
const LONGEST_SLEEP: u64 = 100 * MILLISECOND;
/// A replay that is further behind goes on from where it is, and does not send a burst to catch up.
const MOST_BEHIND: u64 = 100 * MILLISECOND;
/// The pause before a recording is played again, if all its messages have one time.
const LOOP_PAUSE: u64 = 1000 * MILLISECOND;

/// How many times as fast as it was recorded. `max` is infinite.
#[derive(Clone, Copy)]
pub struct Speed(f64);

impl Speed {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("max") {
            return Ok(Self(f64::INFINITY));
        }
        let factor = text.parse().ok().filter(|factor: &f64| factor.is_finite() && *factor > 0.0);
        factor.map(Self).ok_or_else(|| "it is a number above 0, such as 0.5 or 2, or max".into())
    }
}

/// All times are in nanoseconds.
pub struct Pace {
    speed: f64,
    /// When the first message of this pass was due, on the monotonic clock.
    start: u64,
    /// The first and the latest log time of this pass, and its messages so far.
    pass: Option<(u64, u64, u64)>,
}

impl Pace {
    pub fn new(Speed(speed): Speed) -> Self {
        Self { speed, start: 0, pass: None }
    }

    /// Waits until the message with this log time is due. Ten times a second it tells `on_sleep`
    /// how long is left.
    pub fn wait_for(&mut self, log_time: u64, mut on_sleep: impl FnMut(Duration)) -> Result<()> {
        stop::check()?;
        if self.speed.is_infinite() {
            return Ok(());
        }
        if self.pass.is_none() {
            self.start = self.start.max(monotonic());
        }
        let (first, latest, messages) = self.pass.get_or_insert((log_time, log_time, 0));
        (*latest, *messages) = (log_time.max(*latest), *messages + 1);
        let due = self.start.saturating_add(((*latest - *first) as f64 / self.speed) as u64);
        loop {
            let now = monotonic();
            match due.checked_sub(now) {
                Some(left) if left > SPIN => {
                    on_sleep(Duration::from_nanos(left));
                    std::thread::sleep(Duration::from_nanos((left - SPIN).min(LONGEST_SLEEP)));
                    stop::check()?;
                }
                Some(_) => std::hint::spin_loop(),
                None => {
                    self.start += if now - due > MOST_BEHIND { now - due } else { 0 };
                    return Ok(());
                }
            }
        }
    }

    /// Makes the next pass start after the mean time between two messages of this one.
    pub fn rewind(&mut self) {
        let Some((first, last, messages)) = self.pass.take() else { return };
        let span = last - first;
        let pause = if span == 0 { LOOP_PAUSE } else { span / (messages - 1) };
        self.start = self.start.saturating_add(((span as f64 + pause as f64) / self.speed) as u64);
    }
}
