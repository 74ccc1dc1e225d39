//! The memory that a ring lives in.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence, fence};

use super::layout::RING;
use crate::sys::barrier;
use crate::sys::mapping::Mapping;

/// What the ring and the bell need from memory. [`Region`] is the real thing; tests put a loom
/// model under the same code.
pub trait Shared: Clone {
    /// The size of the ring in bytes, a power of two.
    fn capacity(&self) -> usize;

    fn load(&self, at: usize, order: Ordering) -> u64;

    fn store(&self, at: usize, value: u64, order: Ordering);

    /// # Safety
    ///
    /// Nothing else in this process may use these bytes meanwhile.
    unsafe fn write(&self, at: usize, bytes: &[u8]);

    /// # Safety
    ///
    /// Nothing in this process may write these bytes while the slice lives.
    unsafe fn bytes(&self, at: usize, len: usize) -> &[u8];

    /// Orders an earlier store before a later load.
    fn fence();

    /// A [`fence`](Self::fence) that costs nothing, and counts only against a `heavy_fence`.
    fn light_fence();

    fn heavy_fence();
}

/// A mapped region, laid out as in [`layout`](super::layout).
#[derive(Clone, Debug)]
pub struct Region {
    // The mapping's address and size again, to save the hot path a load.
    base: *mut u8,
    len: usize,
    _mapping: Arc<Mapping>,
}

// SAFETY: words are accessed as atomics, and bytes only through the unsafe methods.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// Takes a writable mapping of [`RING`] bytes plus the capacity.
    pub fn new(mapping: Mapping) -> Self {
        assert!((mapping.len() - RING).is_power_of_two());
        Self { base: mapping.at(0, 0), len: mapping.len(), _mapping: Arc::new(mapping) }
    }

    // Callers check what comes from the peer, so only a fault in this crate fails the assertion.
    #[inline]
    fn at(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= self.len && len <= self.len - at);
        self.base.wrapping_add(at)
    }

    #[inline]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned, and inside a mapping that lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.at(at & !7, 8).cast()) }
    }
}

impl Shared for Region {
    #[inline]
    fn capacity(&self) -> usize {
        self.len - RING
    }

    #[inline]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    #[inline]
    unsafe fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: the range is in bounds and the caller's alone, so `bytes` lies elsewhere.
        unsafe { self.at(at, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    #[inline]
    unsafe fn bytes(&self, at: usize, len: usize) -> &[u8] {
        // SAFETY: the range is in bounds, and the caller rules out writes from this process. A
        // peer that breaks the protocol can change the bytes' values, but any value is valid.
        unsafe { std::slice::from_raw_parts(self.at(at, len), len) }
    }

    #[inline]
    fn fence() {
        fence(Ordering::SeqCst);
    }

    // membarrier(2) makes every thread of an enrolled process run a full barrier at some point
    // during the call. If that point lies after the light side's store, the heavy side's later
    // load sees the store. If it lies before, it also lies before the light side's load, which
    // then sees what the heavy side stored before the call. The compiler fence keeps the store and
    // the load in that order. So the pair acts as two real fences, which is what loom is given.
    #[inline]
    fn light_fence() {
        compiler_fence(Ordering::SeqCst);
    }

    fn heavy_fence() {
        fence(Ordering::SeqCst);
        barrier::everywhere();
        fence(Ordering::SeqCst);
    }
}
