//! Knows whether this process has both ends of a channel.
//!
//! What such a process leaves untaken at its end is lost to nobody else, and so is no failure.

use std::collections::HashMap;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use nearwire::Address;
use nearwire::embed::PerProcess;
use parking_lot::Mutex;

/// The link of each name that an open end of this process has.
static NAMES: PerProcess<Mutex<HashMap<String, Weak<Sides>>>> = PerProcess::new();

/// How an end came by its name.
#[derive(Clone, Copy)]
pub enum Side {
    Owner = 1,
    Visitor = 2,
}

const BOTH: u8 = Side::Owner as u8 | Side::Visitor as u8;

#[derive(Default)]
struct Sides {
    name: Option<String>,
    seen: AtomicU8,
}

impl Drop for Sides {
    fn drop(&mut self) {
        let Some(name) = &self.name else { return };
        let mut names = NAMES.get().lock();
        // Another thread may have opened the name again.
        if names.get(name).is_some_and(|sides| sides.strong_count() == 0) {
            names.remove(name);
        }
    }
}

/// What this process's ends of one channel share. The default is for an end with a distant peer.
#[derive(Clone, Default)]
pub struct Link(Arc<Sides>);

impl Link {
    pub fn named(address: &Address, side: Side) -> Self {
        let name = format!("{:?} {}", address.scheme(), address.name());
        let mut names = NAMES.get().lock();
        let sides = names.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let sides = Arc::new(Sides { name: Some(name.clone()), seen: 0.into() });
            names.insert(name, Arc::downgrade(&sides));
            sides
        });
        sides.seen.fetch_or(side as u8, Relaxed);
        Self(sides)
    }

    /// For the two ends of a channel without a name.
    pub fn pair() -> Self {
        Self(Arc::new(Sides { name: None, seen: BOTH.into() }))
    }

    /// One of the ends is leaving for another process.
    pub fn split(&self) {
        self.0.seen.store(0, Relaxed);
    }

    pub fn has_both_ends(&self) -> bool {
        self.0.seen.load(Relaxed) == BOTH
    }
}
