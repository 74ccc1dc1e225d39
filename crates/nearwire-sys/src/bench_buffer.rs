//! The textbook bounded buffer on POSIX semaphores, which the benchmark measures as a baseline.
#![allow(unsafe_code)]

use std::io;

use crate::mapping::Mapping;

// The offsets of the semaphores, each on cache lines of its own, and of the first slot.
const FREE: usize = 0;
const FILLED: usize = 128;
const LOCK: usize = 256;
const SLOTS: usize = 384;

/// Slots in shared memory, with semaphores for those that are free, for those that are filled, and
/// as the lock. One producer and one consumer each take a copy.
#[derive(Clone, Copy, Debug)]
pub struct SemaphoreBuffer {
    memory: &'static Mapping,
    slots: usize,
    size: usize,
    /// This side's next slot.
    next: usize,
}

impl SemaphoreBuffer {
    /// Makes `slots` of `size` bytes each. Only with `between_processes` does it work across a fork.
    pub fn new(slots: usize, size: usize, between_processes: bool) -> io::Result<Self> {
        let len = slots.saturating_mul(size).saturating_add(SLOTS);
        let memory = crate::child_closure::shared_memory(None, len).map_err(io::Error::other)?;
        for (offset, value) in [(FREE, slots), (FILLED, 0), (LOCK, 1)] {
            let semaphore = memory.at(offset, size_of::<libc::sem_t>()).cast();
            let value = value.try_into().map_err(io::Error::other)?;
            // SAFETY: the place is aligned, large enough, and not in use yet.
            if unsafe { libc::sem_init(semaphore, between_processes.into(), value) } != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(Self { memory, slots, size, next: 0 })
    }

    /// Waits for a free slot and copies `item` in. It fails unless that has a slot's size.
    pub fn put(&mut self, item: &[u8]) -> io::Result<()> {
        self.with_slot([FREE, FILLED], item.len(), |slot| slot.copy_from_slice(item))
    }

    /// Waits for a filled slot and copies it out. It fails unless `into` has a slot's size.
    pub fn get(&mut self, into: &mut [u8]) -> io::Result<()> {
        self.with_slot([FILLED, FREE], into.len(), |slot| into.copy_from_slice(slot))
    }

    /// Runs `copy` on the next slot, between waiting for one semaphore and posting the other.
    fn with_slot(
        &mut self,
        [wait, post]: [usize; 2],
        len: usize,
        copy: impl FnOnce(&mut [u8]),
    ) -> io::Result<()> {
        if len != self.size {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let semaphore = |offset| self.memory.at(offset, size_of::<libc::sem_t>()).cast();
        let slot = self.memory.at(SLOTS + self.next * self.size, self.size);
        // SAFETY: `new` made the semaphores. While this side holds the lock, no other has a slot.
        unsafe {
            while libc::sem_wait(semaphore(wait)) != 0 {}
            while libc::sem_wait(semaphore(LOCK)) != 0 {}
            copy(std::slice::from_raw_parts_mut(slot, self.size));
            libc::sem_post(semaphore(LOCK));
            libc::sem_post(semaphore(post));
        }
        self.next = (self.next + 1) % self.slots;
        Ok(())
    }
}
