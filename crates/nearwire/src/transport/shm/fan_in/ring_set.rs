//! The rings of one reader, and which of them it polls.
//!
//! A ring is *active* or *parked*. Active rings are polled in turn. A parked one has its wake-up
//! flag raised and is not polled, so its sender's next message comes with a wake-up.
//! A reader parks all rings before it sleeps, and if it has many, it keeps the quiet ones parked.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use nearwire_sys::clock::monotonic;
use slab::Slab;

use super::ring_receiver::{RingReader, RingReceiver};
use crate::address::options::{Options, Wait};
use crate::memory::region::Region;
use crate::message::slots::Slots;
use crate::transport::shm::ring::cpu_hint::reader_shares_cpu;
use crate::transport::shm::ring::wake_flag::{Fence, Recheck};

/// Up to this many rings are all polled. With more, the quiet ones would slow the busy ones.
const POLLED: usize = 8;

fn is_ahead(time: u64) -> bool {
    time > monotonic()
}

/// It derefs to the rings by key. Only its own methods may add or remove one.
#[derive(Debug)]
pub struct RingSet<T> {
    all: Slab<RingReceiver<T>>,
    /// The keys of the rings that are not parked.
    pub active: Vec<usize>,
    /// Where in `active` the next scan starts.
    next: usize,
    recheck: Recheck,
    /// The keys of the rings that `recheck` is about.
    to_recheck: Vec<usize>,
    /// The keys of up to [`POLLED`] parked rings whose senders have a steady rate.
    steady: Vec<usize>,
    /// Whether `steady` is kept. Only a reader that may wake early has use for it.
    notes_steady: bool,
    /// The key of the one ring on which the next message is expected, if the owner knows one.
    pub expected: Option<usize>,
}

impl<T> Deref for RingSet<T> {
    type Target = Slab<RingReceiver<T>>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

impl<T> DerefMut for RingSet<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.all
    }
}

impl<T: RingReader> RingSet<T> {
    pub fn new(wait: Wait) -> Self {
        Self {
            all: Slab::new(),
            active: Vec::new(),
            next: 0,
            recheck: Recheck::default(),
            to_recheck: Vec::with_capacity(POLLED),
            steady: Vec::with_capacity(POLLED),
            notes_steady: wait == Wait::Auto,
            expected: None,
        }
    }

    pub fn insert(&mut self, receiver: RingReceiver<T>) -> usize {
        let key = self.all.insert(receiver);
        self.active.push(key);
        key
    }

    pub fn remove(&mut self, key: usize) -> RingReceiver<T> {
        self.active.retain(|&other| other != key);
        self.next = self.next.saturating_sub(1);
        self.expected.take_if(|&mut expected| expected == key);
        self.all.remove(key)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = RingReceiver<T>> {
        self.active.clear();
        self.all.drain()
    }

    #[inline(always)]
    pub fn has_parked(&self) -> bool {
        self.active.len() < self.all.len()
    }

    /// The key of the next active ring that is ready. Each call starts after the last one found.
    #[inline(always)]
    pub fn scan(&mut self) -> Option<usize> {
        for _ in 0..self.active.len() {
            if self.next >= self.active.len() {
                self.next = 0;
            }
            let key = self.active[self.next];
            self.next += 1;
            if self.all[key].is_ready() {
                return Some(key);
            }
        }
        None
    }

    #[inline]
    pub fn is_any_ready(&self) -> bool {
        self.active.iter().any(|&key| self.all[key].is_ready())
    }

    /// Whether the sender of the expected ring, or else of any active one, needs this thread's CPU.
    pub fn shares_cpu(&self) -> bool {
        let keys = if self.expected.is_some() { self.expected.as_slice() } else { &self.active };
        let mut rings = keys.iter().take(POLLED).filter_map(|&key| self.all.get(key));
        rings.any(|receiver| reader_shares_cpu(&receiver.link.region))
    }

    pub fn verify_empty(&mut self) {
        self.active.iter().for_each(|&key| self.all[key].verify_empty());
    }

    /// If there are too many rings to poll, parks those that gave nothing since the last call.
    pub fn park_idle(&mut self) {
        if self.all.len() > POLLED {
            self.park(RingReceiver::is_idle);
        }
    }

    /// Parks the chosen rings, except for those that turn out to be ready.
    pub fn park(&mut self, mut choose: impl FnMut(&mut RingReceiver<T>) -> bool) {
        // All flags are raised first, so that one fence serves them all.
        let mut strongest: Option<Fence> = None;
        for &key in &self.active {
            let receiver = &mut self.all[key];
            receiver.is_parked = choose(receiver);
            if receiver.is_parked {
                let fence = receiver.wake_flag.raise(receiver.ring.position() + 1);
                strongest = strongest.max(Some(fence));
                if self.recheck.note(fence) && !self.to_recheck.contains(&key) {
                    self.to_recheck.push(key);
                }
            }
        }
        let Some(fence) = strongest else { return };
        fence.then::<Region, _>(|| {
            self.active.retain(|&key| {
                let receiver = &mut self.all[key];
                receiver.verify_empty();
                if receiver.is_parked && receiver.is_ready() {
                    receiver.wake_flag.lower();
                    receiver.is_parked = false;
                }
                let has_room = self.notes_steady && self.steady.len() < POLLED;
                if has_room && receiver.is_parked && receiver.due().is_some_and(is_ahead) {
                    self.steady.push(key);
                }
                !receiver.is_parked
            });
        });
    }

    #[inline]
    pub fn has_steady(&self) -> bool {
        !self.steady.is_empty()
    }

    /// Repeats what each active ring does for a message, with no effect but on the caches.
    pub fn warm_up(&mut self, options: &Options, slots: &mut Slots) {
        for &key in self.active.iter().take(POLLED) {
            let receiver = &mut self.all[key];
            T::warm_up(receiver, options, slots);
            receiver.wake_sender(receiver.ring.position());
        }
    }

    /// When the first of the parked rings' senders expects to send next.
    pub fn next_due(&self) -> Option<u64> {
        let dues = self.steady.iter().filter_map(|&key| self.all.get(key)?.due());
        dues.filter(|&due| is_ahead(due)).min()
    }

    pub fn unpark(&mut self, key: usize) {
        if let Some(receiver) = self.all.get_mut(key).filter(|receiver| receiver.is_parked) {
            receiver.wake_flag.lower();
            receiver.is_parked = false;
            // This tells the sender which CPU the thread woke up on.
            reader_shares_cpu(&receiver.link.region);
            self.active.push(key);
        }
    }

    /// Unparks all rings if they are few enough to poll, and otherwise those of steady senders.
    #[inline]
    pub fn unpark_if_few(&mut self) {
        while let Some(key) = self.steady.pop() {
            self.unpark(key);
        }
        if self.all.len() <= POLLED && self.has_parked() {
            // The keys can be sparse after many senders have gone. A ring with a high key is left
            // to its next wake-up, so that this stays quick.
            (0..self.all.capacity().min(2 * POLLED)).for_each(|key| self.unpark(key));
        }
    }

    /// Shortens the timeout of a sleep, after which [`recheck`](Self::recheck) must be called.
    pub fn cap(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        self.recheck.cap(timeout)
    }

    /// Unparks the rings whose last record a heavy fence has missed. See [`Recheck`].
    pub fn recheck(&mut self) {
        for index in 0..self.to_recheck.len() {
            let key = self.to_recheck[index];
            if self.all.get(key).is_some_and(RingReceiver::is_ready) {
                self.unpark(key);
            }
        }
        if self.recheck.is_over() {
            self.to_recheck.clear();
        }
    }
}
