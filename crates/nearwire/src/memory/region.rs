//! The memory that a ring lives in.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence, fence};

use nearwire_sys::barrier;
use nearwire_sys::mapping::Mapping;

use super::copy::copy;
use super::layout::{CAPACITIES, LINE, RING};
use super::prefetch;

/// What the rings and the wake-up flags need from memory. [`Region`] is the real thing; tests put a
/// loom model under the same code.
pub trait SharedMemory: Clone {
    type View<'a>: Access
    where
        Self: 'a;

    /// Access to the memory. A view is a value, so it stays in registers across atomic accesses.
    fn view(&self) -> Self::View<'_>;

    fn fence(order: Ordering);

    /// Like a `SeqCst` fence, but it costs nothing, and counts only against a `heavy_fence`.
    fn light_fence();

    /// A costly fence that also acts as one in every thread that ran a `light_fence`.
    fn heavy_fence();
}

/// Reads and writes at byte offsets from the start of a region.
pub trait Access {
    /// The size of the ring in bytes, a power of two.
    fn capacity(&self) -> usize;

    fn load(&self, at: usize, order: Ordering) -> u64;

    fn store(&self, at: usize, value: u64, order: Ordering);

    /// Replaces `old` with `new`, if the word still holds it.
    fn compare_exchange(&self, at: usize, old: u64, new: u64) -> bool;

    /// # Safety
    ///
    /// Nothing else in this process may use these bytes meanwhile.
    unsafe fn write(&self, at: usize, bytes: &[u8]);

    /// # Safety
    ///
    /// Nothing in this process may write these bytes while the slice lives.
    unsafe fn bytes(&self, at: usize, len: usize) -> &[u8];

    /// Hints that the line at `at` will soon be written.
    fn prefetch(&self, _at: usize) {}
}

/// A mapped region, laid out as in [`layout`](super::layout).
#[derive(Clone, Debug)]
pub struct Region {
    view: View<'static>,
    mapping: Arc<Mapping>,
}

#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    base: *mut u8,
    /// The capacity less one. In this form the compiler can prove most bounds checks.
    mask: u32,
    region: PhantomData<&'a ()>,
}

// SAFETY: words are accessed as atomics, and bytes only through the unsafe methods.
unsafe impl Send for View<'_> {}
// SAFETY: the same atomics and unsafe methods make shared use sound.
unsafe impl Sync for View<'_> {}

impl Region {
    /// Takes a writable mapping of [`RING`] bytes plus the capacity.
    pub fn new(mapping: Mapping) -> Self {
        let capacity = mapping.len() - RING;
        assert!(capacity.is_power_of_two() && CAPACITIES.contains(&capacity));
        let view =
            View { base: mapping.at(0, 0), mask: (capacity - 1) as u32, region: PhantomData };
        Self { view, mapping: Arc::new(mapping) }
    }

    /// Takes all its page faults now.
    pub fn touch(&self) {
        self.mapping.touch(usize::MAX);
    }

    #[inline(always)]
    pub fn load(&self, at: usize, order: Ordering) -> u64 {
        self.view.load(at, order)
    }

    #[inline(always)]
    pub fn store(&self, at: usize, value: u64, order: Ordering) {
        self.view.store(at, value, order);
    }

    /// Stores a hint, unless the word has that value. The peer reads the same cache line for every
    /// message, and a store would take the line from it.
    #[inline(always)]
    pub fn update_hint(&self, at: usize, value: u64) {
        if self.load(at, Ordering::Relaxed) != value {
            self.store(at, value, Ordering::Relaxed);
        }
    }
}

impl SharedMemory for Region {
    type View<'a> = View<'a>;

    #[inline(always)]
    fn view(&self) -> View<'_> {
        self.view
    }

    #[inline(always)]
    fn fence(order: Ordering) {
        fence(order);
    }

    // membarrier(2) makes every thread of a registered process run a full barrier at some point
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

impl View<'_> {
    // Callers check what comes from the peer, so only a fault in this crate fails the assertion.
    #[inline]
    fn at(&self, at: usize, len: usize) -> *mut u8 {
        // For a range inside one line the compiler can prove this test, and then emits no check.
        let in_line = at <= RING + self.mask as usize && len <= LINE - at % LINE;
        assert!(in_line || at.checked_add(len).is_some_and(|end| end <= RING + self.capacity()));
        self.base.wrapping_add(at)
    }

    #[inline]
    fn word(&self, at: usize) -> &AtomicU64 {
        assert!(at <= RING + self.mask as usize);
        // SAFETY: the word is aligned, and inside a mapping that lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.base.add(at & !7).cast()) }
    }
}

impl Access for View<'_> {
    #[inline]
    fn capacity(&self) -> usize {
        self.mask as usize + 1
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
    fn compare_exchange(&self, at: usize, old: u64, new: u64) -> bool {
        self.word(at).compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    #[inline(always)]
    unsafe fn write(&self, at: usize, bytes: &[u8]) {
        // SAFETY: the range is in bounds and the caller's alone, so `bytes` lies elsewhere.
        copy(
            unsafe { std::slice::from_raw_parts_mut(self.at(at, bytes.len()), bytes.len()) },
            bytes,
        );
    }

    #[inline]
    unsafe fn bytes(&self, at: usize, len: usize) -> &[u8] {
        // SAFETY: the range is in bounds, and the caller rules out writes from this process. A
        // peer that breaks the protocol can change the bytes' values, but any value is valid.
        unsafe { std::slice::from_raw_parts(self.at(at, len), len) }
    }

    #[inline(always)]
    fn prefetch(&self, at: usize) {
        prefetch::to_write(self.base.wrapping_add(at));
    }
}
