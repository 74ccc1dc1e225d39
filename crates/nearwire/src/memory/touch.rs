//! Collections for `?reserve`. Capacity alone is not enough, because the kernel provides a page only
//! when it is first written. These write all of it.

use std::mem::MaybeUninit;

use slab::Slab;

/// An empty vector that takes `capacity` items without an allocation or a page fault.
pub fn vec<T>(capacity: usize) -> Vec<T> {
    let mut items = Vec::with_capacity(capacity);
    // Without the hint, the compiler could ask the allocator for zeroes in place of writing them.
    std::hint::black_box(items.spare_capacity_mut()).fill_with(MaybeUninit::zeroed);
    items
}

/// The same for a slab, which can only be written by putting an item into its last place.
pub fn slab<T>(capacity: usize, any_item: T) -> Slab<T> {
    let mut slab = Slab::from_iter([(capacity - 1, any_item)]);
    slab.clear();
    slab
}
