//! Leaves regions where an onlooker can find them.
//!
//! An onlooker opens a region through `/proc/PID/fd`, so it needs nothing from the processes that
//! it looks at, and leaves nothing behind when they are killed.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use nearwire_sys::fork::PerProcess;
use nearwire_sys::mapping::Mapping;
use rustix::process::{Resource, getrlimit};

use super::name::Name;
use crate::address::options::{Memory, Options};
use crate::error::Result;
use crate::memory::backing;
use crate::memory::layout::{CAPACITIES, LABEL, LABELLED, MESSAGES, RING, shape};
use crate::memory::region::{Access, Region, Shared};

type Kept = Mutex<Option<OwnedFd>>;

static EXHIBITS: PerProcess<Mutex<Vec<Weak<Kept>>>> = PerProcess::new();

/// Says whose region this is. See [`LABEL`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    pub shape: u64,
    pub owner: u64,
    pub publisher: u64,
    pub depth: u64,
}

impl Label {
    pub fn of(shape: u64, owner: &Name) -> Self {
        Self { shape, owner: owner.key().unwrap_or(0), ..Self::default() }
    }

    pub fn write(&self, region: &Region) {
        let words = [LABELLED, self.shape, self.owner, self.publisher, self.depth];
        for (index, word) in words.into_iter().enumerate() {
            region.view().store(LABEL + index * 8, word, Relaxed);
        }
    }

    pub fn read(word: impl Fn(usize) -> u64) -> Option<Self> {
        let [mark, shape, owner, publisher, depth] = std::array::from_fn(|n| word(LABEL + n * 8));
        (mark == LABELLED).then_some(Self { shape, owner, publisher, depth })
    }

    pub fn on(region: &Region) -> Option<Self> {
        Self::read(|at| region.view().load(at, Relaxed))
    }
}

/// A ring's file, which is kept open for onlookers alone.
#[derive(Debug)]
pub struct Exhibit {
    _file: Arc<Kept>,
}

impl Exhibit {
    /// Once half of the process's descriptors are in use, this closes every exhibit instead.
    pub fn keep(file: OwnedFd) -> Option<Self> {
        let mut all = EXHIBITS.get().lock().unwrap_or_else(PoisonError::into_inner);
        // The kernel gives out the lowest number that is free.
        if file.as_raw_fd() as u64 >= getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2 {
            for kept in all.drain(..).filter_map(|kept| kept.upgrade()) {
                kept.lock().unwrap_or_else(PoisonError::into_inner).take();
            }
            return None;
        }
        if all.len() == all.capacity() {
            all.retain(|kept| kept.strong_count() > 0);
        }
        let kept = Arc::new(Mutex::new(Some(file)));
        all.push(Arc::downgrade(&kept));
        Some(Self { _file: kept })
    }
}

/// Where an end counts what it has done.
#[derive(Debug)]
pub struct Board {
    region: Region,
    _file: Option<OwnedFd>,
}

impl Board {
    /// For the owner of a name, once it listens.
    pub fn new(owner: &Name, options: &Options) -> Result<Self> {
        let mut options = *options;
        (options.capacity, options.memory) = (*CAPACITIES.start(), Memory::Memfd);
        let (file, region) = backing::create_region(&options)?;
        Label::of(shape::BOARD, owner).write(&region);
        Ok(Self { region, _file: Some(file) })
    }

    /// For an end that nobody looks at.
    pub fn unseen() -> Result<Self> {
        let mapping = Mapping::new(None, RING + CAPACITIES.start(), true)?;
        Ok(Self::in_ring(Region::new(mapping)))
    }

    /// For an end with one peer, which counts in their ring.
    pub fn in_ring(region: Region) -> Self {
        Self { region, _file: None }
    }

    #[inline(always)]
    pub fn add(&self, at: usize, count: u64) {
        let words = self.region.view();
        words.store(at, words.load(at, Relaxed).wrapping_add(count), Relaxed);
    }

    /// Counts the message that `take` may give. If that `waits` a moment for one, the count goes up
    /// first and back after a miss, which keeps it out of the latency.
    #[inline(always)]
    pub fn counting<T>(&self, waits: bool, take: impl FnOnce() -> Option<T>) -> Option<T> {
        if waits {
            self.add(MESSAGES, 1);
        }
        let taken = take();
        if taken.is_some() != waits {
            self.add(MESSAGES, if waits { u64::MAX } else { 1 });
        }
        taken
    }

    pub fn get(&self, at: usize) -> u64 {
        self.region.view().load(at, Relaxed)
    }

    pub fn set(&self, at: usize, value: usize) {
        self.region.view().store(at, value as u64, Relaxed);
    }
}
