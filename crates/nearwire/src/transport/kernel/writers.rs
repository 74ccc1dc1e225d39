//! Who can have written to a pipe, a datagram socket or a queue, which do not name their senders.

use std::os::fd::AsFd;

use nearwire_sys::clock::Tick;

use crate::message::peer::Source;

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
    checked: Tick,
}

impl PrivacyCheck {
    pub fn new(writers: Source) -> Self {
        Self { is_private: writers.is_trusted, checked: Tick::STALE }
    }

    /// Whether only this user has ever been seen to have access. It calls `writers` once a tick.
    #[inline]
    pub fn is_private(&mut self, writers: impl FnOnce() -> Source) -> bool {
        if self.is_private && std::mem::replace(&mut self.checked, Tick::now()) != Tick::now() {
            self.is_private = writers().is_trusted;
        }
        self.is_private
    }
}
