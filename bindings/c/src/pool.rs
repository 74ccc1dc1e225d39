//! Memory for the handles that last for one message, loans and requests, so that making one does
//! not allocate.
//!
//! Such a handle may outlive its end and be freed on any thread, so the pools are static. They have
//! no lock, which a fork could leave held.

use std::cell::{Cell, UnsafeCell};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// How many handles of one type a pool holds. Any more go on the heap.
pub const SLOTS: usize = 128;

thread_local! {
    /// Where this thread's search for a free slot starts. Threads thus settle on different slots.
    static LAST_SLOT: Cell<usize> = const { Cell::new(0) };
}

/// No two slots share a cache line.
#[repr(align(64))]
struct Slot<T> {
    value: UnsafeCell<MaybeUninit<T>>,
    is_taken: AtomicBool,
}

// SAFETY: only the holder of a slot uses its value, and `is_taken` orders one holder after another.
unsafe impl<T: Send> Sync for Slot<T> {}

impl<T> Slot<T> {
    const fn empty() -> Self {
        Self { value: UnsafeCell::new(MaybeUninit::uninit()), is_taken: AtomicBool::new(false) }
    }

    fn try_take(&self) -> bool {
        !self.is_taken.load(Relaxed) && !self.is_taken.swap(true, Acquire)
    }
}

pub struct Pool<T>([Slot<T>; SLOTS]);

impl<T> Pool<T> {
    pub const fn new() -> Self {
        Self([const { Slot::empty() }; SLOTS])
    }

    /// Writes to each free slot, so that its first use takes no page fault.
    pub fn touch(&self) {
        for slot in self.0.iter().filter(|slot| slot.try_take()) {
            // SAFETY: this thread has just taken the slot, which holds no value.
            unsafe { slot.value.get().write_volatile(MaybeUninit::zeroed()) };
            slot.is_taken.store(false, Release);
        }
    }

    fn take_slot(&self) -> Option<&Slot<T>> {
        let first = LAST_SLOT.get();
        let mut indices = (first..first + SLOTS).map(|index| index % SLOTS);
        let index = indices.find(|&index| self.0[index].try_take())?;
        LAST_SLOT.set(index);
        Some(&self.0[index])
    }

    /// The slot in which `value` lies, or `None` if it is on the heap.
    fn slot_of(&self, value: NonNull<T>) -> Option<&Slot<T>> {
        let offset = value.addr().get().checked_sub(self.0.as_ptr().addr())?;
        self.0.get(offset / size_of::<Slot<T>>())
    }
}

/// A handle that has a pool.
pub trait Pooled: Sized + 'static {
    fn pool() -> &'static Pool<Self>;
}

/// Owns a value in its type's pool. cbindgen writes any type of this name as a plain pointer.
#[repr(transparent)]
pub struct Box<T: Pooled>(NonNull<T>);

impl<T: Pooled> Box<T> {
    pub fn new(value: T) -> Self {
        let Some(slot) = T::pool().take_slot() else {
            return Self(std::boxed::Box::leak(value.into()).into());
        };
        let place = NonNull::from(&slot.value).cast::<T>();
        // SAFETY: this thread has just taken the slot, which holds no value.
        unsafe { place.write(value) };
        Self(place)
    }

    pub fn into_inner(self) -> T {
        // SAFETY: the box is never dropped, so this is its last use.
        unsafe { ManuallyDrop::new(self).take() }
    }

    /// Moves the value out, and frees its memory.
    ///
    /// # Safety
    ///
    /// The box must not be used again.
    unsafe fn take(&mut self) -> T {
        let Some(slot) = T::pool().slot_of(self.0) else {
            // SAFETY: `new` leaked this value from the heap, and it is taken back only once.
            return *unsafe { std::boxed::Box::from_raw(self.0.as_ptr()) };
        };
        // SAFETY: `new` wrote the value, and it is read only once.
        let value = unsafe { self.0.read() };
        slot.is_taken.store(false, Release);
        value
    }
}

impl<T: Pooled> Deref for Box<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the box owns a value there.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Pooled> DerefMut for Box<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the box owns a value there, and nothing else points to it.
        unsafe { self.0.as_mut() }
    }
}

impl<T: Pooled> Drop for Box<T> {
    fn drop(&mut self) {
        // SAFETY: this is the box's last use.
        drop(unsafe { self.take() });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    struct Numbered(Arc<usize>);

    impl Pooled for Numbered {
        fn pool() -> &'static Pool<Self> {
            static POOL: Pool<Numbered> = Pool::new();
            &POOL
        }
    }

    #[test]
    fn values_beyond_the_pool_go_on_the_heap_and_each_is_dropped_once() {
        let numbers: Vec<_> = (0..SLOTS + 10).map(Arc::new).collect();
        let is_pooled = |each: &&Box<Numbered>| Numbered::pool().slot_of(each.0).is_some();
        for _round in 0..2 {
            let boxes: Vec<_> = numbers.iter().cloned().map(Numbered).map(Box::new).collect();
            Numbered::pool().touch();
            assert_eq!(boxes.iter().filter(is_pooled).count(), SLOTS);
            for (number, each) in boxes.into_iter().enumerate().step_by(2) {
                assert_eq!(*each.into_inner().0, number);
            }
            assert!(numbers.iter().all(|number| Arc::strong_count(number) == 1));
        }
    }
}
