//! Received messages that still lie in their sender's pool.
//!
//! The sender leases each such message to the receiver, and leaves its bytes alone until the lease
//! is released. Dropping the message does that, by writing the lease's number into the region.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fmt::Debug;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use nearwire_sys::fork::{self, Origin, PerProcess};

use super::held_ranges::HeldRanges;
use super::layout::{RELEASE_COUNT, released_at};
use super::region::Region;

/// All the messages that are held from one sender. The receiver and each message share it.
#[derive(Debug)]
pub struct HeldMessages {
    pub region: Region,
    /// Messages are dropped on any thread, and the region's words allow one writer at a time.
    state: Mutex<HeldState>,
    /// Something that must stay alive until the last message is dropped.
    pub kept_alive: OnceLock<Box<dyn Debug + Send + Sync>>,
}

#[derive(Debug, Default)]
pub struct HeldState {
    /// How many leases were released, ever.
    released: u64,
    pub ranges: HeldRanges,
}

impl HeldMessages {
    pub fn new(region: Region) -> Self {
        Self { region, state: Mutex::default(), kept_alive: OnceLock::new() }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, HeldState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A message in the sender's pool. Dropping it releases its lease.
#[derive(Debug)]
pub struct Held {
    bytes: NonNull<[u8]>,
    /// Its entry in the [`HeldRanges`] of `all`, which keeps the bytes mapped.
    key: usize,
    all: Arc<HeldMessages>,
    lease: u32,
    origin: Origin,
}

// SAFETY: the bytes belong to no thread, and the other fields are `Send`.
unsafe impl Send for Held {}
// SAFETY: the bytes are only read, and the other fields are `Sync`.
unsafe impl Sync for Held {}

impl Held {
    /// # Safety
    ///
    /// `key` must be the entry for `bytes` in the ranges of `all`, and belong to no other message.
    /// The sender must have lent those bytes under `lease`.
    #[inline(always)]
    pub unsafe fn new(
        bytes: NonNull<[u8]>,
        key: usize,
        all: Arc<HeldMessages>,
        lease: u32,
    ) -> Self {
        Self { bytes, key, all, lease, origin: Origin::here() }
    }

    /// The sender's held messages, and this one's key in their ranges. `None` in a forked child.
    pub fn entry(&self) -> Option<(&Arc<HeldMessages>, usize)> {
        self.origin.is_here().then_some((&self.all, self.key))
    }
}

impl Deref for Held {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped for as long as `self` lives, and the sender does not reuse
        // it before the lease is released. `?copy` is for a sender that is not trusted in that.
        unsafe { self.bytes.as_ref() }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // A forked child's copy must not release what the parent still reads.
        if !self.origin.is_here() {
            return;
        }
        let mut state = self.all.lock();
        // SAFETY: this message was the only reader of the range.
        unsafe { state.ranges.remove(self.key) };
        self.all.region.store(released_at(state.released), self.lease.into(), Relaxed);
        state.released += 1;
        self.all.region.store(RELEASE_COUNT, state.released, Release);
    }
}

/// Every connection of this process from which a message may be held.
static REGISTERED: PerProcess<Mutex<Vec<Weak<HeldMessages>>>> = PerProcess::new();

/// The locks that keep the held messages as they are while this thread forks. The guards come
/// first, so that they are dropped before the connections that they borrow.
struct ForkLocks {
    states: Vec<MutexGuard<'static, HeldState>>,
    _connections: Vec<Arc<HeldMessages>>,
    _registered: MutexGuard<'static, Vec<Weak<HeldMessages>>>,
}

thread_local! {
    /// A pointer has no destructor, so this is usable even in a thread that forks as it ends.
    static FORK_LOCKS: Cell<Option<NonNull<ForkLocks>>> = const { Cell::new(None) };
}

/// Makes each later fork of this process give the child its own copy of these messages. Otherwise
/// they would change under the child once the parent had released them. It returns this process.
#[cold]
pub fn register_for_forks(messages: &Arc<HeldMessages>) -> Origin {
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    // `Origin` adds a fork handler of its own, which in a child has to run before `in_child`.
    let origin = Origin::here();
    // A fork could leave a `Once` locked. If two threads race, the second set of handlers finds
    // nothing to do.
    if !HAS_HANDLERS.load(Relaxed) {
        // SAFETY: `in_child` uses only what `before_fork` has locked, and the allocator, which the
        // C library keeps usable across a fork.
        let is_added = unsafe { fork::add_handlers(before_fork, in_parent, in_child) };
        HAS_HANDLERS.fetch_or(is_added, Relaxed);
    }
    let mut registered = REGISTERED.get().lock().unwrap_or_else(PoisonError::into_inner);
    if registered.len() == registered.capacity() {
        registered.retain(|messages| messages.strong_count() > 0);
    }
    registered.push(Arc::downgrade(messages));
    origin
}

extern "C" fn before_fork() {
    if FORK_LOCKS.get().is_some() {
        return;
    }
    let registered = REGISTERED.get().lock().unwrap_or_else(PoisonError::into_inner);
    let connections: Vec<_> = registered.iter().filter_map(Weak::upgrade).collect();
    let mut states = Vec::new();
    for messages in &connections {
        // SAFETY: `ForkLocks` keeps the `Arc` until it has dropped the guard.
        let mut state = unsafe { &*Arc::as_ptr(messages) }.lock();
        state.ranges.copy_all();
        states.push(state);
    }
    let locks = Box::new(ForkLocks { states, _connections: connections, _registered: registered });
    FORK_LOCKS.set(Some(NonNull::from(Box::leak(locks))));
}

fn take_fork_locks() -> Option<Box<ForkLocks>> {
    // SAFETY: the pointer comes from a box in `before_fork`, and is taken once.
    FORK_LOCKS.take().map(|locks| unsafe { Box::from_raw(locks.as_ptr()) })
}

extern "C" fn in_parent() {
    drop(take_fork_locks());
}

extern "C" fn in_child() {
    for state in take_fork_locks().iter_mut().flat_map(|locks| &mut locks.states) {
        // SAFETY: this is the child. It can receive only on an end that was made into a token, and
        // an end that holds messages refuses to become one.
        unsafe { state.ranges.adopt_copies() };
    }
}
