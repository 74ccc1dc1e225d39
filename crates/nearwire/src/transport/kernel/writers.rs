//! Who can have written to a pipe, a datagram socket or a queue, which do not name their senders.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nearwire_sys::clock::Tick;

use crate::message::peer::Source;

/// The least time between two checks of an object's permissions, each of which is a system call.
const CHECK_GAP: Duration = Duration::from_millis(50);

/// Whoever may write to `file` now.
pub fn writers_of(file: impl AsFd) -> Source {
    let found = rustix::fs::fstat(file);
    found.map(|found| Source::writers_of(found.st_uid, found.st_mode)).unwrap_or_default()
}

/// Notices when an object is opened to other users. Their messages can stay in it after it is closed
/// to them again, so that is final.
#[derive(Debug)]
pub struct PrivacyCheck {
    is_private: bool,
    /// The tick in which the precise clock was last read, and when the last check was.
    tick: Tick,
    checked: Option<Instant>,
}

impl PrivacyCheck {
    pub fn new(writers: Source) -> Self {
        Self { is_private: writers.is_trusted, tick: Tick::STALE, checked: None }
    }

    /// Whether only this user has ever been seen to have access. It calls `writers` now and then.
    #[inline]
    pub fn is_private(&mut self, writers: impl FnOnce() -> Source) -> bool {
        let now = Tick::now();
        let is_new_tick = self.is_private && std::mem::replace(&mut self.tick, now) != now;
        if is_new_tick && self.checked.is_none_or(|at| at.elapsed() >= CHECK_GAP) {
            self.checked = Some(Instant::now());
            self.is_private = writers().is_trusted;
        }
        self.is_private
    }
}
