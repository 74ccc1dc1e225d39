//! Knows whether this process has both ends of a channel.
//!
//! Messages that such a process leaves untaken are lost to nobody else, so that loss is not
//! reported and does not change the exit status.

use std::collections::HashMap;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use nearwire::Address;
use nearwire::embed::PerProcess;
use parking_lot::Mutex;

/// An entry for each name that an open end of this process has.
static NAMES: PerProcess<Mutex<HashMap<String, Weak<OpenSides>>>> = PerProcess::new();

/// Whether an end owns its name, or has connected to it.
#[derive(Clone, Copy)]
pub enum Side {
    Owner = 1,
    Connector = 2,
}

const BOTH: u8 = Side::Owner as u8 | Side::Connector as u8;

#[derive(Default)]
struct OpenSides {
    name: Option<String>,
    /// The bits of each [`Side`] that this process has opened.
    bits: AtomicU8,
}

impl Drop for OpenSides {
    fn drop(&mut self) {
        let Some(name) = &self.name else { return };
        let mut names = NAMES.get().lock();
        // Another thread may have opened the name again, and its entry must stay.
        if names.get(name).is_some_and(|sides| sides.strong_count() == 0) {
            names.remove(name);
        }
    }
}

/// Shared by this process's ends of one channel. The default is for an end whose peer is elsewhere.
#[derive(Clone, Default)]
pub struct LocalPeer(Arc<OpenSides>);

impl LocalPeer {
    pub fn named(address: &Address, side: Side) -> Self {
        let name = format!("{:?} {}", address.scheme(), address.name());
        let mut names = NAMES.get().lock();
        let sides = names.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let sides = Arc::new(OpenSides { name: Some(name.clone()), bits: 0.into() });
            names.insert(name, Arc::downgrade(&sides));
            sides
        });
        sides.bits.fetch_or(side as u8, Relaxed);
        Self(sides)
    }

    /// For the two ends of a channel without a name.
    pub fn pair() -> Self {
        Self(Arc::new(OpenSides { name: None, bits: BOTH.into() }))
    }

    /// Notes that one of the ends is leaving for another process.
    pub fn split(&self) {
        self.0.bits.store(0, Relaxed);
    }

    pub fn exists(&self) -> bool {
        self.0.bits.load(Relaxed) == BOTH
    }
}
