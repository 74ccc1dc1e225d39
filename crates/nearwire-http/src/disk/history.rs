//! The version that was last served under each path.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use twox_hash::XxHash3_128;

use super::helpers::lock;
use super::version::Version;

/// At least this many paths are remembered, and at most twice as many.
const GENERATION: usize = 50_000;

#[derive(Default)]
pub struct History(Mutex<Generations>);

/// Both are by the hash of a path, so that long paths take no more room. When `young` is full, it
/// replaces `old`.
#[derive(Default)]
struct Generations {
    young: HashMap<u128, Arc<Version>>,
    old: HashMap<u128, Arc<Version>>,
}

impl History {
    pub fn get(&self, path: &[u8]) -> Option<Arc<Version>> {
        let key = XxHash3_128::oneshot(path);
        let mut all = lock(&self.0);
        if let Some(version) = all.old.remove(&key) {
            all.insert(key, Arc::clone(&version));
            return Some(version);
        }
        all.young.get(&key).cloned()
    }

    /// Notes that `version` is about to be served, and whether its date tells it from the last.
    pub fn record(&self, path: &[u8], version: &Arc<Version>) {
        let key = XxHash3_128::oneshot(path);
        let mut all = lock(&self.0);
        let last = all.young.remove(&key).or_else(|| all.old.remove(&key));
        if let Some(last) = last.filter(|last| !Arc::ptr_eq(last, version))
            && last.date == version.date
            && (last.is_date_shared.load(Relaxed) || !last.has_the_bytes_of(version))
        {
            last.is_date_shared.store(true, Relaxed);
            version.is_date_shared.store(true, Relaxed);
        }
        all.insert(key, Arc::clone(version));
    }
}

impl Generations {
    fn insert(&mut self, key: u128, version: Arc<Version>) {
        if self.young.len() == GENERATION {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.insert(key, version);
    }
}
