//! The ring through which the kernel takes the pool's buffers.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;
use std::rc::Rc;

use io_uring::IoUring;
use io_uring::types::BufRingEntry;

use crate::op::pool::{Chunk, Pool};

pub const GROUP: u16 = 0;
/// A buffer ring must start on a page. No supported machine has pages larger than this.
const PAGE: usize = 64 << 10;

pub struct Buffers {
    entries: NonNull<BufRingEntry>,
    layout: Layout,
    mask: u16,
    tail: u16,
    pool: Rc<Pool>,
    /// How many buffers the kernel has, counting filled ones whose completions are still unread.
    pub in_kernel: usize,
}

impl Buffers {
    /// # Safety
    ///
    /// The result must outlive every operation of `ring` that can select a buffer.
    pub unsafe fn register(ring: &IoUring, pool: &Rc<Pool>) -> io::Result<Self> {
        let count = pool.count.checked_next_power_of_two().ok_or(io::ErrorKind::InvalidInput)?;
        let layout = Layout::from_size_align(usize::from(count) * size_of::<BufRingEntry>(), PAGE);
        let layout = layout.map_err(io::Error::other)?;
        // SAFETY: the layout is not empty.
        let entries = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }.cast());
        let entries = entries.ok_or(io::ErrorKind::OutOfMemory)?;
        let buffers =
            Self { entries, layout, mask: count - 1, tail: 0, pool: Rc::clone(pool), in_kernel: 0 };
        let address = entries.as_ptr() as u64;
        // SAFETY: the kernel reads the entries only to select a buffer, as the caller allows for.
        unsafe { ring.submitter().register_buf_ring_with_flags(address, count, GROUP, 0)? };
        Ok(buffers)
    }

    /// Hands the kernel every free buffer.
    pub fn refill(&mut self) {
        let before = self.in_kernel;
        while let Some(id) = self.pool.take() {
            // SAFETY: the index is masked. The ring has room for the whole pool, so the kernel has
            // taken what was here. It reads entries and the tail only during this thread's calls,
            // and the setters leave the tail, which shares the first entry, alone.
            let entry = unsafe { self.entries.add((self.tail & self.mask).into()).as_mut() };
            entry.set_addr(self.pool.address(id) as u64);
            entry.set_len(self.pool.size as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
            self.in_kernel += 1;
        }
        if self.in_kernel != before {
            // SAFETY: this is the ring's first entry.
            unsafe { BufRingEntry::publish_tail(self.entries.as_ptr(), self.tail) };
        }
    }

    /// # Safety
    ///
    /// A completion has just named `id` as its buffer.
    pub unsafe fn claim(&mut self, id: u16, len: usize) -> Chunk {
        self.in_kernel -= 1;
        // SAFETY: `refill` took it from the pool, and the kernel has now given it up.
        unsafe { self.pool.chunk(id, len) }
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        // SAFETY: this is how it was allocated, and no operation can select from it any more.
        unsafe { alloc::dealloc(self.entries.as_ptr().cast(), self.layout) };
    }
}
