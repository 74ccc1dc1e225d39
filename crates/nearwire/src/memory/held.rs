//! Received messages that still lie in their sender's pool.
//!
//! Each has a ticket, which goes back to the sender when the message is dropped. Until then the
//! sender leaves its bytes alone.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fmt::Debug;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use nearwire_sys::fork::{Origin, PerProcess};

use super::held_ranges::HeldRanges;
use super::layout::{RETURN_COUNT, RETURNS, TICKETS};
use super::region::{Access, Region, Shared};

/// What is held of one sender's pool.
#[derive(Debug, Default)]
pub struct Tally {
    /// How many tickets have gone back, ever.
    returned: u64,
    pub held: HeldRanges,
    pub bytes: usize,
}

/// What a receiver and its held messages share, for one sender.
#[derive(Debug)]
pub struct Returns {
    pub region: Region,
    // Messages are dropped on any thread, and the region's words have one writer at a time.
    tally: Mutex<Tally>,
    /// What must stay alive until the last message is dropped.
    pub kept_alive: OnceLock<Box<dyn Debug + Send + Sync>>,
}

impl Returns {
    pub fn new(region: Region) -> Self {
        Self { region, tally: Mutex::default(), kept_alive: OnceLock::new() }
    }

    #[inline]
    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A message in the sender's pool. Dropping it returns its ticket.
#[derive(Debug)]
pub struct Held {
    bytes: NonNull<[u8]>,
    /// Its entry in the tally, which keeps the bytes mapped.
    key: usize,
    returns: Arc<Returns>,
    ticket: u32,
    origin: Origin,
}

// SAFETY: the bytes are only read, and belong to no thread.
unsafe impl Send for Held {}
// SAFETY: as above.
unsafe impl Sync for Held {}

impl Held {
    /// # Safety
    ///
    /// `key` must be the entry for `bytes` in the tally of `returns`, and belong to no other
    /// message. The sender must have lent those bytes under `ticket`.
    #[inline(always)]
    pub unsafe fn new(
        bytes: NonNull<[u8]>,
        key: usize,
        returns: Arc<Returns>,
        ticket: u32,
    ) -> Self {
        Self { bytes, key, returns, ticket, origin: Origin::here() }
    }
}

impl Deref for Held {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped for as long as `self` lives, and the sender does not reuse
        // it before the ticket is back. Trusting the sender in that is what `?copy` turns off.
        unsafe { self.bytes.as_ref() }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // A forked child's copy must not free what the parent still reads.
        if self.origin.is_here() {
            let (region, mut tally) = (&self.returns.region, self.returns.tally());
            // SAFETY: this was the only reader of the range.
            unsafe { tally.held.remove(self.key) };
            let at = RETURNS + tally.returned as usize % TICKETS * 8;
            region.view().store(at, self.ticket.into(), Relaxed);
            tally.returned += 1;
            region.view().store(RETURN_COUNT, tally.returned, Release);
            tally.bytes = tally.bytes.wrapping_sub(self.bytes.len());
        }
    }
}

/// Every connection of this process from which a message may be held.
static ENROLLED: PerProcess<Mutex<Vec<Weak<Returns>>>> = PerProcess::new();

/// The locks that keep the held messages as they are while this thread forks. The guards come
/// first, so that they are dropped before what they borrow.
struct Forking {
    tallies: Vec<MutexGuard<'static, Tally>>,
    _connections: Vec<Arc<Returns>>,
    _enrolled: MutexGuard<'static, Vec<Weak<Returns>>>,
}

thread_local! {
// A pointer has no destructor, so this is there even for a thread that forks as it ends.
static FORKING: Cell<Option<NonNull<Forking>>> = const { Cell::new(None) };
}

/// Makes each later fork give the child its own copy of the connection's held messages.
#[cold]
pub fn enrol(returns: &Arc<Returns>) -> Origin {
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    // First, so that in a child its handler has run before the one below.
    let origin = Origin::here();
    // Not a `Once`, which a fork could leave locked. A second set of handlers finds nothing to do.
    if !HAS_HANDLERS.load(Relaxed) {
        // SAFETY: the handlers do not unwind, and the C library lets them allocate.
        let added =
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        HAS_HANDLERS.fetch_or(added == 0, Relaxed);
    }
    let mut enrolled = ENROLLED.get().lock().unwrap_or_else(PoisonError::into_inner);
    if enrolled.len() == enrolled.capacity() {
        enrolled.retain(|returns| returns.strong_count() > 0);
    }
    enrolled.push(Arc::downgrade(returns));
    origin
}

extern "C" fn before_fork() {
    if FORKING.get().is_some() {
        return;
    }
    let enrolled = ENROLLED.get().lock().unwrap_or_else(PoisonError::into_inner);
    let connections: Vec<_> = enrolled.iter().filter_map(Weak::upgrade).collect();
    let mut tallies = Vec::new();
    for returns in &connections {
        // SAFETY: `Forking` keeps the `Arc` until it has dropped the guard.
        let mut tally = unsafe { &*Arc::as_ptr(returns) }.tally();
        tally.held.copy_all();
        tallies.push(tally);
    }
    let forking = Forking { tallies, _connections: connections, _enrolled: enrolled };
    FORKING.set(Some(NonNull::from(Box::leak(Box::new(forking)))));
}

fn take_forking() -> Option<Box<Forking>> {
    // SAFETY: the pointer comes from a box in `before_fork`, and is taken once.
    FORKING.take().map(|forking| unsafe { Box::from_raw(forking.as_ptr()) })
}

extern "C" fn in_parent() {
    drop(take_forking());
}

extern "C" fn in_child() {
    for tally in take_forking().iter_mut().flat_map(|forking| &mut forking.tallies) {
        // SAFETY: a child can receive only on an end that was a token, and that holds no message.
        unsafe { tally.held.adopt_copies() };
    }
}
