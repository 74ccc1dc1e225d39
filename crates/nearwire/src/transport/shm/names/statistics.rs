//! What an end leaves for `nearwire ls` to read: its counters, and the files of its rings.
//!
//! The reader opens those through `/proc/PID/fd`. So it needs no answer from the processes that it
//! lists, and they leave nothing behind when they are killed.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use nearwire_sys::fork::PerProcess;
use nearwire_sys::mapping::Mapping;

use super::name::Name;
use crate::address::options::{Memory, Options};
use crate::error::Result;
use crate::memory::backing;
use crate::memory::layout::{CAPACITIES, LABEL, LABEL_MAGIC, MESSAGES, RING, region_kind};
use crate::memory::region::Region;

/// A ring's file, which is kept open only so that `nearwire ls` can find it.
pub type InspectableFile = Mutex<Option<OwnedFd>>;

static INSPECTABLE: PerProcess<Mutex<Vec<Weak<InspectableFile>>>> = PerProcess::new();

/// Says whose region this is. See [`LABEL`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    /// A [`region_kind`].
    pub kind: u64,
    /// The [key](Name::key) of the name's owner. The other fields are for a broadcast ring.
    pub owner: u64,
    pub publisher: u64,
    pub depth: u64,
}

impl Label {
    pub fn of(kind: u64, owner: &Name) -> Self {
        Self { kind, owner: owner.key().unwrap_or(0), ..Self::default() }
    }

    pub fn write(&self, region: &Region) {
        let words = [LABEL_MAGIC, self.kind, self.owner, self.publisher, self.depth];
        for (index, word) in words.into_iter().enumerate() {
            region.store(LABEL + index * 8, word, Relaxed);
        }
    }

    pub fn read(word: impl Fn(usize) -> u64) -> Option<Self> {
        let [magic, kind, owner, publisher, depth] = std::array::from_fn(|n| word(LABEL + n * 8));
        (magic == LABEL_MAGIC).then_some(Self { kind, owner, publisher, depth })
    }

    pub fn on(region: &Region) -> Option<Self> {
        Self::read(|at| region.load(at, Relaxed))
    }
}

/// Keeps a ring's file open. Once half of the process's descriptors are in use, this closes every
/// such file instead, so that statistics never cost the program a connection.
pub fn keep_inspectable(file: OwnedFd) -> Option<Arc<InspectableFile>> {
    let mut all = INSPECTABLE.get().lock().unwrap_or_else(PoisonError::into_inner);
    if nearwire_sys::fd::is_scarce(&file) {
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
    Some(kept)
}

/// Where an end counts what it has done.
#[derive(Debug)]
pub struct Counters {
    region: Region,
    _file: Option<OwnedFd>,
}

impl Counters {
    /// For the owner of a name, once it listens.
    pub fn new(owner: &Name, options: &Options) -> Result<Self> {
        let mut options = *options;
        (options.capacity, options.memory) = (*CAPACITIES.start(), Memory::Memfd);
        let (file, region) = backing::create_region(&options)?;
        Label::of(region_kind::COUNTERS, owner).write(&region);
        Ok(Self { region, _file: Some(file) })
    }

    /// For an end that `nearwire ls` does not list.
    pub fn private() -> Result<Self> {
        let mapping = Mapping::new(None, RING + CAPACITIES.start(), true)?;
        Ok(Self::in_ring(Region::new(mapping)))
    }

    /// For an end with one peer, which counts in their ring.
    pub fn in_ring(region: Region) -> Self {
        Self { region, _file: None }
    }

    /// Takes the page faults now.
    pub fn touch(&self) {
        self.region.touch();
    }

    #[inline(always)]
    pub fn add(&self, at: usize, count: u64) {
        self.region.store(at, self.get(at).wrapping_add(count), Relaxed);
    }

    #[inline(always)]
    pub fn subtract(&self, at: usize, count: u64) {
        self.add(at, count.wrapping_neg());
    }

    /// Counts the message that `take` may give. If that `waits` a moment for one, the count is
    /// raised before the wait and lowered again if none came, which keeps it out of the latency.
    #[inline(always)]
    pub fn counting<T>(&self, waits: bool, take: impl FnOnce() -> Option<T>) -> Option<T> {
        if waits {
            self.add(MESSAGES, 1);
        }
        let taken = take();
        match (waits, &taken) {
            (true, None) => self.subtract(MESSAGES, 1),
            (false, Some(_)) => self.add(MESSAGES, 1),
            _ => {}
        }
        taken
    }

    #[inline(always)]
    pub fn get(&self, at: usize) -> u64 {
        self.region.load(at, Relaxed)
    }

    pub fn set(&self, at: usize, value: usize) {
        self.region.store(at, value as u64, Relaxed);
    }
}
