//! An amount that all threads share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// How much of something is in use, with its limit. The limit starts at 0.
#[derive(Default)]
pub struct Quota {
    limit: AtomicUsize,
    used: AtomicUsize,
}

/// A part of a quota, which goes back when this is dropped.
pub struct Share {
    quota: Arc<Quota>,
    amount: usize,
}

impl Quota {
    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// What is in use stays so, also above the new limit.
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    /// `None` if that much more would pass the limit.
    pub fn take(self: &Arc<Self>, amount: usize) -> Option<Share> {
        let more = |used: usize| used.checked_add(amount).filter(|&sum| sum <= self.limit());
        self.used.fetch_update(Relaxed, Relaxed, more).ok()?;
        Some(Share { quota: Arc::clone(self), amount })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.quota.used.fetch_sub(self.amount, Relaxed);
    }
}
